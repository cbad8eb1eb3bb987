package provisioning

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/stock"
)

// Provisioner is who decides: a driver, and in per-node mode the node that it serves.
type Provisioner struct {
	Driver    string
	Migration migration.Plugins
	// Node is nil unless the provisioner serves only the claims of one node.
	Node *locality.Node
	// Home is the node whose disks the driver has, in either mode. It is nil for a driver that reaches all.
	Home  *locality.Node
	Names stock.Names
	// NoVolunteering leaves it to others to select a node for a claim with immediate binding.
	NoVolunteering bool
}

// Serves reports whether a class's provisioner means this driver.
func (p Provisioner) Serves(provisioner string) bool {
	driver, migrated := p.Migration.Driver(provisioner)
	return provisioner == p.Driver || migrated && driver == p.Driver
}

// AskedBy reports whether the binder has handed a claim to this driver.
func (p Provisioner) AskedBy(claim *corev1.PersistentVolumeClaim) bool {
	name, _ := inspect.Provisioner(claim)
	return name == p.Driver || claim.Annotations[storagehelpers.AnnMigratedTo] == p.Driver
}

const volumePrefix = "pvc"

// VolumeName returns the usual name of the disk and the volume that are made for a claim.
func VolumeName(claim types.UID) string { return Provisioner{}.VolumeName(claim) }

// VolumeName returns the name that this provisioner gives them.
func (p Provisioner) VolumeName(claim types.UID) string { return p.Names.Of(volumePrefix, claim) }

// ClaimStep is what a provisioner does next about a claim.
type ClaimStep int

const (
	// Leave means that the claim is not this provisioner's to serve, or not yet.
	Leave ClaimStep = iota
	// Refuse means that the claim cannot be served as it stands.
	Refuse
	// Volunteer means that this node should offer itself for a claim that no scheduler will place.
	Volunteer
	// TakeOver means that this node should select itself in place of another, if it has the claim's source.
	TakeOver
	// Provision means that a disk should be made.
	Provision
)

// ForClaim returns the next step for a claim and its reason. The class is nil if there is none of
// the claim's name.
func (p Provisioner) ForClaim(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (ClaimStep, string) {
	selected := claim.Annotations[storagehelpers.AnnSelectedNode]
	source, sourceErr := SourceOf(claim)
	another := p.Node != nil && selected != "" && selected != p.Node.Name
	switch {
	case claim.Spec.VolumeName != "":
		return Leave, fmt.Sprintf("the claim has the volume %s", claim.Spec.VolumeName)
	case claim.DeletionTimestamp != nil:
		return Leave, "the claim is being deleted"
	case !p.AskedBy(claim):
		return Leave, fmt.Sprintf("the binder has not handed the claim to %s", p.Driver)
	case another && (!source.Copied() || claim.Spec.Selector != nil):
		return Leave, fmt.Sprintf("the claim is for node %s", selected)
	case class == nil:
		return Leave, fmt.Sprintf("the storage class %q does not exist", storagehelpers.GetPersistentVolumeClaimClass(claim))
	case !p.Serves(class.Provisioner):
		return Leave, fmt.Sprintf("the storage class %s is for the provisioner %s", class.Name, class.Provisioner)
	case selected == "" && inspect.WaitsForConsumer(class):
		return Leave, "the scheduler has not chosen a node"
	case another:
		return TakeOver, fmt.Sprintf("the claim is for node %s, but only the node that has %s can fill it", selected, source.Name)
	case sourceErr != nil:
		return Refuse, sourceErr.Error()
	case source.Kind == FromPopulator:
		return Leave, fmt.Sprintf("a volume populator must fill the claim from %s", source.Name)
	case amount.Vast(*claim.Spec.Resources.Requests.Storage()):
		return Refuse, "the claim requests more than a CSI driver can be asked for, which is 8Ei"
	case claim.Spec.Selector != nil:
		return Refuse, "a claim with spec.selector cannot be provisioned: remove the selector, or create a volume that matches it"
	case p.Node != nil && selected == "" && p.NoVolunteering:
		return Leave, "no node has been selected for the claim"
	case p.Node != nil && selected == "" && !Allows(class.AllowedTopologies, p.Node.Topology):
		return Leave, fmt.Sprintf("the storage class %s does not allow node %s", class.Name, p.Node.Name)
	case p.Node != nil && selected == "":
		return Volunteer, "no node with room for the claim has taken it yet"
	default:
		return Provision, fmt.Sprintf("the driver %s must create the volume %s", p.Driver, p.VolumeName(claim.UID))
	}
}
