package binding

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// Check is one way in which a volume can fail to fit a claim.
type Check string

// The checks.
const (
	CheckTaken           Check = "Taken"
	CheckDeleting        Check = "Deleting"
	CheckSize            Check = "Size"
	CheckAccessModes     Check = "AccessModes"
	CheckVolumeMode      Check = "VolumeMode"
	CheckAttributesClass Check = "AttributesClass"
	CheckClass           Check = "Class"
	CheckSelector        Check = "Selector"
)

// Mismatch is a check that a volume fails for a claim.
type Mismatch struct {
	Check Check
	// Message completes a sentence that starts with the volume's name.
	Message string
}

// Which checks apply depends on who has asked for whom.
var (
	whenReserved = []Check{CheckDeleting, CheckSize, CheckAccessModes, CheckVolumeMode, CheckAttributesClass}
	whenNamed    = []Check{CheckTaken, CheckDeleting, CheckSize, CheckAccessModes, CheckVolumeMode, CheckAttributesClass, CheckClass}
	whenUnasked  = []Check{
		CheckTaken, CheckDeleting, CheckSize, CheckAccessModes, CheckVolumeMode, CheckAttributesClass, CheckClass, CheckSelector,
	}
)

func checksFor(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) []Check {
	named, reserved := claim.Spec.VolumeName == volume.Name, storagehelpers.IsVolumeBoundToClaim(volume, claim)
	switch {
	case named && reserved:
		return nil
	case named:
		return whenNamed
	case reserved:
		return whenReserved
	}
	return whenUnasked
}

// Mismatches returns every way in which a volume fails to fit a claim.
func Mismatches(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) []Mismatch {
	var mismatches []Mismatch
	selector := selectorOf(claim)
	for _, check := range checksFor(claim, volume) {
		if !check.passes(claim, selector, volume) {
			mismatches = append(mismatches, Mismatch{check, check.describe(claim, volume)})
		}
	}
	return mismatches
}

// fits is Mismatches for the hot path: it takes the claim's selector ready made,
// stops at the first failure and builds no text.
func fits(claim *corev1.PersistentVolumeClaim, selector labels.Selector, volume *corev1.PersistentVolume) bool {
	for _, check := range checksFor(claim, volume) {
		if !check.passes(claim, selector, volume) {
			return false
		}
	}
	return true
}

func (c Check) passes(claim *corev1.PersistentVolumeClaim, selector labels.Selector, volume *corev1.PersistentVolume) bool {
	switch c {
	case CheckTaken:
		return volume.Spec.ClaimRef == nil
	case CheckDeleting:
		return volume.DeletionTimestamp == nil
	case CheckSize:
		return amount.Compare(capacityOf(volume), requestOf(claim)) >= 0
	case CheckAccessModes:
		return offers(volume.Spec.AccessModes, claim.Spec.AccessModes)
	case CheckVolumeMode:
		return inspect.VolumeMode(volume.Spec.VolumeMode) == inspect.VolumeMode(claim.Spec.VolumeMode)
	case CheckAttributesClass:
		return ptr.Deref(volume.Spec.VolumeAttributesClassName, "") == ptr.Deref(claim.Spec.VolumeAttributesClassName, "")
	case CheckClass:
		return storagehelpers.GetPersistentVolumeClass(volume) == storagehelpers.GetPersistentVolumeClaimClass(claim)
	case CheckSelector:
		return selector.Matches(labels.Set(volume.Labels))
	}
	return false
}

func (c Check) describe(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) string {
	switch c {
	case CheckTaken:
		return describeHolder(claim, volume)
	case CheckDeleting:
		return "is being deleted"
	case CheckSize:
		return describeShortfall(capacityOf(volume), requestOf(claim))
	case CheckAccessModes:
		return fmt.Sprintf("offers access modes %v, the claim asks for %v", volume.Spec.AccessModes, claim.Spec.AccessModes)
	case CheckVolumeMode:
		return fmt.Sprintf("has volume mode %s, the claim asks for %s", inspect.VolumeMode(volume.Spec.VolumeMode),
			inspect.VolumeMode(claim.Spec.VolumeMode))
	case CheckAttributesClass:
		return fmt.Sprintf("has attributes class %q, the claim asks for %q",
			ptr.Deref(volume.Spec.VolumeAttributesClassName, ""), ptr.Deref(claim.Spec.VolumeAttributesClassName, ""))
	case CheckClass:
		return fmt.Sprintf("has storage class %q, the claim asks for %q",
			storagehelpers.GetPersistentVolumeClass(volume), storagehelpers.GetPersistentVolumeClaimClass(claim))
	default:
		return fmt.Sprintf("has labels {%s}, which the claim's selector {%s} does not match",
			labels.Set(volume.Labels), metav1.FormatLabelSelector(claim.Spec.Selector))
	}
}

// describeShortfall puts a decimal size and a binary one in one unit, since 1G and 1Gi look equal.
func describeShortfall(size, request resource.Quantity) string {
	mixed := size.Format != resource.BinarySI && request.Format == resource.BinarySI
	if !mixed || amount.Vast(size) || amount.Bytes(size)%1e6 != 0 {
		return fmt.Sprintf("offers %s, the claim asks for %s", &size, &request)
	}
	return fmt.Sprintf("offers %dM, the claim asks for %s (%dM)", size.ScaledValue(resource.Mega),
		&request, request.ScaledValue(resource.Mega))
}

// NamesClaim reports whether a volume's claimRef has the claim's name, whatever its UID.
func NamesClaim(volume *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) bool {
	return volume.Spec.ClaimRef != nil && referenceOf(volume).Key == KeyOf(claim)
}

func describeHolder(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) string {
	ref := volume.Spec.ClaimRef
	switch {
	case NamesClaim(volume, claim):
		return fmt.Sprintf("still belongs to an earlier claim of the same name (UID %s)", ref.UID)
	case ref.UID == "":
		return fmt.Sprintf("is reserved for claim %s/%s", ref.Namespace, ref.Name)
	case released(volume):
		return fmt.Sprintf("is %s and still names claim %s/%s", volume.Status.Phase, ref.Namespace, ref.Name)
	}
	return fmt.Sprintf("is bound to claim %s/%s", ref.Namespace, ref.Name)
}

func joinMismatches(mismatches []Mismatch) string {
	messages := make([]string, len(mismatches))
	for i, mismatch := range mismatches {
		messages[i] = mismatch.Message
	}
	return strings.Join(messages, "; it ")
}

// selectorOf matches nothing for a selector that cannot be parsed.
func selectorOf(claim *corev1.PersistentVolumeClaim) labels.Selector {
	if claim.Spec.Selector == nil {
		return labels.Everything()
	}
	selector, err := metav1.LabelSelectorAsSelector(claim.Spec.Selector)
	if err != nil {
		return labels.Nothing()
	}
	return selector
}

func capacityOf(volume *corev1.PersistentVolume) resource.Quantity {
	return volume.Spec.Capacity[corev1.ResourceStorage]
}

func requestOf(claim *corev1.PersistentVolumeClaim) resource.Quantity {
	return claim.Spec.Resources.Requests[corev1.ResourceStorage]
}
