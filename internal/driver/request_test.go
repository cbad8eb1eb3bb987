//go:build linux

package driver

import (
	"math"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
)

func FuzzChooseSize(f *testing.F) {
	f.Add(int64(0), int64(0), int64(1))
	f.Add(int64(1e9), int64(1e9+4096), int64(16<<20))
	f.Add(int64(math.MaxInt64), int64(0), int64(1))
	f.Add(int64(0), int64(100), int64(1))
	f.Fuzz(func(t *testing.T, required, limit, floor int64) {
		floor = max(floor, 1)
		size, err := chooseSize([]int64{mebibyte, 4096}, &csi.CapacityRange{RequiredBytes: required, LimitBytes: limit}, floor)
		if err == nil && (size < required || size < floor || limit != 0 && size > limit || size%4096 != 0) {
			t.Errorf("chose %d", size)
		}
		if err != nil && limit == 0 && required >= 0 && max(required, floor) < 1<<62 {
			t.Errorf("refused: %v", err)
		}
	})
}

func FuzzInlineSize(f *testing.F) {
	for _, seed := range []string{"100Mi", "1.5Gi", "0", "-1", "1e999999999", "99999999999999999999Ei", ".."} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		size, err := parseInlineSize(map[string]string{"size": text}, DefaultInlineLimit)
		if err == nil && (size <= 0 || size > DefaultInlineLimit) {
			t.Errorf("accepted %d", size)
		}
	})
}
