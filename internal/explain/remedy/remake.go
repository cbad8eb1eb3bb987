package remedy

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/protection"
)

// Remaking is a plan to delete a claim and create a changed copy of it.
type Remaking struct {
	// Guards test the claim before anything is changed, and again before it is deleted.
	Guards  []Op
	Changes []Op
	// pause, if set, is kept from creating the claim first, and comes back with templateChanges.
	Pause           *world.Replica
	templateChanges []Op
	// Before runs while the old claim exists, and between once it is gone.
	Before, Between []string
	// Stop are the pods that have a volume mounted which the new claim will not get.
	Stop []*corev1.Pod
}

// The files of the directory $saved. kubectl creates them in the order of their names.
const (
	savedClaim    = `"$saved/claim.json"`
	SavedWorkload = `"$saved/workload.json"`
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
		steps = append(steps, SetAside(w, plan.Pause.Set, plan.templateChanges...))
	}
	if len(plan.Stop) > 0 {
		steps = append(steps, DeletePods(w, plan.Stop, "--ignore-not-found", TimeoutFor(plan.Stop)))
	}
	steps = append(steps, save(w, claim, savedClaim, slices.Concat(plan.Guards, plan.Changes)...), discard(w, claim))
	steps = append(append(steps, plan.Between...), CreateSaved(w, savedClaim))
	if plan.Pause != nil {
		steps = append(steps, CreateSaved(w, SavedWorkload))
	}
	return WithSaved(steps...)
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
	return InTurn(Kubectl(w, "delete", claim, "--wait=false"), Regardless(release))
}

// SetAside saves a workload and deletes it, leaving its pods and claims as they are.
func SetAside(w *world.World, workload metav1.Object, changes ...Op) string {
	return InTurn(save(w, workload, SavedWorkload, changes...), Kubectl(w, "delete", workload, "--cascade=orphan", TimeoutFor(nil)))
}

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

func CreateSaved(w *world.World, file string) string { return Command(w, "create", "-f") + " " + file }

// WithSaved gives steps the directory $saved, which stays if one of them fails.
func WithSaved(steps ...string) string {
	return InTurn(`saved=$(mktemp -d) && echo "Keeping copies in $saved"`, InTurn(steps...), `rm -r "$saved"`)
}

// BindTo returns the changes that make a claim's copy wait for one volume and take no other.
func BindTo(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) (ops []Op) {
	if claim.Spec.VolumeName != volume.Name {
		ops = append(ops, Set(VolumeNamePath, volume.Name))
	}
	marks := []string{storagehelpers.AnnBindCompleted, storagehelpers.AnnBoundByController}
	if claim.Spec.VolumeName != volume.Name {
		marks = append(marks, storagehelpers.AnnSelectedNode)
	}
	for _, mark := range marks {
		if metav1.HasAnnotation(claim.ObjectMeta, mark) {
			ops = append(ops, Remove(annotationPath(mark)))
		}
	}
	return ops
}
