package explain

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/protection"
)

// remaking is a plan to delete a claim and create a changed copy of it.
type remaking struct {
	// guards test the claim before anything is changed, and again before it is deleted.
	guards  []op
	changes []op
	// pause, if set, is kept from creating the claim first, and comes back with templateChanges.
	pause           *replica
	templateChanges []op
	// before runs while the old claim exists, and between once it is gone.
	before, between []string
	// stop are the pods that have a volume mounted which the new claim will not get.
	stop []*corev1.Pod
}

// The files of the directory $saved. kubectl creates them in the order of their names.
const (
	savedClaim    = `"$saved/claim.json"`
	savedWorkload = `"$saved/workload.json"`
)

// remake returns the command of a plan.
//
// A StatefulSet wins any race to create its claim, and scaling it down stops other
// replicas and can delete their claims. So it is deleted alone, and takes its pods
// and claims over again when it returns. A step that fails leaves it away, and so
// never lets it start a pod on an empty volume.
func (w *world) remake(claim *corev1.PersistentVolumeClaim, plan remaking) string {
	var steps []string
	if plan.pause != nil || len(plan.before) > 0 {
		steps = append(steps, w.check(claim, plan.guards...))
	}
	steps = append(steps, plan.before...)
	if plan.pause != nil {
		steps = append(steps, w.setAside(plan.pause.set, plan.templateChanges...))
	}
	if len(plan.stop) > 0 {
		steps = append(steps, w.deletePods(plan.stop, "--ignore-not-found", timeoutFor(plan.stop)))
	}
	steps = append(steps, w.save(claim, savedClaim, slices.Concat(plan.guards, plan.changes)...), w.discard(claim))
	steps = append(append(steps, plan.between...), w.createSaved(savedClaim))
	if plan.pause != nil {
		steps = append(steps, w.createSaved(savedWorkload))
	}
	return withSaved(steps...)
}

// held reports whether the deletion of a claim would wait for more than the volume controller.
func (w *world) held(claim *corev1.PersistentVolumeClaim) bool {
	foreign := func(finalizer string) bool { return finalizer != protection.ClaimFinalizer }
	return len(w.holders(claim)) > 0 || slices.ContainsFunc(claim.Finalizers, foreign)
}

// discard deletes a claim that is about to return with the same finalizers. It does not wait for
// the pods that hold it: their controller would only replace them with others that do.
func (w *world) discard(claim *corev1.PersistentVolumeClaim) string {
	if !w.held(claim) {
		return w.kubectl("delete", claim, timeoutFor(nil))
	}
	// The claim may have gone by itself. If it stays, creating the copy fails.
	release := w.patch(claim, provided(uidPath, claim.UID), remove("/metadata/finalizers"))
	return inTurn(w.kubectl("delete", claim, "--wait=false"), regardless(release))
}

// setAside saves a workload and deletes it, leaving its pods and claims as they are.
func (w *world) setAside(workload metav1.Object, changes ...op) string {
	return inTurn(w.save(workload, savedWorkload, changes...), w.kubectl("delete", workload, "--cascade=orphan", timeoutFor(nil)))
}

func asideWarning(workload metav1.Object) string {
	return refOf(workload).Kind + " " + workload.GetName() + " is deleted for a moment, without its pods or claims. " +
		"Suspend whatever would create it again, such as a GitOps tool. " + savedWarning
}

const savedWarning = `If a step fails, kubectl create -f "$saved" brings back what was deleted.`

func (w *world) save(object metav1.Object, file string, ops ...op) string {
	if len(ops) == 0 {
		return join(" > ", w.kubectl("get", object, "-o", "json"), file)
	}
	return join(" > ", w.changedCopy(object, ops), file)
}

func (w *world) createSaved(file string) string { return w.command("create", "-f") + " " + file }

// withSaved gives steps the directory $saved, which stays if one of them fails.
func withSaved(steps ...string) string {
	return inTurn(`saved=$(mktemp -d) && echo "Keeping copies in $saved"`, inTurn(steps...), `rm -r "$saved"`)
}

// bindTo returns the changes that make a claim's copy wait for one volume and take no other.
func bindTo(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) (ops []op) {
	if claim.Spec.VolumeName != volume.Name {
		ops = append(ops, set(volumeNamePath, volume.Name))
	}
	marks := []string{storagehelpers.AnnBindCompleted, storagehelpers.AnnBoundByController}
	if claim.Spec.VolumeName != volume.Name {
		marks = append(marks, storagehelpers.AnnSelectedNode)
	}
	for _, mark := range marks {
		if metav1.HasAnnotation(claim.ObjectMeta, mark) {
			ops = append(ops, remove(annotationPath(mark)))
		}
	}
	return ops
}
