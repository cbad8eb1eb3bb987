package amount_test

import (
	"math"
	"testing"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/rules/amount"
)

func TestOnlyASlipOfTheUnitIsDoubted(t *testing.T) {
	for size, want := range map[string]string{
		"200m":  "200m is a fifth of a byte, since m means a thousandth: 200Mi was probably meant",
		"1500m": "1500m is 1.5 bytes, since m means a thousandth: 1500Mi was probably meant",
		"10":    "10 has no unit, so it counts bytes: 10Gi was probably meant",
		"512":   "512 has no unit, so it counts bytes: 512Mi was probably meant",
		"200M":  "", "200Mi": "", "1Ki": "", "1.1Gi": "", "1181116006400m": "", "1073741824": "", "0": "", "-1": "", "1e999999999": "",
	} {
		if got, _ := amount.Doubt(resource.MustParse(size)); got != want {
			t.Errorf("%s: got %q, want %q", size, got, want)
		}
	}
}

func TestShortSizesHaveThreeDigits(t *testing.T) {
	for bytes, want := range map[int64]string{
		0: "0", 1023: "1023", 16 << 20: "16Mi", 1<<30 - 1: "1Gi", 1280 << 20: "1.25Gi", 10_000_000: "9.54Mi", math.MaxInt64: "8Ei",
	} {
		if got := amount.Short(bytes); got != want {
			t.Errorf("%d: got %s, want %s", bytes, got, want)
		}
	}
}

func TestAFilesystemIsFullWhenOnlyItsReserveIsLeft(t *testing.T) {
	if got := (amount.Fill{Total: 100, Used: 95}).Percent(); got != 100 {
		t.Errorf("got %v%%", got)
	}
	if device := (amount.Fill{Total: 100}); device.Known() || device.Percent() != 0 {
		t.Errorf("a raw device counts as %v%% full", device.Percent())
	}
}
