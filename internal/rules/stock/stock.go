// Package stock describes the sidecars of kubernetes-csi that Stowage stands in for: their leases, the names that they
// give to disks, and what becomes of each of their flags.
package stock

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Sidecar is one of the four containers that run beside a driver's controller.
type Sidecar string

// The sidecars.
const (
	Provisioner Sidecar = "provisioner"
	Attacher    Sidecar = "attacher"
	Resizer     Sidecar = "resizer"
	Snapshotter Sidecar = "snapshotter"
)

// Sidecars lists them all, in the order in which their leases are taken.
func Sidecars() []Sidecar { return []Sidecar{Provisioner, Attacher, Resizer, Snapshotter} }

// ParseSidecar reads a sidecar's name.
func ParseSidecar(name string) (Sidecar, error) {
	if !slices.Contains(Sidecars(), Sidecar(name)) {
		return "", fmt.Errorf("%q is not one of the sidecars %s", name, Join(Sidecars()))
	}
	return Sidecar(name), nil
}

// Join writes sidecars as a flag's value.
func Join(sidecars []Sidecar) string {
	var names []string
	for _, sidecar := range sidecars {
		names = append(names, string(sidecar))
	}
	return strings.Join(names, ",")
}

var unfitForLease = regexp.MustCompile(`[^a-zA-Z0-9-]`)

// Lease returns the name of the Lease that a driver's sidecar elects its leader by.
func (s Sidecar) Lease(driver string) string {
	prefix := map[Sidecar]string{
		Attacher: "external-attacher-leader-", Resizer: "external-resizer-", Snapshotter: "external-snapshotter-leader-",
	}
	return prefix[s] + unfitForLease.ReplaceAllString(driver, "-")
}
