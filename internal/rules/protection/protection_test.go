package protection_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/protection"
)

func TestWhichPodsHoldAClaimAndWhichUseIt(t *testing.T) {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "pod-data",
		OwnerReferences: []metav1.OwnerReference{{UID: "owner", Controller: new(true)}}}}
	ephemeral := func(p *corev1.Pod) {
		p.Spec.Volumes[0].VolumeSource = corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}
	}
	deleted := func(p *corev1.Pod, grace int64) {
		p.DeletionTimestamp, p.DeletionGracePeriodSeconds = &metav1.Time{}, &grace
		if grace > 0 {
			p.Status.ContainerStatuses = []corev1.ContainerStatus{{State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}}}
		}
	}
	for name, tc := range map[string]struct {
		edit        func(*corev1.Pod)
		holds, uses bool
	}{
		"a scheduled pod":                   {func(*corev1.Pod) {}, true, true},
		"one that has finished":             {func(p *corev1.Pod) { p.Status.Phase = corev1.PodSucceeded }, true, false},
		"one that is not scheduled":         {func(p *corev1.Pod) { p.Spec.NodeName = "" }, false, true},
		"one in another namespace":          {func(p *corev1.Pod) { p.Namespace = "other" }, false, false},
		"the owner of an ephemeral claim":   {ephemeral, true, true},
		"a namesake of the owner":           {func(p *corev1.Pod) { ephemeral(p); p.UID = "other" }, false, false},
		"the owner while it stops":          {func(p *corev1.Pod) { ephemeral(p); deleted(p, 30) }, true, true},
		"the owner once the node let it go": {func(p *corev1.Pod) { ephemeral(p); deleted(p, 0) }, false, false},
	} {
		pod := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "pod", UID: "owner"},
			Spec: corev1.PodSpec{NodeName: "node", Volumes: []corev1.Volume{{Name: "data",
				VolumeSource: corev1.VolumeSource{
					PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name},
				}}}},
		}
		tc.edit(pod)
		if holds, uses := protection.Holds(pod, claim), protection.Uses(pod, claim); holds != tc.holds || uses != tc.uses {
			t.Errorf("%s: holds is %t, and uses is %t", name, holds, uses)
		}
	}
}
