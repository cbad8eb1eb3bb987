package input

import (
	"fmt"
	"iter"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/pick"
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
func (in *Objects) addChildren(object apiObject) {
	switch o := object.(type) {
	case *corev1.Pod:
		in.addEphemeralClaims(o)
	case *appsv1.Deployment, *appsv1.ReplicaSet, *appsv1.DaemonSet, *batchv1.Job, *batchv1.CronJob:
		in.addPod(o.GetNamespace(), o.GetName()+"-*", *templateOf(o))
	case *appsv1.StatefulSet:
		for pod := range ReplicasOf(o) {
			spec := o.Spec.Template.Spec
			for _, template := range o.Spec.VolumeClaimTemplates {
				claim := template.DeepCopy()
				claim.Namespace, claim.Name = o.Namespace, template.Name+"-"+pod
				in.addClaim(claim)
				spec.Volumes = append(pick.All(spec.Volumes, func(v corev1.Volume) bool { return v.Name != template.Name }), corev1.Volume{
					Name: template.Name,
					VolumeSource: corev1.VolumeSource{
						PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name},
					},
				})
			}
			in.addPod(o.Namespace, pod, spec)
		}
	}
}

// ReplicasOf yields the names of the pods that a StatefulSet wants.
func ReplicasOf(set *appsv1.StatefulSet) iter.Seq[string] {
	return func(yield func(string) bool) {
		start := int(ptr.Deref(set.Spec.Ordinals, appsv1.StatefulSetOrdinals{}).Start)
		for i := range min(int(ptr.Deref(set.Spec.Replicas, 1)), maxReplicas) {
			if !yield(fmt.Sprintf("%s-%d", set.Name, start+i)) {
				return
			}
		}
	}
}

func (in *Objects) addPod(namespace, name string, spec corev1.PodSpec) {
	pod := &corev1.Pod{Spec: spec}
	pod.Namespace, pod.Name = namespace, name
	if in.Pods[binding.KeyOf(pod)] == nil {
		delete(in.Unseen, KindPod)
		in.Add(markDraft(pod))
		in.addEphemeralClaims(pod)
	}
}

func (in *Objects) addEphemeralClaims(pod *corev1.Pod) {
	for volume := range slices.Values(pod.Spec.Volumes) {
		// With no existing claim passed, there is no error.
		if claim, _ := ephemeral.Missing(pod, &volume, nil); claim != nil {
			in.addClaim(claim)
		}
	}
}

func (in *Objects) addClaim(claim *corev1.PersistentVolumeClaim) {
	if in.Claims[binding.KeyOf(claim)] == nil {
		in.Add(markDraft(claim))
	}
}

// Workload is a Deployment, DaemonSet or Job.
type Workload struct {
	metav1.Object
	Template *corev1.PodSpec
}

func (in *Objects) addWorkload(object apiObject) {
	if in.Query.Target == (Ref{Kind: RefOf(object).Kind, Name: object.GetName()}) {
		in.Workloads[binding.KeyOf(object)] = &Workload{object, templateOf(object)}
	}
}

func templateOf(workload apiObject) *corev1.PodSpec {
	switch o := workload.(type) {
	case *appsv1.Deployment:
		return &o.Spec.Template.Spec
	case *appsv1.ReplicaSet:
		return &o.Spec.Template.Spec
	case *appsv1.DaemonSet:
		return &o.Spec.Template.Spec
	case *batchv1.Job:
		return &o.Spec.Template.Spec
	case *batchv1.CronJob:
		return &o.Spec.JobTemplate.Spec.Template.Spec
	}
	return nil
}
