package engine_test

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/node/engine"
)

// event is something that a user, a workload or a driver does.
func (m *model) event() {
	name, claim := pick(m, podNames), pick(m, claimNames)
	pod := m.pods[name]
	switch n := m.random.IntN(20); {
	case n < 12 && pod == nil:
		m.createPod(name)
	case n < 3:
		m.change(name, func(pod *corev1.Pod) { pod.DeletionTimestamp = &metav1.Time{} })
	case n < 4:
		m.change(name, func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodSucceeded })
	case n < 6:
		m.remove(pod)
	case n < 8:
		m.remove(pod)
		m.createPod(name)
	case n < 12:
		// A workload starts only while its pod is wanted, and ends at any time.
		if uid := m.names[name]; uid == pod.UID && pod.DeletionTimestamp == nil && pod.Status.Phase == "" {
			m.log("the workload of %s starts", uid)
			m.running[uid] = true
		}
	case n < 14:
		clear(m.running)
	case n < 16:
		m.replaceClaim(claim)
	case n < 17 && m.claims[claim] != nil:
		m.log("claim %s is being deleted", claim)
		m.claims[claim] = m.claims[claim].DeepCopy()
		m.claims[claim].DeletionTimestamp = &metav1.Time{}
		m.due["claims"] = m.refreshClaims
	case n < 18:
		m.log("claim %s is gone", claim)
		delete(m.claims, claim)
		m.due["claims"] = m.refreshClaims
	case n < 19:
		m.log("the config map changes")
		m.config = &corev1.ConfigMap{Data: map[string]string{"key": fmt.Sprint(m.random.IntN(2))}}
		m.wakePods()
	default:
		m.log("the driver goes")
		m.connected = false
	}
}

func (m *model) uid(name string) types.UID {
	m.serial++
	return types.UID(fmt.Sprintf("%s-%d", name, m.serial))
}

func (m *model) createPod(name string) {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: m.uid(name)}, Spec: corev1.PodSpec{Containers: []corev1.Container{{}}},
	}
	var uses []string
	for i := range m.random.IntN(4) {
		volume, use := corev1.Volume{Name: fmt.Sprint("v", i)}, "config"
		if m.random.IntN(4) == 0 {
			volume.ConfigMap = &corev1.ConfigMapVolumeSource{}
		} else {
			use = pick(m, claimNames)
			volume.PersistentVolumeClaim = &corev1.PersistentVolumeClaimVolumeSource{ClaimName: use}
		}
		pod.Spec.Volumes, uses = append(pod.Spec.Volumes, volume), append(uses, use)
		pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, corev1.VolumeMount{Name: volume.Name})
	}
	m.log("pod %s is created with %v", pod.UID, uses)
	m.pods[name] = pod
	m.announce(pod)
}

func (m *model) change(name string, edit func(*corev1.Pod)) {
	if pod := m.pods[name].DeepCopy(); pod != nil {
		edit(pod)
		m.log("pod %s is ending", pod.UID)
		m.pods[name] = pod
		m.announce(pod)
	}
}

func (m *model) announce(pod *corev1.Pod) {
	m.watch = append(m.watch, func() {
		m.log("the engine hears of %s", pod.UID)
		m.told[pod.UID] = pod
		m.engine.SetPod(engine.API, pod)
	})
}

func (m *model) remove(pod *corev1.Pod) {
	m.log("pod %s is removed", pod.UID)
	delete(m.pods, pod.Name)
	m.watch = append(m.watch, func() {
		m.log("the engine hears that %s is gone", pod.UID)
		delete(m.told, pod.UID)
		m.engine.DeletePod(pod.UID)
	})
}

// replaceClaim binds a new claim of an old name to a new volume, or to the old one.
func (m *model) replaceClaim(name string) {
	uid := m.uid(name)
	handle := string(uid)
	if old := m.claims[name]; old != nil && m.random.IntN(3) == 0 {
		handle = old.Spec.VolumeName
	}
	m.log("claim %s is bound to %s", uid, handle)
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: uid},
		Spec:       corev1.PersistentVolumeClaimSpec{VolumeName: handle},
		Status:     corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound},
	}
	if name == "exclusive" {
		claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOncePod}
	}
	m.claims[name] = claim
	m.volumes[handle] = &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: handle}, Spec: corev1.PersistentVolumeSpec{
		ClaimRef:               &corev1.ObjectReference{Name: name, UID: uid},
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: name, VolumeHandle: handle}},
	}}
	if m.due != nil {
		m.due["claims"] = m.refreshClaims
	}
}
