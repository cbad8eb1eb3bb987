package explain

import (
	"regexp"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/ephemeral"
)

// replica is the place in a StatefulSet that a claim serves. The set creates the
// claim from its template whenever it is missing and the pod is Pending or gone.
type replica struct {
	// set has only a name if it is known from its pod alone, and template is then nil.
	set      *appsv1.StatefulSet
	template *corev1.PersistentVolumeClaim
	position int
	pod      key
}

func (w *world) indexReplicas() {
	for _, set := range w.sets {
		if draft(set) || set.DeletionTimestamp != nil {
			continue
		}
		for pod := range replicasOf(set) {
			for i := range set.Spec.VolumeClaimTemplates {
				template := &set.Spec.VolumeClaimTemplates[i]
				claim := key{Namespace: set.Namespace, Name: template.Name + "-" + pod}
				w.replicas[claim] = &replica{set, template, i, key{Namespace: set.Namespace, Name: pod}}
			}
		}
	}
	if _, hidden := w.unseen[kindStatefulSet]; !hidden {
		return
	}
	for claim, pods := range w.users {
		for _, pod := range pods {
			if workload := workloadOf(pod); workload.Kind == kindStatefulSet && strings.HasSuffix(claim.Name, "-"+pod.Name) {
				set := &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: workload.Name}}
				w.replicas[claim] = &replica{set: set, pod: binding.KeyOf(pod)}
			}
		}
	}
}

func (w *world) replicaOf(claim *corev1.PersistentVolumeClaim) *replica {
	return w.replicas[binding.KeyOf(claim)]
}

var replicaName = regexp.MustCompile(`.-.+-[0-9]+$`)

// mayBeReplica reports whether a claim is named as a StatefulSet's is, with nothing in view to tell.
func (w *world) mayBeReplica(claim *corev1.PersistentVolumeClaim) bool {
	return replicaName.MatchString(claim.Name) && len(w.users[binding.KeyOf(claim)]) == 0 && !w.sees(kindStatefulSet) && !w.sees(kindPod)
}

// ephemeralOf returns the pod and the ephemeral volume that a claim was made for, if it was.
func (w *world) ephemeralOf(claim *corev1.PersistentVolumeClaim) (*corev1.Pod, *corev1.Volume) {
	for _, pod := range w.users[binding.KeyOf(claim)] {
		for i := range pod.Spec.Volumes {
			volume := &pod.Spec.Volumes[i]
			if volume.Ephemeral != nil && ephemeral.ClaimName(pod, volume) == claim.Name && metav1.IsControlledBy(claim, pod) {
				return pod, volume
			}
		}
	}
	return nil, nil
}

func (w *world) isEphemeral(claim *corev1.PersistentVolumeClaim) bool {
	pod, _ := w.ephemeralOf(claim)
	return pod != nil
}

// controllerOf names an object's controller, or gives "".
func controllerOf(object metav1.Object) string {
	if owner := metav1.GetControllerOf(object); owner != nil {
		return owner.Kind + " " + owner.Name
	}
	return ""
}

// operatorOf names a controller that would create a claim or its StatefulSet
// again, and that no command of ours can hold back. It gives "" if there is none.
func (w *world) operatorOf(claim *corev1.PersistentVolumeClaim) string {
	owner, place := metav1.GetControllerOf(claim), w.replicaOf(claim)
	switch {
	case place != nil && controllerOf(place.set) != "":
		return controllerOf(place.set)
	case place != nil && owner != nil && owner.Name == place.set.Name:
		return ""
	default:
		return controllerOf(claim)
	}
}

// remakerOf names what would put an empty claim in the place of this one, or gives "".
func (w *world) remakerOf(claim *corev1.PersistentVolumeClaim) string {
	owner, place := metav1.GetControllerOf(claim), w.replicaOf(claim)
	switch {
	case place != nil:
		return kindStatefulSet + " " + place.set.Name
	case owner != nil && owner.Kind != kindPod && owner.Kind != kindStatefulSet:
		return controllerOf(claim)
	case w.mayBeReplica(claim):
		return "a StatefulSet, if the claim has one,"
	default:
		return ""
	}
}

const (
	kindDeployment = "Deployment"
	kindDaemonSet  = "DaemonSet"
	kindJob        = "Job"

	templateHash = appsv1.DefaultDeploymentUniqueLabelKey
)

// workloadOf returns the object whose template a pod was made from, if any. A
// kind from outside Kubernetes has its group appended, as kubectl takes it.
func workloadOf(pod *corev1.Pod) Ref {
	owner := metav1.GetControllerOf(pod)
	if owner == nil {
		return Ref{}
	}
	name, hashed := strings.CutSuffix(owner.Name, "-"+pod.Labels[templateHash])
	switch group, _, _ := strings.Cut(owner.APIVersion, "/"); {
	case strings.Contains(group, "."):
		return Ref{Kind: owner.Kind + "." + group, Name: owner.Name}
	case hashed && owner.Kind == "ReplicaSet":
		return Ref{Kind: kindDeployment, Name: name}
	default:
		return Ref{Kind: owner.Kind, Name: owner.Name}
	}
}

// operatorOver names the controller of a pod's StatefulSet, which would undo a change to it, or gives "".
func (w *world) operatorOver(pod *corev1.Pod) string {
	workload := workloadOf(pod)
	if set := w.sets[key{Namespace: pod.Namespace, Name: workload.Name}]; set != nil && workload.Kind == kindStatefulSet {
		return controllerOf(set)
	}
	return ""
}
