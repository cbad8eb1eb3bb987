package world

import (
	"regexp"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/ephemeral"
)

// Replica is the place in a StatefulSet that a claim serves. The set creates the
// claim from its template whenever it is missing and the pod is Pending or gone.
type Replica struct {
	// Set has only a name if it is known from its pod alone, and template is then nil.
	Set      *appsv1.StatefulSet
	Template *corev1.PersistentVolumeClaim
	Position int
	Pod      input.Key
}

func (w *World) indexReplicas() {
	for _, set := range w.Sets {
		if input.Draft(set) || set.DeletionTimestamp != nil {
			continue
		}
		for pod := range input.ReplicasOf(set) {
			for i := range set.Spec.VolumeClaimTemplates {
				template := &set.Spec.VolumeClaimTemplates[i]
				claim := input.Key{Namespace: set.Namespace, Name: template.Name + "-" + pod}
				w.Replicas[claim] = &Replica{set, template, i, input.Key{Namespace: set.Namespace, Name: pod}}
			}
		}
	}
	if _, hidden := w.Unseen[input.KindStatefulSet]; !hidden {
		return
	}
	for claim, pods := range w.Users {
		for _, pod := range pods {
			if workload := WorkloadOf(pod); workload.Kind == input.KindStatefulSet && strings.HasSuffix(claim.Name, "-"+pod.Name) {
				set := &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: workload.Name}}
				w.Replicas[claim] = &Replica{Set: set, Pod: binding.KeyOf(pod)}
			}
		}
	}
}

// ReplicaOf returns nil for a claim that no StatefulSet makes.
func (w *World) ReplicaOf(claim *corev1.PersistentVolumeClaim) *Replica {
	return w.Replicas[binding.KeyOf(claim)]
}

var replicaName = regexp.MustCompile(`.-.+-[0-9]+$`)

// MayBeReplica reports whether a claim is named as a StatefulSet's is, with nothing in view to tell.
func (w *World) MayBeReplica(claim *corev1.PersistentVolumeClaim) bool {
	return replicaName.MatchString(claim.Name) && len(w.Users[binding.KeyOf(claim)]) == 0 && !w.Sees(input.KindStatefulSet) &&
		!w.Sees(input.KindPod)
}

// EphemeralOf returns the pod and the ephemeral volume that a claim was made for, if it was.
func (w *World) EphemeralOf(claim *corev1.PersistentVolumeClaim) (*corev1.Pod, *corev1.Volume) {
	for _, pod := range w.Users[binding.KeyOf(claim)] {
		for i := range pod.Spec.Volumes {
			volume := &pod.Spec.Volumes[i]
			if volume.Ephemeral != nil && ephemeral.ClaimName(pod, volume) == claim.Name && metav1.IsControlledBy(claim, pod) {
				return pod, volume
			}
		}
	}
	return nil, nil
}

// IsEphemeral reports whether a claim goes with its pod.
func (w *World) IsEphemeral(claim *corev1.PersistentVolumeClaim) bool {
	pod, _ := w.EphemeralOf(claim)
	return pod != nil
}

// controllerOf names an object's controller, or gives "".
func controllerOf(object metav1.Object) string {
	if owner := metav1.GetControllerOf(object); owner != nil {
		return owner.Kind + " " + owner.Name
	}
	return ""
}

// OperatorOf names a controller that would create a claim or its StatefulSet
// again, and that no command of ours can hold back. It gives "" if there is none.
func (w *World) OperatorOf(claim *corev1.PersistentVolumeClaim) string {
	owner, place := metav1.GetControllerOf(claim), w.ReplicaOf(claim)
	switch {
	case place != nil && controllerOf(place.Set) != "":
		return controllerOf(place.Set)
	case place != nil && owner != nil && owner.Name == place.Set.Name:
		return ""
	default:
		return controllerOf(claim)
	}
}

// RemakerOf names what would put an empty claim in the place of this one, or gives "".
func (w *World) RemakerOf(claim *corev1.PersistentVolumeClaim) string {
	owner, place := metav1.GetControllerOf(claim), w.ReplicaOf(claim)
	switch {
	case place != nil:
		return input.KindStatefulSet + " " + place.Set.Name
	case owner != nil && owner.Kind != input.KindPod && owner.Kind != input.KindStatefulSet:
		return controllerOf(claim)
	case w.MayBeReplica(claim):
		return "a StatefulSet, if the claim has one,"
	default:
		return ""
	}
}

const TemplateHash = appsv1.DefaultDeploymentUniqueLabelKey

// WorkloadOf returns the object whose template a pod was made from, if any. A
// kind from outside Kubernetes has its group appended, as kubectl takes it.
func WorkloadOf(pod *corev1.Pod) input.Ref {
	owner := metav1.GetControllerOf(pod)
	if owner == nil {
		return input.Ref{}
	}
	name, hashed := strings.CutSuffix(owner.Name, "-"+pod.Labels[TemplateHash])
	switch group, _, _ := strings.Cut(owner.APIVersion, "/"); {
	case strings.Contains(group, "."):
		return input.Ref{Kind: owner.Kind + "." + group, Name: owner.Name}
	case hashed && owner.Kind == "ReplicaSet":
		return input.Ref{Kind: input.KindDeployment, Name: name}
	default:
		return input.Ref{Kind: owner.Kind, Name: owner.Name}
	}
}

// OperatorOver names the controller of a pod's StatefulSet, which would undo a change to it, or gives "".
func (w *World) OperatorOver(pod *corev1.Pod) string {
	workload := WorkloadOf(pod)
	if set := w.Sets[input.Key{Namespace: pod.Namespace, Name: workload.Name}]; set != nil && workload.Kind == input.KindStatefulSet {
		return controllerOf(set)
	}
	return ""
}
