//go:build linux

package chart

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

// checkConfinement tries, as dry runs, what the chart must not let a node do.
func (s *site) checkConfinement(t *testing.T, w *workload, snapshot *snapshotv1.VolumeSnapshot) {
	ctx := t.Context()
	as := func(config *rest.Config) client.Client {
		c, err := client.New(config, client.Options{Scheme: kube.Scheme})
		must.Do(t, err)
		return client.NewDryRunClient(c)
	}
	here := w.pod.Spec.NodeName
	elsewhere := otherThan(here)
	own, other := as(s.drivers[here].config), as(s.drivers[elsewhere].config)
	agent := as(s.ConfigFor(t, "system:node:"+here, "system:nodes"))

	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: w.claim.Namespace, Name: "unrelated"}}
	pending := testhost.Claim(w.claim.Namespace, "pending", "another", size)
	// These two wait for a node that is not there.
	empty, clone := testhost.Claim(w.claim.Namespace, "empty", "stowage", size), testhost.Claim(w.claim.Namespace, "clone", "stowage", size)
	clone.Spec.DataSource = testhost.FromClaim("absent")
	for _, claim := range []*corev1.PersistentVolumeClaim{empty, clone} {
		claim.Annotations = map[string]string{
			storagehelpers.AnnSelectedNode: "absent", storagehelpers.AnnStorageProvisioner: "stowage.local",
		}
	}
	s.create(t, secret, pending, empty, clone)
	defer s.remove(t, pending, empty, clone)
	volume := w.volume()
	s.await(t, volume, "be read", func() bool { return true })
	journal := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "stowage-orders-stowage.local-" + here}}
	if len(journal.Name) > validation.DNS1123SubdomainMaxLength {
		journal.Name = "stowage-orders-stowage.local." + locality.Digest(here)
	}

	// newVolume asks for a volume like the node's own, but for one change.
	newVolume := func(c client.Client, change func(*corev1.PersistentVolumeSpec)) error {
		next := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "new"}, Spec: *volume.Spec.DeepCopy()}
		change(&next.Spec)
		return c.Create(ctx, next)
	}
	patch := func(c client.Client, object client.Object, body string) error {
		return c.Patch(ctx, object.DeepCopyObject().(client.Object), client.RawPatch(types.MergePatchType, []byte(body)))
	}
	const label = `{"metadata":{"labels":{"a":"b"}}}`
	const owner = `{"metadata":{"ownerReferences":[{"apiVersion":"v1","kind":"Node","name":"n","uid":"1"}]}}`
	selecting := fmt.Sprintf(`{"metadata":{"annotations":{"volume.kubernetes.io/selected-node":%q}}}`, elsewhere)
	// Only directory volumes, which root does not test with, are marked so.
	const grown = `{"metadata":{"annotations":{"volume.kubernetes.io/node-expansion-not-required":"yes"}}}`

	// Its snapshot is not there, so its node fails it.
	restore := restoreOf(w.claim, &snapshotv1.VolumeSnapshot{ObjectMeta: metav1.ObjectMeta{Name: "absent", UID: "1"}}, here)
	s.create(t, restore)
	defer s.remove(t, restore)
	s.await(t, restore, "fail", func() bool { return restore.Status.Phase.Ended() })
	succeeded := client.RawPatch(types.MergePatchType, []byte(`{"status":{"phase":"Succeeded"}}`))
	must.Do(t, own.Status().Patch(ctx, restore.DeepCopy(), succeeded))

	// These show that a refusal below is for its one difference.
	must.Do(t, errors.Join(newVolume(own, func(*corev1.PersistentVolumeSpec) {}), own.Delete(ctx, volume),
		own.Update(ctx, journal.DeepCopy()), patch(own, contentOf(snapshot), label), patch(own, w.claim, grown),
		patch(other, clone, selecting)))

	fits := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: strings.Repeat("n", 63)}, Spec: corev1.NodeSpec{Unschedulable: true}}
	s.create(t, fits)
	defer s.remove(t, fits)
	onFits := s.credentials(t, "stowage-driver", &authenticationv1.BoundObjectReference{Kind: "Node", APIVersion: "v1", Name: fits.Name})
	refused := checkLocality(t, own, here, volume) + checkLocality(t, as(onFits), fits.Name, volume)
	for _, c := range []struct {
		what, why string
		err       error
	}{
		{"read a secret", "cannot get", own.Get(ctx, client.ObjectKeyFromObject(secret), &corev1.Secret{})},
		{"list its namespace's secrets", "cannot list", own.List(ctx, &corev1.SecretList{}, client.InNamespace(namespace))},
		{"read a secret as the agent", "cannot get", agent.Get(ctx, client.ObjectKeyFromObject(secret), &corev1.Secret{})},
		{"list pods", "cannot list", own.List(ctx, &corev1.PodList{})},
		{"make a volume that names a secret", "names a Secret", newVolume(own, func(spec *corev1.PersistentVolumeSpec) {
			spec.CSI.NodePublishSecretRef = &corev1.SecretReference{Namespace: secret.Namespace, Name: secret.Name}
		})},
		{"make a volume of a host path", "only volumes of", newVolume(own, func(spec *corev1.PersistentVolumeSpec) {
			spec.PersistentVolumeSource = corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: t.TempDir()}}
		})},
		{"make a volume for all nodes", "only volumes of", newVolume(own, func(spec *corev1.PersistentVolumeSpec) {
			spec.NodeAffinity = nil
		})},
		{"make a volume on another node", "only volumes of", newVolume(other, func(*corev1.PersistentVolumeSpec) {})},
		{"delete another node's volume", "only volumes of", other.Delete(ctx, volume)},
		{"change another node's volume", "only volumes of", patch(other, volume, `{"spec":{"claimRef":null}}`)},
		{"point a claim to a volume", "only a claim's", patch(own, pending, `{"spec":{"volumeName":"new"}}`)},
		{"give a claim an owner", "only a claim's", patch(own, w.claim, owner)},
		{"unprotect a claim", "only a claim's", patch(own, w.claim, `{"metadata":{"finalizers":null}}`)},
		{"annotate a claim", "only a claim's", patch(own, w.claim, `{"metadata":{"annotations":{"a":"b"}}}`)},
		{"mark another node's claim as grown", "only a claim's", patch(other, w.claim, grown)},
		{"take another node's claim", "select only itself", patch(other, w.claim, selecting)},
		{"take another node's pending claim that is no copy", "select only itself", patch(other, empty, selecting)},
		{"give a copy to another node", "select only itself", patch(own, clone, selecting)},
		{"take another driver's claim", "select only itself", patch(other, pending, selecting)},
		{"write the status of another node's claim", "status of a claim",
			other.Status().Patch(ctx, w.claim.DeepCopy(), client.RawPatch(types.MergePatchType, []byte(`{"status":{"phase":"Lost"}}`)))},
		{"give a snapshot an owner", "restore finalizer", patch(own, snapshot, owner)},
		{"change another node's snapshot", "no other node serves", patch(other, contentOf(snapshot), label)},
		{"write the status of another node's restore", "own volumes' restores", other.Status().Patch(ctx, restore.DeepCopy(), succeeded)},
		{"release another node's restore", "own volumes' restores", patch(other, restore, `{"metadata":{"finalizers":null}}`)},
		{"give a restore an owner", "own volumes' restores", patch(own, restore, owner)},
		{"ask for a restore", "cannot create", own.Create(ctx, restoreOf(pending, snapshot, here))},
		{"write another node's orders", "own record", other.Update(ctx, journal.DeepCopy())},
		{"report another node's capacity", "own capacity", other.Create(ctx, &storagev1.CSIStorageCapacity{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "new"}, StorageClassName: "stowage",
			NodeTopology: &metav1.LabelSelector{MatchLabels: map[string]string{"stowage.local/node": locality.LabelValue(here)}},
		})},
	} {
		if apierrors.IsForbidden(c.err) {
			refused++
		}
		if !apierrors.IsForbidden(c.err) || !strings.Contains(c.err.Error(), c.why) {
			t.Errorf("a node tried to %s, and got %v; want it forbidden with %q", c.what, c.err, c.why)
		}
	}

	// The audit log must show them, or it would not show a missing permission either.
	s.awaitRefusals(t, refused)
}

func (s *site) awaitRefusals(t *testing.T, refused int) {
	t.Helper()
	var logged []string
	testenv.Eventually(t, "the audit log", func() error {
		logged = append(logged, s.refusals(t)...)
		if len(logged) != refused {
			return fmt.Errorf("it has %d refusals, want %d:\n%s", len(logged), refused, strings.Join(logged, ""))
		}
		return nil
	})
}
