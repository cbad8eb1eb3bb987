package amount

import (
	"fmt"

	"k8s.io/apimachinery/pkg/api/resource"
)

// Doubt returns a warning if a size is so small that its unit must be a slip, and the size that was probably meant.
// Both are empty for any other size, also for 1.1Gi, which the API server rewrites as 1181116006400m.
func Doubt(size resource.Quantity) (warning, meant string) {
	if size.Sign() <= 0 || Compare(size, resource.MustParse("1Ki")) > 0 {
		return "", ""
	}
	milli := size.MilliValue()
	switch bytes := milli / 1000; {
	case milli%1000 != 0:
		warning, meant = fmt.Sprintf("%dm is %s, since m means a thousandth", milli, thousandths(milli)), fmt.Sprintf("%dMi", milli)
	case size.Format == resource.BinarySI:
		return "", ""
	default:
		warning, meant = fmt.Sprintf("%d has no unit, so it counts bytes", bytes), fmt.Sprintf("%dGi", bytes)
		if bytes >= 128 {
			meant = fmt.Sprintf("%dMi", bytes)
		}
	}
	return warning + ": " + meant + " was probably meant", meant
}

func thousandths(milli int64) string {
	if part, named := map[int64]string{100: "a tenth", 200: "a fifth", 250: "a quarter", 500: "half"}[milli]; named {
		return part + " of a byte"
	}
	return fmt.Sprintf("%g bytes", float64(milli)/1000)
}
