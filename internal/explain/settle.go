package explain

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// maxSteps is more than the binder takes for any one object.
const maxSteps = 16

// settle runs the binder's rules in memory until each claim comes to rest. So
// two claims never count on one volume, and a manifest shows where it would end.
func (w *world) settle() {
	w.binder = binding.NewState(binding.Options{})
	claims := oldestFirst(w.claims)
	w.inferClasses(claims)
	for _, class := range w.classes {
		w.binder.PutClass(class)
	}
	for _, volume := range w.volumes {
		w.binder.PutVolume(volume)
	}
	defaultClass := w.binder.DefaultClass()
	for _, claim := range claims {
		if draft(claim) && defaultClass != nil && !storagehelpers.PersistentVolumeClaimHasClass(claim) {
			claim.Spec.StorageClassName = &defaultClass.Name // Admission comes before any match.
		}
		w.binder.PutClaim(claim)
	}
	for _, claim := range claims {
		name := binding.KeyOf(claim)
		step := w.run(func() binding.Step { return w.binder.ForClaim(w.binder.Claim(name)) })
		w.steps[name] = step
		if draft(claim) {
			w.claims[name] = step.Claim
			if step.Volume != nil {
				w.volumes[step.Volume.Name] = step.Volume
			}
		}
	}
}

// run performs the writes that next asks for, and returns the first step that is not one.
func (w *world) run(next func() binding.Step) (step binding.Step) {
	for range maxSteps {
		step = next()
		switch step.Action {
		case binding.SaveClaim, binding.SaveClaimStatus:
			w.binder.PutClaim(step.Claim)
		case binding.SaveVolume, binding.SaveVolumeStatus:
			w.binder.PutVolume(step.Volume)
		default:
			return step
		}
	}
	return step
}

// inferClasses makes up for classes that cannot be read: a claim that was handed
// to a provisioner shows that its class exists, and whose it is.
func (w *world) inferClasses(claims []*corev1.PersistentVolumeClaim) {
	if _, hidden := w.unseen[kindClass]; !hidden {
		return
	}
	for _, claim := range claims {
		name := storagehelpers.GetPersistentVolumeClaimClass(claim)
		provisioner, _ := inspect.Provisioner(claim)
		if name == "" || provisioner == "" || claim.Spec.VolumeName != "" {
			continue
		}
		class := &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: name}, Provisioner: provisioner}
		if storagehelpers.IsDelayBindingProvisioning(claim) {
			class.VolumeBindingMode = new(storagev1.VolumeBindingWaitForFirstConsumer)
		}
		w.classes[name] = class
	}
}
