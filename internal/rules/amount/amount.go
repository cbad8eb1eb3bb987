// Package amount compares and reads quantities that anybody may have written.
//
// The methods of resource.Quantity work out every digit, which takes minutes for 1e999999999, and
// Value returns nonsense for what an int64 cannot hold.
package amount

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/conversion"
)

// horizon is far beyond an int64. Quantities past it count as equal.
const horizon = 30

// Compare is Quantity.Cmp.
func Compare(a, b resource.Quantity) int {
	a = bounded(a)
	return a.Cmp(bounded(b))
}

// Equal is Quantity.Equal.
func Equal(a, b resource.Quantity) bool { return Compare(a, b) == 0 }

// Vast reports whether a quantity is too large for an int64, in which CSI counts bytes.
func Vast(q resource.Quantity) bool {
	q = bounded(q)
	return q.CmpInt64(math.MaxInt64) > 0 || q.CmpInt64(-math.MaxInt64) < 0
}

// Bytes is Quantity.Value, but stops at the ends of an int64.
func Bytes(q resource.Quantity) int64 {
	q = bounded(q)
	if Vast(q) {
		return int64(q.Sign()) * math.MaxInt64
	}
	return q.Value()
}

func bounded(q resource.Quantity) resource.Quantity {
	switch {
	case q.IsZero():
		return resource.Quantity{}
	case math.Abs(q.AsApproximateFloat64()) < math.Pow10(horizon):
		return q
	default:
		return *resource.NewScaledQuantity(int64(q.Sign()), horizon)
	}
}

// Parse is resource.ParseQuantity for text that no API server has checked, such as an annotation.
func Parse(text string) (resource.Quantity, error) {
	var exponent int64
	if i := strings.IndexAny(text, "eE"); i >= 0 {
		// A suffix such as Ei is no number, and gives zero.
		exponent, _ = strconv.ParseInt(text[i+1:], 10, 64)
	}
	if len(text) > 2*horizon || exponent > horizon || exponent < -horizon {
		return resource.Quantity{}, fmt.Errorf("the quantity %.40q is out of range", text)
	}
	return resource.ParseQuantity(text)
}

// Semantic is equality.Semantic with Equal for quantities.
var Semantic = func() conversion.Equalities {
	equalities := equality.Semantic.Copy()
	if err := equalities.AddFunc(Equal); err != nil {
		panic(err)
	}
	return equalities
}()
