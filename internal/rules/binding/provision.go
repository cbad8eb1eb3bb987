package binding

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/inspect"
)

// DefaultClassAnnotation marks the class for claims that name none.
const DefaultClassAnnotation = "storageclass.kubernetes.io/is-default-class"

// provision is the step for a claim that no volume fits.
func (s *State) provision(claim *corev1.PersistentVolumeClaim) Step {
	if !storagehelpers.PersistentVolumeClaimHasClass(claim) {
		if class := s.DefaultClass(); class != nil {
			claim = claim.DeepCopy()
			claim.Spec.StorageClassName = ptr.To(class.Name)
			return Step{
				Action: SaveClaim, Cause: GetsDefaultClass,
				Message: "the claim has no class, so it gets the default, " + class.Name, Claim: claim,
			}
		}
	}
	name := storagehelpers.GetPersistentVolumeClaimClass(claim)
	class := s.classes[name]
	switch {
	case name == "":
		return pending(claim, NoClassAndNoFit, "no volume fits the claim, and it has no storage class to provision one")
	case class == nil:
		return pending(claim, ClassMissing, fmt.Sprintf("no volume fits the claim, and its storage class %q does not exist", name))
	case s.schedulerChooses(claim) && !storagehelpers.IsDelayBindingProvisioning(claim):
		return pending(claim, WaitsForConsumer, fmt.Sprintf("class %s binds a claim only once its first consumer, a pod, is created", name))
	}

	provisioner, served := s.options.Migration.Provisioner(class.Provisioner)
	if !served {
		return pending(claim, NoProvisioner,
			fmt.Sprintf("no volume fits the claim, and class %s cannot provision one: nothing serves %s", name, provisioner))
	}
	message := fmt.Sprintf("waiting for provisioner %s to create a volume, or for an administrator to add one that fits", provisioner)
	if claim.Annotations[storagehelpers.AnnStorageProvisioner] == provisioner {
		return pending(claim, WaitsForProvisioner, message)
	}
	claim = claim.DeepCopy()
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, storagehelpers.AnnStorageProvisioner, provisioner)
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, storagehelpers.AnnBetaStorageProvisioner, provisioner)
	return Step{Action: SaveClaim, Cause: WaitsForProvisioner, Message: message, Claim: s.options.Migration.MarkClaim(claim)}
}

// WithPods sharpens WaitsForConsumer, given the pods that use the claim: if some
// are waiting to be scheduled, that is what the claim waits for.
func (s Step) WithPods(pods []corev1.Pod) Step {
	var names []string
	for i := range pods {
		if pod := &pods[i]; pod.Spec.NodeName == "" && !inspect.Finished(pod) && pod.DeletionTimestamp == nil {
			names = append(names, pod.Name)
		}
	}
	if s.Cause == WaitsForConsumer && len(names) > 0 {
		slices.Sort(names)
		s.Cause, s.Message = WaitsForScheduler, "waiting for the scheduler to place pod "+strings.Join(names, ", ")
	}
	return s
}

// DefaultClass returns the newest class that is marked as the default, or nil.
func (s *State) DefaultClass() (newest *storagev1.StorageClass) {
	for _, class := range s.classes {
		if class.Annotations[DefaultClassAnnotation] != "true" &&
			class.Annotations["storageclass.beta.kubernetes.io/is-default-class"] != "true" {
			continue
		}
		if newest == nil ||
			cmp.Or(newest.CreationTimestamp.Compare(class.CreationTimestamp.Time), strings.Compare(class.Name, newest.Name)) < 0 {
			newest = class
		}
	}
	return newest
}

func (s *State) schedulerChooses(claim *corev1.PersistentVolumeClaim) bool {
	return inspect.WaitsForConsumer(s.classes[storagehelpers.GetPersistentVolumeClaimClass(claim)])
}
