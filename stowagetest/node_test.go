//go:build linux || darwin

package stowagetest_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/stowagetest"
)

func (s suite) nodeOf(claim *corev1.PersistentVolumeClaim) string {
	s.Helper()
	s.await(claim, func() bool { return claim.Status.Phase == corev1.ClaimBound })
	var volume corev1.PersistentVolume
	must.Do(s, s.Get(s.Context(), client.ObjectKey{Name: claim.Spec.VolumeName}, &volume))
	return volume.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values[0]
}

func (s suite) assertNode(name string, ready corev1.ConditionStatus, taints int) {
	s.Helper()
	var node corev1.Node
	must.Do(s, s.Get(s.Context(), client.ObjectKey{Name: name}, &node))
	if conditions := node.Status.Conditions; len(conditions) != 1 || conditions[0].Status != ready || len(node.Spec.Taints) != taints {
		s.Errorf("node %s has %+v and %+v, want Ready %s and %d taints", name, conditions, node.Spec.Taints, ready, taints)
	}
}

func TestVolumesLieOnNodesThatCanBeLost(t *testing.T) {
	cluster := testcluster.Shared(t)
	s := suite{t, cluster.Client, stowagetest.Options{Nodes: 3}.Start(t, cluster.Config), cluster.Namespace(t)}
	must.Do(s, s.Create(t.Context(), &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: s.namespace}, Provisioner: stowagetest.Provisioner,
		VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer), AllowVolumeExpansion: new(true),
	}))
	waits := func(spec *corev1.PersistentVolumeClaimSpec) { spec.StorageClassName = &s.namespace }
	claimOn := map[string]*corev1.PersistentVolumeClaim{}
	for i := range 3 {
		claim := s.claim(fmt.Sprint("replica-", i), "1Ti", waits)
		claimOn[s.nodeOf(claim)] = claim
		must.Do(s, os.WriteFile(s.file(claim), []byte(claim.Name), 0o600))
	}
	const lost = "stowage-2"
	victim := claimOn[lost]
	if claimOn["stowage"] == nil || victim == nil || claimOn["stowage-3"] == nil {
		t.Fatalf("the claims are on %v, want one on each node", claimOn)
	}
	s.assertNode(lost, corev1.ConditionTrue, 0)

	must.Do(s, s.storage.StopNode(t.Context(), lost))
	s.assertNode(lost, corev1.ConditionUnknown, 2)
	clone := s.claim("clone", "1Ti", func(spec *corev1.PersistentVolumeClaimSpec) {
		waits(spec)
		spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: victim.Name}
	})
	for i, class := range []func(*corev1.PersistentVolumeClaimSpec){waits, waits, waits, plain} {
		if node := s.nodeOf(s.claim(fmt.Sprint("meanwhile-", i), "1Ti", class)); node == lost {
			t.Errorf("claim %d went to the lost node", i)
		}
	}
	must.Do(s, s.Get(t.Context(), client.ObjectKeyFromObject(clone), clone))
	if clone.Spec.VolumeName != "" {
		t.Error("a volume of the lost node was cloned")
	}

	must.Do(s, s.storage.StartNode(t.Context(), lost))
	s.assertNode(lost, corev1.ConditionTrue, 0)
	if node := s.nodeOf(clone); node != lost {
		t.Errorf("the clone is on %s, and its source on %s", node, lost)
	}
	if got, err := os.ReadFile(s.file(clone)); string(got) != victim.Name {
		t.Errorf("the clone holds %q (%v), want %q", got, err, victim.Name)
	}
	s.grow(victim, "2Ti")

	if err := s.storage.StopNode(t.Context(), "stowage-4"); err == nil || !strings.Contains(err.Error(), "no node") {
		t.Errorf("stopping a node that does not exist gave %v", err)
	}
	if _, err := stowagetest.Open(t.Context(), cluster.Config); err == nil || !strings.Contains(err.Error(), "Nodes:3") {
		t.Errorf("sharing the storage with other options gave %v", err)
	}
	must.Do(s, s.storage.Close())
	var nodes corev1.NodeList
	must.Do(s, s.List(t.Context(), &nodes))
	if len(nodes.Items) > 0 {
		t.Errorf("%d nodes outlived the storage", len(nodes.Items))
	}
}
