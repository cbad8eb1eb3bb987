package control

import (
	"fmt"
	"math"
	"strings"
	"time"
	"unicode"
)

// KeepDeleted is the class parameter that keeps the volume of a deleted claim for a time.
// The driver checks it and puts it in the volume's context, and the provisioner obeys it.
const KeepDeleted = "keepDeleted"

// ParseKeepDeleted reads the value of KeepDeleted: a duration such as 90m or 24h, or days such as 7d.
func ParseKeepDeleted(text string) (time.Duration, error) {
	unit, spelled := time.Duration(1), text
	if days, ok := strings.CutSuffix(text, "d"); ok && !strings.ContainsFunc(days, unicode.IsLetter) {
		unit, spelled = 24, days+"h"
	}
	length, err := time.ParseDuration(spelled)
	if err != nil || length < 0 || length > math.MaxInt64/unit {
		return 0, fmt.Errorf("parameter %q is %.40q: want a time such as 24h or 7d", KeepDeleted, text)
	}
	return length * unit, nil
}
