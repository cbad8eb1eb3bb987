package protection_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/protection"
)

func TestWhichPodsHoldAClaim(t *testing.T) {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "pod-data",
		OwnerReferences: []metav1.OwnerReference{{UID: "owner", Controller: new(true)}}}}
	ephemeral := func(p *corev1.Pod) {
		p.Spec.Volumes[0].VolumeSource = corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}
	}
	deleted := func(p *corev1.Pod, grace int64) {
		p.DeletionTimestamp, p.DeletionGracePeriodSeconds = &metav1.Time{}, &grace
	}
	for name, tc := range map[string]struct {
		edit func(*corev1.Pod)
		want bool
	}{
		"a scheduled pod":                   {func(*corev1.Pod) {}, true},
		"one that has finished":             {func(p *corev1.Pod) { p.Status.Phase = corev1.PodSucceeded }, true},
		"one that is not scheduled":         {func(p *corev1.Pod) { p.Spec.NodeName = "" }, false},
		"one in another namespace":          {func(p *corev1.Pod) { p.Namespace = "other" }, false},
		"the owner of an ephemeral claim":   {ephemeral, true},
		"a namesake of the owner":           {func(p *corev1.Pod) { ephemeral(p); p.UID = "other" }, false},
		"the owner while it stops":          {func(p *corev1.Pod) { ephemeral(p); deleted(p, 30) }, true},
		"the owner once the node let it go": {func(p *corev1.Pod) { ephemeral(p); deleted(p, 0) }, false},
	} {
		pod := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "pod", UID: "owner"},
			Spec: corev1.PodSpec{NodeName: "node", Volumes: []corev1.Volume{{Name: "data",
				VolumeSource: corev1.VolumeSource{
					PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name},
				}}}},
		}
		tc.edit(pod)
		if got := protection.Holds(pod, claim); got != tc.want {
			t.Errorf("%s: holds is %t", name, got)
		}
	}
}
