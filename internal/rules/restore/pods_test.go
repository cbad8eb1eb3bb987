package restore

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/api"
)

func TestOnlyAPodThatWaitsOnTheWrongNodeAndWouldComeBackIsAStray(t *testing.T) {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: "data"}}
	here := corev1.NodeSelectorRequirement{Key: api.NodeKey, Operator: corev1.NodeSelectorOpIn, Values: []string{"home"}}
	volume := &corev1.PersistentVolume{Spec: corev1.PersistentVolumeSpec{
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: api.Driver}},
		NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{
			NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{here}}},
		}},
	}}
	var pods []corev1.Pod
	for name, node := range map[string]string{"stray": "away", "bare": "away", "placed": "home", "unplaced": ""} {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}}
		pod := corev1.Pod{Spec: corev1.PodSpec{NodeName: node, Volumes: []corev1.Volume{{VolumeSource: source}}}}
		pod.Name = name
		if name != "bare" {
			pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "StatefulSet", Controller: new(true)}}
		}
		pods = append(pods, pod)
	}
	check := func(pods []corev1.Pod) error { return CheckRestart(pods, claim) }
	if got := Strays(Users(pods, claim), NodeOf(volume), check); len(got) != 1 || got[0].Name != "stray" {
		t.Errorf("got %v", got)
	}
}
