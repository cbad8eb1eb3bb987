package unbound

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
)

func withNearest(w *world.World, finding *report.Finding) *report.Finding {
	if finding == nil || finding.Nearest != nil {
		return finding
	}
	anyClass := slices.Contains([]report.Cause{report.NoClass, report.EmptyClass, report.ClassMissing, report.NoVolumeFits}, finding.Cause)
	for _, near := range w.Stock.Nearest(finding.At.Claim) {
		// A volume with no class may have been meant for a claim that got the default.
		hasClass := storagehelpers.GetPersistentVolumeClass(near.Volume) != ""
		if !anyClass && near.Distance > world.Misspelt && near.Fails(binding.CheckClass) && hasClass {
			continue
		}
		finding.Nearest = append(finding.Nearest, near.Describe())
	}
	return finding
}

// noFit explains a claim for which nothing will provision a volume. The fault is
// the class's, unless some volume was evidently meant for the claim.
func noFit(w *world.World, claim *corev1.PersistentVolumeClaim, step binding.Step) *report.Finding {
	finding := classFault(w, claim, step)
	nearest := w.Stock.Nearest(claim)
	if len(nearest) == 0 {
		return withNearest(w, finding)
	}
	near, fixes := nearest[0], remedy.TakeVolume(w, claim, nearest[0])
	ofItsClass := !near.Fails(binding.CheckClass) && (len(near.Lacks) == 1 || step.Cause != binding.NoClassAndNoFit)
	switch {
	case binding.NamesClaim(near.Volume, claim), ofItsClass && !world.HasSource(claim):
		finding.Cause, finding.At.Broken = report.NoVolumeFits, report.RoleVolume
		if near.Fails(binding.CheckTaken) && (len(near.Lacks) == 1 || binding.NamesClaim(near.Volume, claim)) {
			finding.Cause = takenCause(claim, near.Volume)
		}
		finding.Message = unserved(w, claim, step)
		if finding.Cause != report.NoVolumeFits {
			finding.Message = fmt.Sprintf("volume %s %s, and no other fits", near.Volume.Name, near.Lacks[0].Message)
		}
		if step.Cause == binding.ClassMissing && !near.Fails(binding.CheckClass) {
			finding.Fixes = []report.Fix{addVolume(claim)} // The class is a name that volumes share, and no slip.
		}
		if binding.NamesClaim(near.Volume, claim) && len(fixes) > 0 {
			finding.Fixes = nil // They would give the claim another volume than its own.
		}
		finding.Fixes = append(fixes, finding.Fixes...)
	case len(near.Lacks) == 1 && !world.InService(near.Volume):
		for _, fix := range fixes {
			if !slices.ContainsFunc(finding.Fixes, func(f report.Fix) bool { return f.Description == fix.Description }) {
				finding.Fix(fix)
			}
		}
	}
	return withNearest(w, finding)
}

func classFault(w *world.World, claim *corev1.PersistentVolumeClaim, step binding.Step) *report.Finding {
	finding := w.ClaimFinding(report.NoVolumeFits, claim, report.RoleClass, "%s", unserved(w, claim, step))
	name, usable := storagehelpers.GetPersistentVolumeClaimClass(step.Claim), usableClass(w, claim, "")
	w.Sees(input.KindVolume)
	switch {
	case !storagehelpers.PersistentVolumeClaimHasClass(step.Claim):
		finding.Cause = report.NoClass
		if w.Sees(input.KindClass) && usable != nil {
			return finding.Fix(report.Fix{
				Description: fmt.Sprintf("give the claim storageClassName %q", usable.Name),
				Command:     remedy.Patch(w, claim, remedy.SetClass(claim, usable.Name)),
				Warning:     w.FillWarning(claim),
			}, report.Fix{
				Description: "make " + usable.Name + " the default for the whole cluster",
				Command:     remedy.Kubectl(w, "annotate", usable, "--overwrite", binding.DefaultClassAnnotation+"=true"),
				Warning:     w.FillWarning(claim),
			})
		}
		finding.Fix(report.Fix{Description: "install a provisioner, and mark its StorageClass as the default"})
	case name == "":
		finding.Cause = report.EmptyClass
		if usable != nil {
			finding.Fix(remedy.UseClass(w, claim, usable.Name))
		}
	case step.Cause == binding.ClassMissing:
		finding.Cause = report.ClassMissing
		if w.Sees(input.KindClass) {
			finding.Message = step.Message
		}
		meant := w.Spelling.Guess(input.Ref{Kind: input.KindClass, Name: name}, func() []string { return classNames(w) })
		if meant != "" && w.MayFill(claim, w.Classes[meant]) {
			finding.Message += fmt.Sprintf("; did you mean %q?", meant)
			return finding.Fix(remedy.UseClass(w, claim, meant))
		}
		if usable != nil {
			finding.Fix(remedy.UseClass(w, claim, usable.Name))
		}
		if world.HasSource(claim) {
			return finding.Fix(report.Fix{
				Description: fmt.Sprintf("create a StorageClass named %q, for the driver that has the claim's source", name),
			})
		}
		return finding.Fix(report.Fix{Description: fmt.Sprintf("create a StorageClass named %q, or a PersistentVolume of that class",
			name)})
	case w.Classes[name] != nil && w.Classes[name].Provisioner != storagehelpers.NotSupportedProvisioner:
		finding.Cause = report.ProvisionerAbsent
		if usable != nil {
			finding.Fix(remedy.UseClass(w, claim, usable.Name))
		}
	default:
		finding.At.Broken = report.RoleVolume
	}
	return finding.Fix(addVolume(claim))
}

func unserved(w *world.World, claim *corev1.PersistentVolumeClaim, step binding.Step) string {
	return "no volume fits the claim, and none will be provisioned: " + whyNoneIsMade(step, w.ClassOf(claim))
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

func addVolume(claim *corev1.PersistentVolumeClaim) report.Fix {
	class, spec := storagehelpers.GetPersistentVolumeClaimClass(claim), &claim.Spec
	fix := report.Fix{Description: fmt.Sprintf("add a PersistentVolume of class %q that offers %s %s",
		class, spec.Resources.Requests.Storage(), world.Shape(spec.AccessModes, spec.VolumeMode))}
	if world.HasSource(claim) {
		fix.Warning = "Put the data on it first: nothing fills such a volume from the claim's data source."
	}
	return fix
}

func classNames(w *world.World) []string {
	return append(slices.Collect(maps.Keys(w.Classes)), w.Stock.ClassNames()...)
}

// usableClass returns the class that is likeliest to provision a claim, leaving aside
// one provisioner: the default, else one whose driver some node has, else any.
func usableClass(w *world.World, claim *corev1.PersistentVolumeClaim, except string) (best *storagev1.StorageClass) {
	defaultClass := w.Binder.DefaultClass()
	rank := func(class *storagev1.StorageClass) int {
		return slices.Index([]bool{class == defaultClass, w.Registered[world.ProvisionerOf(class)], true}, true)
	}
	for _, class := range w.Classes {
		provisioner := world.ProvisionerOf(class)
		if provisioner == "" || provisioner == except || !w.MayFill(claim, class) {
			continue
		}
		if best == nil || cmp.Or(cmp.Compare(rank(class), rank(best)), cmp.Compare(class.Name, best.Name)) < 0 {
			best = class
		}
	}
	return best
}
