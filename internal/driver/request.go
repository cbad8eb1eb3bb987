//go:build linux || darwin

package driver

import (
	"cmp"
	"maps"
	"math"
	"path/filepath"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/dustin/go-humanize"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/store"
)

const (
	// Parameters with this prefix come from Kubernetes, not from the user.
	kubernetesPrefix = "csi.storage.k8s.io/"
	maxNameBytes     = 1024
	defaultSize      = 1 << 30
	mebibyte         = 1 << 20
)

func checkName(name string) error {
	switch {
	case name == "":
		return missing("name")
	case len(name) > maxNameBytes:
		return invalid("name is longer than %d bytes", maxNameBytes)
	}
	return nil
}

// checkKeys names the first parameter that is neither known nor Kubernetes' own.
func checkKeys(parameters map[string]string, known ...string) error {
	for _, key := range slices.Sorted(maps.Keys(parameters)) {
		if !slices.Contains(known, key) && !strings.HasPrefix(key, kubernetesPrefix) {
			return invalid("unknown parameter %q (known: %s)", key, cmp.Or(strings.Join(known, ", "), "none"))
		}
	}
	return nil
}

// access is how a volume is to be used. An empty filesystem leaves the choice to the driver.
type access struct {
	block      bool
	filesystem string
}

// parseAccess returns the one kind of volume that meets every capability.
func parseAccess(traits backend.Traits, capabilities ...*csi.VolumeCapability) (access, error) {
	if len(capabilities) == 0 || slices.Contains(capabilities, nil) {
		return access{}, missing("a volume capability")
	}
	a := access{block: capabilities[0].GetBlock() != nil}
	for _, c := range capabilities {
		switch c.GetAccessMode().GetMode() {
		case csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER, csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY,
			csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER, csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER:
		default:
			return access{}, invalid("access mode %s is not supported: a volume lies on one node, "+
				"so ask for ReadWriteOnce or ReadWriteOncePod", c.GetAccessMode().GetMode())
		}
		filesystem := c.GetMount().GetFsType()
		switch {
		case c.GetBlock() == nil && c.GetMount() == nil:
			return access{}, missing("an access type")
		case a.block != (c.GetBlock() != nil):
			return access{}, invalid("a volume cannot be both a block device and a filesystem")
		case filesystem != "" && filesystem != store.Ext4 && filesystem != store.XFS:
			return access{}, invalid("filesystem %q is not supported: want ext4 or xfs", filesystem)
		case filesystem != "" && a.filesystem != "" && filesystem != a.filesystem:
			return access{}, invalid("a volume cannot be both %s and %s", a.filesystem, filesystem)
		}
		a.filesystem = cmp.Or(a.filesystem, filesystem)
	}
	if !traits.Devices {
		if a.block {
			return access{}, invalid("block volumes need the image back end (loop mode), which needs root")
		}
		a.filesystem = ""
	}
	return a, nil
}

// suits reports whether an existing volume can be used in this way.
func (a access) suits(r store.Record) bool {
	return a.block == r.Block && (a.filesystem == "" || a.filesystem == r.Filesystem)
}

func (a access) String() string {
	if a.block {
		return "a block device"
	}
	return cmp.Or(a.filesystem, "a filesystem")
}

func accessOf(r store.Record) access { return access{r.Block, r.Filesystem} }

// minimumSize is the least that each mkfs makes a sound filesystem in.
func minimumSize(filesystem string) int64 {
	switch filesystem {
	case store.XFS:
		return 300 * mebibyte
	case store.Ext4:
		return 16 * mebibyte
	}
	return 1
}

// atLeastOneByte keeps a range with no lower end from getting the default size.
func atLeastOneByte(r *csi.CapacityRange) *csi.CapacityRange {
	return &csi.CapacityRange{RequiredBytes: cmp.Or(r.GetRequiredBytes(), 1), LimitBytes: r.GetLimitBytes()}
}

// chooseSize returns a size within the range and no less than floor, in the first of the units that the limit allows.
func chooseSize(units []int64, r *csi.CapacityRange, floor int64) (int64, error) {
	required, limit := r.GetRequiredBytes(), cmp.Or(r.GetLimitBytes(), math.MaxInt64)
	if required < 0 || limit < required {
		return 0, invalid("a request of %s with a limit of %s cannot be met", asWritten(required), asWritten(r.GetLimitBytes()))
	}
	finest := units[len(units)-1]
	if required == 0 {
		required = min(defaultSize, limit-limit%finest)
	}
	least := max(required, floor)
	for _, unit := range units {
		if padding := (unit - least%unit) % unit; least <= limit-padding {
			return least + padding, nil
		}
	}
	if floor > limit {
		return 0, status.Errorf(codes.OutOfRange, "the limit of %s is below the minimum of %s for this volume: raise it to %s or more",
			asWritten(limit), humanize.IBytes(uint64(floor)), asWritten(floor))
	}
	return 0, status.Errorf(codes.OutOfRange, "no multiple of %d bytes lies between the request of %s and the limit of %s: "+
		"write the sizes in Mi or Gi", finest, asWritten(least), asWritten(limit))
}

// asWritten spells a size exactly, and as its claim most likely does: 10M, 16Mi.
func asWritten(size int64) string {
	binary, decimal := resource.NewQuantity(size, resource.BinarySI).String(), resource.NewQuantity(size, resource.DecimalSI).String()
	if len(decimal) < len(binary) {
		return decimal
	}
	return binary
}

// cleanPath checks a path that the caller chose.
func cleanPath(field, path string) (string, error) {
	switch {
	case path == "":
		return "", missing(field)
	case !filepath.IsAbs(path) || strings.ContainsRune(path, 0):
		return "", invalid("%s %q is not an absolute path", field, path)
	}
	return filepath.Clean(path), nil
}
