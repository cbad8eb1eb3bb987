package world

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// countRivals notes, for each claim that waits for the scheduler, how many
// earlier ones with a pod ask for the very same.
func (w *World) countRivals() {
	earlier := map[string]int{}
	for _, claim := range pick.OldestFirst(w.Claims) {
		name := binding.KeyOf(claim)
		if w.Steps[name].Cause == binding.WaitsForConsumer && claim.DeletionTimestamp == nil && len(w.ActiveUsers(claim)) > 0 {
			w.Rivals[name] = earlier[wish(claim)]
			earlier[wish(claim)]++
		}
	}
}

// maxSteps is more than the binder takes for any one object.
const maxSteps = 16

// settle runs the binder's rules in memory until each claim comes to rest. So
// two claims never count on one volume, and a manifest shows where it would end.
func (w *World) settle() {
	w.Binder = binding.NewState(binding.Options{})
	claims := pick.OldestFirst(w.Claims)
	w.inferClasses(claims)
	for _, class := range w.Classes {
		w.Binder.PutClass(class)
	}
	for _, volume := range w.Volumes {
		w.Binder.PutVolume(volume)
	}
	defaultClass := w.Binder.DefaultClass()
	for _, claim := range claims {
		if input.Draft(claim) && defaultClass != nil && !storagehelpers.PersistentVolumeClaimHasClass(claim) {
			claim.Spec.StorageClassName = &defaultClass.Name // Admission comes before any match.
		}
		w.Binder.PutClaim(claim)
	}
	for _, claim := range claims {
		name := binding.KeyOf(claim)
		step := w.Run(func() binding.Step { return w.Binder.ForClaim(w.Binder.Claim(name)) })
		w.Steps[name] = step
		if input.Draft(claim) {
			w.Claims[name] = step.Claim
			if step.Volume != nil {
				w.Volumes[step.Volume.Name] = step.Volume
			}
		}
	}
}

// Run performs the writes that next asks for, and returns the first step that is not one.
func (w *World) Run(next func() binding.Step) (step binding.Step) {
	for range maxSteps {
		step = next()
		switch step.Action {
		case binding.SaveClaim, binding.SaveClaimStatus:
			w.Binder.PutClaim(step.Claim)
		case binding.SaveVolume, binding.SaveVolumeStatus:
			w.Binder.PutVolume(step.Volume)
		default:
			return step
		}
	}
	return step
}

// inferClasses makes up for classes that cannot be read: a claim that was handed
// to a provisioner shows that its class exists, and whose it is.
func (w *World) inferClasses(claims []*corev1.PersistentVolumeClaim) {
	if _, hidden := w.Unseen[input.KindClass]; !hidden {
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
		w.Classes[name] = class
	}
}
