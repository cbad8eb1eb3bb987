package remedy

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/protection"
)

// Remaking is a plan to delete a claim and create a changed copy of it.
type Remaking struct {
	// Guards test the claim before anything is changed, and again before it is deleted.
	Guards  []Op
	Changes []Op
	// Pause, if set, is kept from creating the claim first, and comes back with TemplateChanges.
	Pause           *world.Replica
	templateChanges []Op
	// Before runs while the old claim exists, and Between once it is gone.
	Before, Between []string
	// Stop are the pods that have a volume mounted which the new claim will not get.
	Stop []*corev1.Pod
}

// The files of the directory $saved. kubectl creates them in the order of their names.
const (
	savedClaim    = `"$saved/claim.json"`
	savedWorkload = `"$saved/workload.json"`
)

// Remake returns the command of a plan.
//
// A StatefulSet wins any race to create its claim, and scaling it down stops other
// replicas and can delete their claims. So it is deleted alone, and takes its pods
// and claims over again when it returns. A step that fails leaves it away, and so
// never lets it start a pod on an empty volume.
func Remake(w *world.World, claim *corev1.PersistentVolumeClaim, plan Remaking) string {
	var steps []string
	if plan.Pause != nil || len(plan.Before) > 0 {
		steps = append(steps, Check(w, claim, plan.Guards...))
	}
	steps = append(steps, plan.Before...)
	if plan.Pause != nil {
		steps = append(steps, setAside(w, plan.Pause.Set, plan.templateChanges...))
	}
	if len(plan.Stop) > 0 {
		steps = append(steps, DeletePods(w, plan.Stop, "--ignore-not-found", TimeoutFor(plan.Stop)))
	}
	steps = append(steps, save(w, claim, savedClaim, slices.Concat(plan.Guards, plan.Changes)...), discard(w, claim))
	steps = append(append(steps, plan.Between...), createSaved(w, savedClaim))
	if plan.Pause != nil {
		steps = append(steps, createSaved(w, savedWorkload))
	}
	return withSaved(steps...)
}

// Held reports whether the deletion of a claim would wait for more than the volume controller.
func Held(w *world.World, claim *corev1.PersistentVolumeClaim) bool {
	foreign := func(finalizer string) bool { return finalizer != protection.ClaimFinalizer }
	return len(w.Holders(claim)) > 0 || slices.ContainsFunc(claim.Finalizers, foreign)
}

// discard deletes a claim that is about to return with the same finalizers. It does not wait for
// the pods that hold it: their controller would only replace them with others that do.
func discard(w *world.World, claim *corev1.PersistentVolumeClaim) string {
	if !Held(w, claim) {
		return Kubectl(w, "delete", claim, TimeoutFor(nil))
	}
	// The claim may have gone by itself. If it stays, creating the copy fails.
	release := Patch(w, claim, Provided(UIDPath, claim.UID), Remove("/metadata/finalizers"))
	return InTurn(Kubectl(w, "delete", claim, "--wait=false"), regardless(release))
}

// setAside saves a workload and deletes it, leaving its pods and claims as they are.
func setAside(w *world.World, workload metav1.Object, changes ...Op) string {
	return InTurn(save(w, workload, savedWorkload, changes...), Kubectl(w, "delete", workload, "--cascade=orphan", TimeoutFor(nil)))
}

// AsideWarning goes with a fix that deletes a workload and creates it again.
func AsideWarning(workload metav1.Object) string {
	return input.RefOf(workload).Kind + " " + workload.GetName() + " is deleted for a moment, without its pods or claims. " +
		"Suspend whatever would create it again, such as a GitOps tool. " + SavedWarning
}

const SavedWarning = `If a step fails, kubectl create -f "$saved" brings back what was deleted.`

func save(w *world.World, object metav1.Object, file string, ops ...Op) string {
	if len(ops) == 0 {
		return join(" > ", Kubectl(w, "get", object, "-o", "json"), file)
	}
	return join(" > ", changedCopy(w, object, ops), file)
}

func createSaved(w *world.World, file string) string { return Command(w, "create", "-f") + " " + file }

// withSaved gives steps the directory $saved, which stays if one of them fails.
func withSaved(steps ...string) string {
	return InTurn(`saved=$(mktemp -d) && echo "Keeping copies in $saved"`, InTurn(steps...), `rm -r "$saved"`)
}

// BindTo returns the changes that make a claim's copy wait for one volume and take no other.
func BindTo(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) []Op {
	if claim.Spec.VolumeName == volume.Name {
		return unmark(claim)
	}
	return append([]Op{Set(VolumeNamePath, volume.Name)}, unmark(claim, storagehelpers.AnnSelectedNode)...)
}

// Unbind returns the changes that make a bound claim's copy get a new volume, on any node.
func Unbind(claim *corev1.PersistentVolumeClaim) []Op {
	return append([]Op{Remove(VolumeNamePath)}, unmark(claim, storagehelpers.AnnSelectedNode)...)
}

// unmark removes the annotations that say a claim is bound, and any others.
func unmark(claim *corev1.PersistentVolumeClaim, others ...string) (ops []Op) {
	for _, mark := range append([]string{storagehelpers.AnnBindCompleted, storagehelpers.AnnBoundByController}, others...) {
		if metav1.HasAnnotation(claim.ObjectMeta, mark) {
			ops = append(ops, Remove(annotationPath(mark)))
		}
	}
	return ops
}

// ChangeClass is the fix that gives a class other parameters.
func ChangeClass(w *world.World, class *storagev1.StorageClass, change string, ops ...Op) report.Fix {
	if input.Draft(class) {
		return report.Fix{Description: "in the manifest, give the class " + change +
			"; once it is applied, its parameters cannot be edited"}
	}
	return report.Fix{
		Description: fmt.Sprintf("create class %s again with %s; parameters cannot be edited, and its volumes stay as they are", class.Name,
			change),
		Command: join(" |\n", changedCopy(w, class, ops), Command(w, "replace", "--force", "-f", "-")),
	}
}
