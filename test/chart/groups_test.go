//go:build linux

package chart

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/rules/snapshot"
	"github.com/stowage/stowage/internal/testkit/must"
)

// exerciseGroup takes a group under the chart's class and roles, which only the group's node may serve.
func (s *site) exerciseGroup(t *testing.T, w *workload) {
	labelling := client.RawPatch(types.MergePatchType, []byte(`{"metadata":{"labels":{"group":"db"}}}`))
	must.Do(t, s.Client.Patch(t.Context(), &corev1.PersistentVolumeClaim{ObjectMeta: w.claim.ObjectMeta}, labelling))
	group := &snapshot.Group{ObjectMeta: metav1.ObjectMeta{Namespace: w.claim.Namespace, Name: "db"}}
	group.Spec.Source.Selector = &metav1.LabelSelector{MatchLabels: map[string]string{"group": "db"}}
	s.create(t, group)
	s.await(t, group, "be ready", func() bool { return snapshot.GroupReady(group) })

	content := &snapshot.GroupContent{ObjectMeta: metav1.ObjectMeta{Name: snapshot.GroupContentName(group)}}
	other := must.Get(client.New(s.drivers[otherThan(w.pod.Spec.NodeName)].config, client.Options{Scheme: kube.Scheme}))(t)
	if err := other.Patch(t.Context(), content, labelling); err == nil || !strings.Contains(err.Error(), "no other node serves") {
		t.Errorf("another node wrote the group's content, and got %v", err)
	}
	// Any refusal that is left in the audit log counts as a missing permission.
	s.awaitRefusals(t, 1)
	s.remove(t, group)
}
