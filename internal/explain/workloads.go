package explain

import (
	"fmt"
	"iter"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/ephemeral"
)

var workloadKinds = []schema.GroupVersionKind{
	appsv1.SchemeGroupVersion.WithKind("Deployment"), appsv1.SchemeGroupVersion.WithKind("ReplicaSet"),
	appsv1.SchemeGroupVersion.WithKind("DaemonSet"),
	batchv1.SchemeGroupVersion.WithKind("Job"), batchv1.SchemeGroupVersion.WithKind("CronJob"),
}

// maxReplicas bounds the work that one number in a manifest can ask for.
const maxReplicas = 10_000

// addChildren adds the pods and claims that controllers would make of a
// manifest. One pod stands for all that share a template's claims.
func (w *world) addChildren(object apiObject) {
	sample := object.GetName() + "-*"
	switch o := object.(type) {
	case *corev1.Pod:
		w.addEphemeralClaims(o)
	case *appsv1.Deployment:
		w.addPod(o.Namespace, sample, o.Spec.Template.Spec)
	case *appsv1.ReplicaSet:
		w.addPod(o.Namespace, sample, o.Spec.Template.Spec)
	case *appsv1.DaemonSet:
		w.addPod(o.Namespace, sample, o.Spec.Template.Spec)
	case *batchv1.Job:
		w.addPod(o.Namespace, sample, o.Spec.Template.Spec)
	case *batchv1.CronJob:
		w.addPod(o.Namespace, sample, o.Spec.JobTemplate.Spec.Template.Spec)
	case *appsv1.StatefulSet:
		for pod := range replicasOf(o) {
			spec := o.Spec.Template.Spec
			for _, template := range o.Spec.VolumeClaimTemplates {
				claim := template.DeepCopy()
				claim.Namespace, claim.Name = o.Namespace, template.Name+"-"+pod
				w.addClaim(claim)
				spec.Volumes = append(filter(spec.Volumes, func(v corev1.Volume) bool { return v.Name != template.Name }), corev1.Volume{
					Name: template.Name,
					VolumeSource: corev1.VolumeSource{
						PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name},
					},
				})
			}
			w.addPod(o.Namespace, pod, spec)
		}
	}
}

// replicasOf yields the names of the pods that a StatefulSet wants.
func replicasOf(set *appsv1.StatefulSet) iter.Seq[string] {
	return func(yield func(string) bool) {
		start := int(ptr.Deref(set.Spec.Ordinals, appsv1.StatefulSetOrdinals{}).Start)
		for i := range min(int(ptr.Deref(set.Spec.Replicas, 1)), maxReplicas) {
			if !yield(fmt.Sprintf("%s-%d", set.Name, start+i)) {
				return
			}
		}
	}
}

func (w *world) addPod(namespace, name string, spec corev1.PodSpec) {
	pod := &corev1.Pod{Spec: spec}
	pod.Namespace, pod.Name = namespace, name
	if w.pods[binding.KeyOf(pod)] == nil {
		delete(w.unseen, kindPod)
		w.add(markDraft(pod))
		w.addEphemeralClaims(pod)
	}
}

func (w *world) addEphemeralClaims(pod *corev1.Pod) {
	for volume := range slices.Values(pod.Spec.Volumes) {
		// With no existing claim passed, there is no error.
		if claim, _ := ephemeral.Missing(pod, &volume, nil); claim != nil {
			w.addClaim(claim)
		}
	}
}

func (w *world) addClaim(claim *corev1.PersistentVolumeClaim) {
	if w.claims[binding.KeyOf(claim)] == nil {
		w.add(markDraft(claim))
	}
}
