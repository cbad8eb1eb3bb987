package prose

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/rules/amount"
)

// Size writes a quantity as it stands, unless that takes more digits than a person reads at a glance.
func Size(size *resource.Quantity) string {
	const longest = len("102400Mi")
	text := size.String()
	if len(text) <= longest || amount.Vast(*size) {
		return text
	}
	return amount.Short(amount.Bytes(*size))
}

// Bytes is amount.Short, with a unit for the smallest numbers too.
func Bytes(n int64) string {
	if n < 1<<10 {
		return fmt.Sprint(n, " bytes")
	}
	return amount.Short(n)
}

var manyBytes = regexp.MustCompile(`\b\d{7,} ?(bytes|B)\b`)

// Readable rewrites the counts of bytes in what a driver has said: 10995116277760 bytes becomes 10Ti.
func Readable(text string) string {
	return manyBytes.ReplaceAllStringFunc(text, func(match string) string {
		n, err := strconv.ParseInt(strings.TrimRight(match, " bytesB"), 10, 64)
		if err != nil {
			return match
		}
		return amount.Short(n)
	})
}
