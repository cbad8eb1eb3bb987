// Package grow decides when a claim that is filling up asks for more, and for how much.
package grow

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/amount"
)

// The annotations of a claim or its class. The claim's win, one by one.
const (
	AtAnnotation    = prefix + "at"
	ByAnnotation    = prefix + "by"
	LimitAnnotation = prefix + "limit"

	prefix = api.Driver + "/grow-"
	// off, as AtAnnotation, exempts a claim from its class's policy.
	off = "off"

	mebibyte = 1 << 20
)

// Policy says when and how far a claim grows.
type Policy struct {
	// At is a percentage of bytes or of inodes.
	At float64
	// A step is byPercent of the size, or else byBytes.
	byPercent float64
	byBytes   int64
	Limit     resource.Quantity
}

// PolicyOf returns nil for a claim that is not to grow. An error names the annotation and its object. The class may be nil.
func PolicyOf(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (*Policy, error) {
	type setting struct{ value, owner string }
	settings := map[string]setting{}
	collect := func(owner string, annotations map[string]string) {
		for key, value := range annotations {
			if strings.HasPrefix(key, prefix) {
				settings[key] = setting{strings.TrimSpace(value), owner}
			}
		}
	}
	if class != nil {
		collect("StorageClass "+class.Name, class.Annotations)
	}
	collect("the PVC", claim.Annotations)
	if len(settings) == 0 || settings[AtAnnotation].value == off {
		return nil, nil
	}
	policy := &Policy{At: 80, byPercent: 25}
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		if want := policy.set(key, settings[key].value); want != "" {
			return nil, fmt.Errorf("the annotation %s of %s is %.40q: %s", key, settings[key].owner, settings[key].value, want)
		}
	}
	if policy.Limit.IsZero() {
		return nil, fmt.Errorf("the annotation %s is missing: set it on the PVC or its class, to a size such as 100Gi", LimitAnnotation)
	}
	if own := *claim.Spec.Resources.Limits.Storage(); own.Sign() > 0 && amount.Compare(own, policy.Limit) < 0 {
		policy.Limit = own
	}
	return policy, nil
}

// set returns what is wanted in place of a bad value.
func (p *Policy) set(key, value string) (want string) {
	switch key {
	case AtAnnotation:
		if p.At = percentage(value); p.At == 0 || p.At >= 100 {
			return "want a percentage below 100, such as 80%, or " + off
		}
	case ByAnnotation:
		if p.byPercent, p.byBytes = percentage(value), amount.Bytes(size(value)); p.byPercent == 0 && p.byBytes == 0 {
			return "want a percentage such as 25%, or a size such as 10Gi"
		}
	case LimitAnnotation:
		if p.Limit = size(value); p.Limit.IsZero() {
			return "want a size such as 100Gi"
		}
	default:
		return "there is no such setting, only grow-at, grow-by and grow-limit"
	}
	return ""
}

// percentage returns zero for anything but a positive one.
func percentage(text string) float64 {
	digits, marked := strings.CutSuffix(text, "%")
	if value, err := strconv.ParseFloat(digits, 64); marked && err == nil && value > 0 && !math.IsInf(value, 0) {
		return value
	}
	return 0
}

// size returns zero for less than a mebibyte too, which comes of a forgotten unit.
func size(text string) resource.Quantity {
	if value, err := amount.Parse(text); err == nil && !amount.Vast(value) && amount.Bytes(value) >= mebibyte {
		return value
	}
	return resource.Quantity{}
}

// Reached reports whether a volume is full enough to grow.
func (p *Policy) Reached(r Reading) bool { return max(r.Bytes.Percent(), r.Inodes.Percent()) >= p.At }

// after returns the size that follows on one below the limit, in whole mebibytes unless it is the limit.
func (p *Policy) after(size int64) resource.Quantity {
	next := math.Ceil((float64(size)+max(float64(size)*p.byPercent/100, float64(p.byBytes), 1))/mebibyte) * mebibyte
	if next >= float64(amount.Bytes(p.Limit)) || int64(next) <= size {
		return p.Limit
	}
	return *resource.NewQuantity(int64(next), resource.BinarySI)
}
