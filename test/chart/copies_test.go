//go:build linux

package chart

import (
	"fmt"
	"slices"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

func otherThan(node string) string { return nodes[1-slices.Index(nodes, node)] }

// luredFrom makes the other node the scheduler's first choice, as it is when it is the emptier one.
func luredFrom(source *workload, pod *corev1.Pod) *corev1.Pod {
	other := locality.LabelValue(otherThan(source.pod.Spec.NodeName))
	pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{
			Weight: 100, Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{
				{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{other}},
			}},
		}},
	}}
	return pod
}

// deployCopy runs a clone or a restore whose pod the scheduler first gives to the wrong node.
func (s *site) deployCopy(t *testing.T, claim *corev1.PersistentVolumeClaim, source *workload) *workload {
	t.Helper()
	w := &workload{claim: claim}
	s.create(t, claim)
	s.mount(t, w, luredFrom(source, testhost.Pod(claim)))
	s.told(t, claim, "FollowsSource", "made on node "+source.pod.Spec.NodeName)
	return w
}

func (s *site) told(t *testing.T, object client.Object, reason, text string) {
	t.Helper()
	s.eventually(t, "an event about "+object.GetName(), func() error { return s.FindEvent(t.Context(), object, reason, text) })
}

// exerciseStatefulSet restores into pods that also have an empty volume, which must follow.
func (s *site) exerciseStatefulSet(t *testing.T, source *workload, snapshot *snapshotv1.VolumeSnapshot) {
	const replicas = 2
	data := testhost.Claim(snapshot.Namespace, "data", "stowage", size)
	data.Spec.DataSource = testhost.FromSnapshot(snapshot.Name)
	logs := testhost.Claim(snapshot.Namespace, "logs", "stowage", size)
	labels := map[string]string{"app": "db"}
	pod := luredFrom(source, testhost.Pod(data))
	pod.Spec.Volumes = nil
	set := &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Namespace: snapshot.Namespace, Name: "db"}, Spec: appsv1.StatefulSetSpec{
		Replicas: new(int32(replicas)), PodManagementPolicy: appsv1.ParallelPodManagement,
		Selector:             &metav1.LabelSelector{MatchLabels: labels},
		Template:             corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: pod.Spec},
		VolumeClaimTemplates: []corev1.PersistentVolumeClaim{*data, *logs},
	}}
	s.create(t, set)
	var made []client.Object
	for i := range replicas {
		w := &workload{
			claim: testhost.Claim(set.Namespace, fmt.Sprint("data-db-", i), "", 0),
			pod:   &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: set.Namespace, Name: fmt.Sprint("db-", i)}},
		}
		s.awaitMount(t, w)
		w.require(t, "precious")
		s.told(t, w.claim, "FollowsSource", "made on node "+source.pod.Spec.NodeName)
		made = append(made, w.pod, w.claim, testhost.Claim(set.Namespace, fmt.Sprint("logs-db-", i), "", 0))
	}
	s.remove(t, set)
	s.remove(t, made...)
}

func (s *site) exerciseStrandedPod(t *testing.T, source *workload) {
	here := source.pod.Spec.NodeName
	claim := testhost.Claim(source.claim.Namespace, "stranded", "stowage", size)
	claim.Spec.DataSource = testhost.FromClaim(source.claim.Name)
	pod := testhost.Pod(claim)
	pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: locality.LabelValue(otherThan(here))}
	s.create(t, claim, pod)
	s.told(t, claim, "FollowsSource", "A pod that cannot run on "+here+" will stay Pending")
	s.told(t, pod, "FailedScheduling", "node affinity")
	s.remove(t, pod, claim)
}
