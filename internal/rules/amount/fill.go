package amount

import (
	"math"
	"strconv"
)

// Fill says how many of a volume's bytes or inodes are in use. What the filesystem holds back is neither used nor available.
type Fill struct {
	Total     int64 `json:"total"`
	Used      int64 `json:"used"`
	Available int64 `json:"available"`
}

// Known is false for the bytes of a raw block volume, and for the inodes of a filesystem that does not count them.
func (f Fill) Known() bool { return f.Total > 0 && (f.Used > 0 || f.Available > 0) }

// Percent is worked out as df(1) does, so it is 100 when nothing more can be written. It is 0 where the fill is not known.
func (f Fill) Percent() float64 {
	if !f.Known() {
		return 0
	}
	return 100 * float64(f.Used) / (float64(f.Used) + float64(f.Available))
}

// Short writes bytes in the units of a manifest, to about three digits: 512, 16Mi, 1.25Gi.
func Short(bytes int64) string {
	value, units := float64(bytes), []string{"", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"}
	for math.Abs(value) >= 1023.5 {
		value, units = value/1024, units[1:]
	}
	scale := 1.0
	for scale < 100 && math.Abs(value)*scale < 100 {
		scale *= 10
	}
	return strconv.FormatFloat(math.Round(value*scale)/scale, 'f', -1, 64) + units[0]
}
