package binding

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/protection"
)

const (
	// The pod has kube-controller-manager's name, so the two never scrub at once.
	recyclerPrefix    = "recycler-for-"
	recyclerNamespace = metav1.NamespaceDefault
	// scrubsFor ties a pod to one release, so that its success is never taken for
	// that of a later one.
	scrubsFor = "stowage.local/scrubs-for"
	// scrubScript succeeds only once it has seen the directory empty.
	scrubScript = `find "$1" -xdev -mindepth 1 -delete && left=$(ls -A "$1") && [ -z "$left" ]`

	// ScrubRetry is how long a pod that failed stays, for its log, before the next try.
	ScrubRetry = time.Minute
)

// Scrub is the next step in scrubbing a volume.
type Scrub int

const (
	// AwaitPod means that the pod has the next move.
	AwaitPod Scrub = iota
	// StartPod creates RecyclerPod, unless there are UsersOfReleased.
	StartPod
	// DeletePod makes way for a new pod.
	DeletePod
	// Scrubbed means that the volume can be Freed, and its pod deleted.
	Scrubbed
	// ScrubFailed means that the volume must say Failed.
	ScrubFailed
	// AwaitRetry means to decide again after ScrubRetry.
	AwaitRetry
)

// ForScrub decides for a volume whose step is Recycle. pod has its RecyclerKey, or is nil.
func ForScrub(volume *corev1.PersistentVolume, pod *corev1.Pod, now time.Time) Scrub {
	switch {
	case pod == nil:
		return StartPod
	case pod.DeletionTimestamp != nil:
		return AwaitPod
	case !scrubs(pod, volume):
		return DeletePod
	case pod.Status.Phase == corev1.PodSucceeded:
		return Scrubbed
	case pod.Status.Phase != corev1.PodFailed:
		return AwaitPod
	case volume.Status.Phase != corev1.VolumeFailed:
		return ScrubFailed
	case now.Sub(pod.CreationTimestamp.Time) < ScrubRetry:
		return AwaitRetry
	}
	return DeletePod
}

// ScrubFailure says why a pod failed, in the words of its command if it got that far.
func ScrubFailure(pod *corev1.Pod) string {
	why := cmp.Or(pod.Status.Message, "see its log")
	for _, container := range pod.Status.ContainerStatuses {
		if ended := container.State.Terminated; ended != nil && ended.Message != "" {
			why, _, _ = strings.Cut(ended.Message, "\n")
		}
	}
	return fmt.Sprintf("pod %s could not scrub the volume: %s", KeyOf(pod), why)
}

// scrubs reports whether a pod works on this release of the volume. Anybody can copy the name
// and the annotation to have a volume freed with its data, but one who may mount it gains nothing.
func scrubs(pod *corev1.Pod, volume *corev1.PersistentVolume) bool {
	return pod.Annotations[scrubsFor] == releaseOf(volume) && slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
		return amount.Semantic.DeepEqual(v.VolumeSource, sourceOf(volume))
	})
}

func sourceOf(volume *corev1.PersistentVolume) corev1.VolumeSource {
	return corev1.VolumeSource{HostPath: volume.Spec.HostPath.DeepCopy(), NFS: volume.Spec.NFS.DeepCopy()}
}

// UsersOfReleased returns the pods that may still have a released volume mounted,
// given the pods of its claim's namespace. If a successor has taken the claim's
// name, the pods are its own: protection kept the old claim until its pods had gone.
func UsersOfReleased(volume *corev1.PersistentVolume, pods []corev1.Pod, successor *corev1.PersistentVolumeClaim) (names []string) {
	if successor != nil {
		return nil
	}
	for i := range pods {
		if pod := &pods[i]; !inspect.Finished(pod) && slices.Contains(protection.ClaimsOf(pod), volume.Spec.ClaimRef.Name) {
			names = append(names, pod.Name)
		}
	}
	slices.Sort(names)
	return names
}

// RecycledBy returns the volume that a pod is named after, if it has a recycler's name.
func RecycledBy(pod *corev1.Pod) (volume string, ok bool) {
	volume, ok = strings.CutPrefix(pod.Name, recyclerPrefix)
	return volume, ok && pod.Namespace == recyclerNamespace
}

func releaseOf(volume *corev1.PersistentVolume) string {
	return string(volume.UID) + "/" + string(volume.Spec.ClaimRef.UID)
}

// RecyclerPod returns the pod that scrubs a released volume. The image must have a shell and find.
func RecyclerPod(volume *corev1.PersistentVolume, image string) *corev1.Pod {
	const secondsAtLeast, secondsPerGiB = 300, 30
	key := RecyclerKey(volume.Name)
	gibibytes := min(amount.Bytes(*volume.Spec.Capacity.Storage())>>30, 1<<20)
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: key.Namespace, Name: key.Name,
			Annotations: map[string]string{scrubsFor: releaseOf(volume)},
			OwnerReferences: []metav1.OwnerReference{
				{APIVersion: "v1", Kind: "PersistentVolume", Name: volume.Name, UID: volume.UID, Controller: new(true)},
			},
		},
		Spec: corev1.PodSpec{
			RestartPolicy:                corev1.RestartPolicyNever,
			ActiveDeadlineSeconds:        new(max(secondsAtLeast, gibibytes*secondsPerGiB)),
			AutomountServiceAccountToken: new(false),
			Affinity:                     whereItLives(volume),
			Volumes:                      []corev1.Volume{{Name: "data", VolumeSource: sourceOf(volume)}},
			Containers: []corev1.Container{{
				Name: "scrub", Image: image,
				Command:      []string{"/bin/sh", "-c", scrubScript, "scrub", "/scrub"},
				VolumeMounts: []corev1.VolumeMount{{Name: "data", MountPath: "/scrub"}},
				// The files may be anybody's, whatever user the image has.
				SecurityContext:          &corev1.SecurityContext{RunAsUser: new(int64(0))},
				TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
			}},
		},
	}
}

// whereItLives keeps the pod off the nodes where the same path is someone else's.
func whereItLives(volume *corev1.PersistentVolume) *corev1.Affinity {
	if volume.Spec.NodeAffinity == nil {
		return nil
	}
	return &corev1.Affinity{
		NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: volume.Spec.NodeAffinity.Required.DeepCopy()},
	}
}

// RecyclerKey names the pod that scrubs a volume.
func RecyclerKey(volume string) Key {
	return Key{Namespace: recyclerNamespace, Name: recyclerPrefix + volume}
}
