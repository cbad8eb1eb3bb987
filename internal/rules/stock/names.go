package stock

import (
	"cmp"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	// fewestDigits keeps two objects from getting one name, by which a driver would take them for one.
	fewestDigits = 8
	allDigits    = 32
)

// Names makes the name by which a driver knows a disk or a snapshot. The zero value gives the usual ones.
type Names struct {
	Prefix string
	// UIDLength, if positive, keeps only that many digits of the UID, and none of its dashes.
	UIDLength int
}

// Of returns the name for the object that has a UID. usual is the prefix unless another is set.
func (n Names) Of(usual string, uid types.UID) string {
	id := string(uid)
	if n.UIDLength > 0 {
		id = digits(uid)
		id = id[:min(n.UIDLength, len(id))]
	}
	return cmp.Or(n.Prefix, usual) + "-" + id
}

// Usual reports whether the names are those of the zero value.
func (n Names) Usual(usual string) bool { return cmp.Or(n.Prefix, usual) == usual && n.UIDLength <= 0 }

// Named reports whether any Names gives that name for the UID.
func Named(name string, uid types.UID) bool {
	last := name[strings.LastIndex(name, "-")+1:]
	return strings.HasSuffix(name, "-"+string(uid)) || len(last) >= fewestDigits && strings.HasPrefix(digits(uid), last)
}

func digits(uid types.UID) string { return strings.ReplaceAll(string(uid), "-", "") }

// CheckUIDLength refuses a length that is impossible or unsafe. Zero and -1 keep the whole UID.
func CheckUIDLength(count int) error {
	if count != 0 && count != -1 && (count < fewestDigits || count > allDigits) {
		return fmt.Errorf("a name needs %d to %d digits of the UID to be unique, or -1 for all of it", fewestDigits, allDigits)
	}
	return nil
}

// CheckVolumePrefix refuses a prefix that would give disks a name that their PVs cannot have.
func CheckVolumePrefix(prefix string) error {
	name := Names{Prefix: prefix}.Of("pvc", "00000000-0000-0000-0000-000000000000")
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return fmt.Errorf("the name of a PV cannot start with %q", prefix)
	}
	return nil
}
