package copier

import (
	"bytes"
	"cmp"
	"iter"
	"slices"
)

// Range is the bytes from Start up to End.
type Range struct{ Start, End int64 }

// Len returns the number of bytes.
func (r Range) Len() int64 { return r.End - r.Start }

// Merge sorts ranges in place, and joins those that touch. A list that is very long also loses its small gaps, to bound its memory.
func Merge(ranges []Range) []Range {
	slices.SortFunc(ranges, func(a, b Range) int { return cmp.Compare(a.Start, b.Start) })
	gap := int64(len(ranges)>>16) * 4096
	merged := ranges[:0]
	for _, r := range ranges {
		if n := len(merged) - 1; n >= 0 && r.Start <= merged[n].End+gap {
			merged[n].End = max(merged[n].End, r.End)
		} else {
			merged = append(merged, r)
		}
	}
	return merged
}

func total(ranges []Range) (n int64) {
	for _, r := range ranges {
		n += r.Len()
	}
	return n
}

// cost is the work of copying ranges, in bytes. Each request costs about as much as 64 KiB of data.
func cost(ranges []Range) int64 { return total(ranges) + int64(len(ranges))*64<<10 }

// grain is the shortest run of zeros that is worth a request of its own.
const grain = 16 << 10

var zeros [grain]byte

// Runs splits data into parts that are all zeros, and parts that are not.
func Runs(data []byte) iter.Seq2[Range, bool] {
	return func(yield func(part Range, zero bool) bool) {
		start, zero := 0, false
		for at := 0; at < len(data); at += grain {
			part := data[at:min(at+grain, len(data))]
			isZero := bytes.Equal(part, zeros[:len(part)])
			if at > 0 && isZero != zero {
				if !yield(Range{int64(start), int64(at)}, zero) {
					return
				}
				start = at
			}
			zero = isZero
		}
		yield(Range{int64(start), int64(len(data))}, zero)
	}
}
