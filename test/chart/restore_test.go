//go:build linux

package chart

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

func restoreOf(claim *corev1.PersistentVolumeClaim, snapshot *snapshotv1.VolumeSnapshot, node string) *api.VolumeRestore {
	return &api.VolumeRestore{ObjectMeta: metav1.ObjectMeta{Namespace: claim.Namespace, Name: claim.Name}, Spec: api.RestoreSpec{
		Claim: api.Reference{Name: claim.Name, UID: claim.UID}, Snapshot: api.Reference{Name: snapshot.Name, UID: snapshot.UID},
		NodeName: node,
	}}
}

// deploySingle runs a StatefulSet of one pod in a new namespace.
func (s *site) deploySingle(t *testing.T, class string) (*appsv1.StatefulSet, *workload) {
	data := testhost.Claim(s.Namespace(t), "data", class, size)
	labels, pod := map[string]string{"app": "db"}, testhost.Pod(data)
	pod.Spec.Volumes = nil
	set := &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Namespace: data.Namespace, Name: "db"}, Spec: appsv1.StatefulSetSpec{
		Selector:             &metav1.LabelSelector{MatchLabels: labels},
		Template:             corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: pod.Spec},
		VolumeClaimTemplates: []corev1.PersistentVolumeClaim{*data},
	}}
	s.create(t, set)
	return set, s.awaitSuccessor(t, set, "")
}

// awaitSuccessor returns the pod of deploySingle that follows the one with a UID.
func (s *site) awaitSuccessor(t *testing.T, set *appsv1.StatefulSet, last types.UID) *workload {
	t.Helper()
	w := &workload{
		claim: testhost.Claim(set.Namespace, "data-db-0", "", 0),
		pod:   &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: set.Namespace, Name: "db-0"}},
	}
	s.await(t, w.pod, "be created", func() bool { return w.pod.UID != last })
	s.awaitMount(t, w)
	return w
}

func restoreAs(t *testing.T, kubeconfig string, w *workload, args ...string) {
	t.Helper()
	args = append([]string{"restore", "pvc/" + w.claim.Name, "-n", w.claim.Namespace, "--kubeconfig=" + kubeconfig}, args...)
	if output, err := exec.CommandContext(t.Context(), testenv.Binary(t), args...).CombinedOutput(); err != nil {
		t.Fatalf("stowage %s: %v\n%s", strings.Join(args, " "), err, output)
	}
}

func (s *site) grant(t *testing.T, namespace, user, clusterRole string) {
	s.create(t, &rbacv1.RoleBinding{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: user},
		RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: clusterRole},
		Subjects:   []rbacv1.Subject{{APIGroup: rbacv1.GroupName, Kind: rbacv1.UserKind, Name: user}},
	})
}

// exerciseRollback restores as a namespace's editor, who can read no volume.
func (s *site) exerciseRollback(t *testing.T) {
	set, w := s.deploySingle(t, "stowage")
	s.grant(t, set.Namespace, "editor", "edit")
	s.grant(t, set.Namespace, "bystander", "stowage-restore")
	w.write(t, "before")
	snapshot := s.snapshot(t, "before", w)
	w.write(t, "after")

	bystander := must.Get(client.New(s.ConfigFor(t, "bystander"), client.Options{Scheme: kube.Scheme}))(t)
	s.eventually(t, "the refusal of a user who may not update the claim", func() error {
		err := bystander.Create(t.Context(), restoreOf(w.claim, snapshot, w.pod.Spec.NodeName), client.DryRunAll)
		if err == nil || !strings.Contains(err.Error(), "only a user who may update a claim") {
			return fmt.Errorf("the answer is %w", err)
		}
		return nil
	})

	restoreAs(t, s.WriteKubeconfig(t, s.ConfigFor(t, "editor")), w, "--from=snapshot/before", "--restart-pods")
	w = s.awaitSuccessor(t, set, w.pod.UID)
	w.require(t, "before")
	s.remove(t, set, snapshot)
	s.discard(t, w)
}

// exerciseKeptVolume has the scheduler prefer the node of the empty claim to that of the kept volume.
func (s *site) exerciseKeptVolume(t *testing.T) {
	s.create(t, &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: "kept"}, Provisioner: api.Driver, Parameters: map[string]string{"keepDeleted": "1h"},
		VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
	})
	set, first := s.deploySingle(t, "kept")
	first.write(t, "precious")
	s.eventually(t, "the new class to have room on both nodes", func() error {
		var all storagev1.CSIStorageCapacityList
		must.Do(t, s.Client.List(t.Context(), &all))
		reports := 0
		for _, capacity := range all.Items {
			if capacity.StorageClassName == "kept" {
				reports++
			}
		}
		if reports != len(nodes) {
			return fmt.Errorf("%d report it", reports)
		}
		return nil
	})
	must.Do(t, s.Client.Delete(t.Context(), first.claim))
	before := set.DeepCopy()
	set.Spec.Template.Spec.Affinity = luredFrom(first, &corev1.Pod{}).Spec.Affinity
	// The new template replaces the pod, which lets the claim go.
	must.Do(t, s.Client.Patch(t.Context(), set, client.MergeFrom(before)))
	second := s.awaitSuccessor(t, set, first.pod.UID)
	if second.pod.Spec.NodeName == first.pod.Spec.NodeName || second.claim.UID == first.claim.UID {
		t.Fatalf("the pod has the claim %s on %s, want a new one on another node", second.claim.UID, second.pod.Spec.NodeName)
	}

	restoreAs(t, s.Kubeconfig, second, "--from=deleted")
	third := s.awaitSuccessor(t, set, second.pod.UID)
	third.require(t, "precious")
	s.remove(t, set, third.pod)
}
