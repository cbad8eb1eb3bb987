package explain

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/migration"
)

// noFit explains a claim for which nothing will provision a volume. The fault is
// the class's, unless some volume was evidently meant for the claim.
func (w *world) noFit(claim *corev1.PersistentVolumeClaim, step binding.Step) *Finding {
	finding := w.classFault(claim, step)
	nearest := w.stock.nearest(claim)
	if len(nearest) == 0 {
		return w.withNearest(finding)
	}
	near, fixes := nearest[0], w.takeVolume(claim, nearest[0])
	ofItsClass := !near.fails(binding.CheckClass) && (len(near.lacks) == 1 || step.Cause != binding.NoClassAndNoFit)
	switch {
	case binding.NamesClaim(near.volume, claim), ofItsClass && !hasSource(claim):
		finding.Cause, finding.at.broken = NoVolumeFits, roleVolume
		if near.fails(binding.CheckTaken) && (len(near.lacks) == 1 || binding.NamesClaim(near.volume, claim)) {
			finding.Cause = takenCause(claim, near.volume)
		}
		finding.Message = w.unserved(claim, step)
		if finding.Cause != NoVolumeFits {
			finding.Message = fmt.Sprintf("volume %s %s, and no other fits", near.volume.Name, near.lacks[0].Message)
		}
		if step.Cause == binding.ClassMissing && !near.fails(binding.CheckClass) {
			finding.Fixes = []Fix{addVolume(claim)} // The class is a name that volumes share, and no slip.
		}
		if binding.NamesClaim(near.volume, claim) && len(fixes) > 0 {
			finding.Fixes = nil // They would give the claim another volume than its own.
		}
		finding.Fixes = append(fixes, finding.Fixes...)
	case len(near.lacks) == 1 && !inService(near.volume):
		for _, fix := range fixes {
			if !slices.ContainsFunc(finding.Fixes, func(f Fix) bool { return f.Description == fix.Description }) {
				finding.fix(fix)
			}
		}
	}
	return w.withNearest(finding)
}

func (w *world) classFault(claim *corev1.PersistentVolumeClaim, step binding.Step) *Finding {
	finding := w.claimFinding(NoVolumeFits, claim, roleClass, "%s", w.unserved(claim, step))
	name, usable := storagehelpers.GetPersistentVolumeClaimClass(step.Claim), w.usableClass(claim, "")
	w.sees(kindVolume)
	switch {
	case !storagehelpers.PersistentVolumeClaimHasClass(step.Claim):
		finding.Cause = NoClass
		if w.sees(kindClass) && usable != nil {
			return finding.fix(Fix{
				Description: fmt.Sprintf("give the claim storageClassName %q", usable.Name),
				Command:     w.patch(claim, setClass(claim, usable.Name)),
				Warning:     w.fillWarning(claim),
			}, Fix{
				Description: "make " + usable.Name + " the default for the whole cluster",
				Command:     w.kubectl("annotate", usable, "--overwrite", binding.DefaultClassAnnotation+"=true"),
				Warning:     w.fillWarning(claim),
			})
		}
		finding.fix(Fix{Description: "install a provisioner, and mark its StorageClass as the default"})
	case name == "":
		finding.Cause = EmptyClass
		if usable != nil {
			finding.fix(w.useClass(claim, usable.Name))
		}
	case step.Cause == binding.ClassMissing:
		finding.Cause = ClassMissing
		if w.sees(kindClass) {
			finding.Message = step.Message
		}
		meant := w.spelling.guess(Ref{Kind: kindClass, Name: name}, w.classNames)
		if meant != "" && w.mayFill(claim, w.classes[meant]) {
			finding.Message += fmt.Sprintf("; did you mean %q?", meant)
			return finding.fix(w.useClass(claim, meant))
		}
		if usable != nil {
			finding.fix(w.useClass(claim, usable.Name))
		}
		if hasSource(claim) {
			return finding.fix(Fix{
				Description: fmt.Sprintf("create a StorageClass named %q, for the driver that has the claim's source", name),
			})
		}
		return finding.fix(Fix{Description: fmt.Sprintf("create a StorageClass named %q, or a PersistentVolume of that class", name)})
	case w.classes[name] != nil && w.classes[name].Provisioner != storagehelpers.NotSupportedProvisioner:
		finding.Cause = ProvisionerAbsent
		if usable != nil {
			finding.fix(w.useClass(claim, usable.Name))
		}
	default:
		finding.at.broken = roleVolume
	}
	return finding.fix(addVolume(claim))
}

func (w *world) unserved(claim *corev1.PersistentVolumeClaim, step binding.Step) string {
	return "no volume fits the claim, and none will be provisioned: " + whyNoneIsMade(step, w.classOf(claim))
}

func whyNoneIsMade(step binding.Step, class *storagev1.StorageClass) string {
	switch name := storagehelpers.GetPersistentVolumeClaimClass(step.Claim); {
	case !storagehelpers.PersistentVolumeClaimHasClass(step.Claim):
		return "the claim names no storage class, and there is no default class"
	case name == "":
		return `storageClassName is "", which asks for no class, whereas leaving it unset asks for the default`
	case class == nil:
		return fmt.Sprintf("no StorageClass %q was found", name)
	case class.Provisioner == storagehelpers.NotSupportedProvisioner:
		return fmt.Sprintf("the volumes of class %s are made by hand", name)
	default:
		return fmt.Sprintf("nothing serves %s, the provisioner of class %s", class.Provisioner, name)
	}
}

func addVolume(claim *corev1.PersistentVolumeClaim) Fix {
	class, spec := storagehelpers.GetPersistentVolumeClaimClass(claim), &claim.Spec
	fix := Fix{Description: fmt.Sprintf("add a PersistentVolume of class %q that offers %s %s",
		class, spec.Resources.Requests.Storage(), shape(spec.AccessModes, spec.VolumeMode))}
	if hasSource(claim) {
		fix.Warning = "Put the data on it first: nothing fills such a volume from the claim's data source."
	}
	return fix
}

func (w *world) classNames() []string {
	return append(slices.Collect(maps.Keys(w.classes)), w.stock.classNames()...)
}

// provisionerOf returns who makes the volumes of a class, or "" if nobody can.
func provisionerOf(class *storagev1.StorageClass) string {
	if driver, migrated := (migration.Plugins{}).Driver(class.Provisioner); migrated {
		return driver
	}
	if strings.HasPrefix(class.Provisioner, migration.InTreePrefix) {
		return ""
	}
	return class.Provisioner
}

// usableClass returns the class that is likeliest to provision a claim, leaving aside
// one provisioner: the default, else one whose driver some node has, else any.
func (w *world) usableClass(claim *corev1.PersistentVolumeClaim, except string) (best *storagev1.StorageClass) {
	defaultClass := w.binder.DefaultClass()
	rank := func(class *storagev1.StorageClass) int {
		return slices.Index([]bool{class == defaultClass, w.registered[provisionerOf(class)], true}, true)
	}
	for _, class := range w.classes {
		provisioner := provisionerOf(class)
		if provisioner == "" || provisioner == except || !w.mayFill(claim, class) {
			continue
		}
		if best == nil || cmp.Or(cmp.Compare(rank(class), rank(best)), cmp.Compare(class.Name, best.Name)) < 0 {
			best = class
		}
	}
	return best
}
