//go:build linux || darwin

package stowagetest_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/stowagetest"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

// outsideTest lets an example, which has no *testing.T, use the shared API server.
type outsideTest struct{ testing.TB }

func (outsideTest) Helper()                           {}
func (outsideTest) Fatal(args ...any)                 { panic(fmt.Sprint(args...)) }
func (outsideTest) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }

func startAPIServer() (*rest.Config, func()) {
	return testcluster.Shared(outsideTest{}).Config, func() {}
}

type suite struct {
	*testing.T
	client.Client
	storage   *stowagetest.Storage
	namespace string
}

func newSuite(t *testing.T) suite {
	cluster := testcluster.Shared(t)
	return suite{t, cluster.Client, stowagetest.Start(t, cluster.Config), cluster.Namespace(t)}
}

func (s suite) claim(name, size string, edit func(*corev1.PersistentVolumeClaimSpec)) *corev1.PersistentVolumeClaim {
	s.Helper()
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: name}}
	claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	claim.Spec.Resources.Requests = corev1.ResourceList{"storage": resource.MustParse(size)}
	edit(&claim.Spec)
	must.Do(s, s.Create(s.Context(), claim))
	return claim
}

func (s suite) await(object client.Object, holds func() bool) {
	s.Helper()
	testenv.Eventually(s, object.GetName(), func() error {
		must.Do(s, s.Get(s.Context(), client.ObjectKeyFromObject(object), object))
		if !holds() {
			return fmt.Errorf("it is %+v", object)
		}
		return nil
	})
}

func (s suite) awaitSize(claim *corev1.PersistentVolumeClaim, size string) {
	s.Helper()
	s.await(claim, func() bool {
		return claim.Status.Phase == corev1.ClaimBound && claim.Status.Capacity.Storage().String() == size
	})
}

func (s suite) grow(claim *corev1.PersistentVolumeClaim, size string) {
	s.Helper()
	patch := client.MergeFrom(claim.DeepCopy())
	claim.Spec.Resources.Requests["storage"] = resource.MustParse(size)
	must.Do(s, s.Patch(s.Context(), claim, patch))
	s.awaitSize(claim, size)
}

func (s suite) file(claim *corev1.PersistentVolumeClaim) string {
	s.Helper()
	dir, err := s.storage.Dir(s.Context(), s.namespace, claim.Name)
	must.Do(s, err)
	return filepath.Join(dir, "file")
}

func plain(*corev1.PersistentVolumeClaimSpec) {}

func TestClaimExpandsAndItsCopiesHoldItsData(t *testing.T) {
	t.Parallel()
	s := newSuite(t)
	source := s.claim("source", "1Ti", plain)
	s.awaitSize(source, "1Ti")
	must.Do(s, os.WriteFile(s.file(source), []byte("before"), 0o600))
	s.grow(source, "2Ti")

	snapshot := &snapshotv1.VolumeSnapshot{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: "copy"}}
	snapshot.Spec.Source.PersistentVolumeClaimName = &source.Name
	must.Do(s, s.Create(t.Context(), snapshot))
	s.await(snapshot, func() bool { return snapshot.Status != nil && *snapshot.Status.ReadyToUse })
	if size := snapshot.Status.RestoreSize.String(); size != "2Ti" {
		t.Errorf("the snapshot's size is %s", size)
	}
	original := s.file(source)
	must.Do(s, os.WriteFile(original, []byte("after"), 0o600))

	for want, from := range map[string]*corev1.TypedLocalObjectReference{
		"before": {APIGroup: new(snapshotv1.GroupName), Kind: "VolumeSnapshot", Name: snapshot.Name},
		"after":  {Kind: "PersistentVolumeClaim", Name: source.Name},
	} {
		claim := s.claim(want, "2Ti", func(spec *corev1.PersistentVolumeClaimSpec) { spec.DataSource = from })
		s.awaitSize(claim, "2Ti")
		if got, err := os.ReadFile(s.file(claim)); string(got) != want {
			t.Errorf("the copy of the %s holds %q (%v), want %q", from.Kind, got, err, want)
		}
	}

	for _, object := range []client.Object{snapshot, source} {
		must.Do(s, s.Delete(t.Context(), object))
	}
	testenv.Eventually(t, "the deletions", func() error {
		_, dataErr := os.Stat(original)
		snapshotErr := s.Get(t.Context(), client.ObjectKeyFromObject(snapshot), snapshot)
		if !errors.Is(dataErr, fs.ErrNotExist) || !apierrors.IsNotFound(snapshotErr) {
			return fmt.Errorf("data: %w; snapshot: %w", dataErr, snapshotErr)
		}
		return nil
	})
}

func TestProductionClassBindsWithNoSchedulerOrNode(t *testing.T) {
	t.Parallel()
	s := newSuite(t)
	claim := s.claim("shared", "1Gi", func(spec *corev1.PersistentVolumeClaimSpec) {
		spec.StorageClassName, spec.VolumeMode, spec.AccessModes[0] = &s.namespace, new(corev1.PersistentVolumeBlock), corev1.ReadWriteMany
	})
	must.Do(s, s.Create(t.Context(), &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: s.namespace}, Provisioner: stowagetest.Provisioner,
		VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer), Parameters: map[string]string{"type": "gp3"},
		AllowedTopologies: []corev1.TopologySelectorTerm{
			{MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: "zone", Values: []string{"a"}}}},
		},
	}))
	s.awaitSize(claim, "1Gi")

	must.Do(s, s.Create(t.Context(), &storagev1.VolumeAttributesClass{
		ObjectMeta: metav1.ObjectMeta{Name: s.namespace}, DriverName: stowagetest.Provisioner,
		Parameters: map[string]string{"iops": "9000"},
	}))
	patch := client.MergeFrom(claim.DeepCopy())
	claim.Spec.VolumeAttributesClassName = &s.namespace
	must.Do(s, s.Patch(t.Context(), claim, patch))
	s.await(claim, func() bool { return claim.Status.CurrentVolumeAttributesClassName != nil })
}

func TestWaitingClaimTakesAnExistingVolume(t *testing.T) {
	t.Parallel()
	s := newSuite(t)
	must.Do(s, s.Create(t.Context(), &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: s.namespace}, Provisioner: "kubernetes.io/no-provisioner",
		VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
	}))
	claim := s.claim("local", "1Gi", func(spec *corev1.PersistentVolumeClaimSpec) { spec.StorageClassName = &s.namespace })
	if _, err := s.storage.Dir(t.Context(), s.namespace, claim.Name); err == nil || !strings.Contains(err.Error(), "Pending") {
		t.Errorf("Dir of a pending claim: %v", err)
	}
	must.Do(s, s.Create(t.Context(), &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: s.namespace},
		Spec: corev1.PersistentVolumeSpec{
			StorageClassName: s.namespace, AccessModes: claim.Spec.AccessModes,
			Capacity:               corev1.ResourceList{"storage": resource.MustParse("3Gi")},
			PersistentVolumeSource: corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: t.TempDir()}},
		},
	}))
	s.awaitSize(claim, "3Gi")
}

func TestStorageLastsUntilItsLastTestEnds(t *testing.T) {
	var file string
	t.Run("outer", func(t *testing.T) {
		s := newSuite(t)
		t.Run("inner", func(t *testing.T) { must.Do(s, newSuite(t).storage.Close()) })
		claim := s.claim("data", "1Gi", plain)
		s.awaitSize(claim, "1Gi")
		file = s.file(claim)
		must.Do(s, os.WriteFile(file, nil, 0o600))
	})
	if _, err := os.Stat(file); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the data outlived the test: %v", err)
	}
	err := testcluster.Shared(t).Client.Get(t.Context(), client.ObjectKey{Name: stowagetest.Class}, &storagev1.StorageClass{})
	if !apierrors.IsNotFound(err) {
		t.Errorf("the class outlived the test: %v", err)
	}
}

func TestRefusesWhatMayBeARealCluster(t *testing.T) {
	cluster := testcluster.Shared(t)
	s := suite{T: t, Client: cluster.Client}
	refused := func(config *rest.Config, want string) {
		if _, err := stowagetest.Open(t.Context(), config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	refused(nil, "nil")
	refused(cluster.ConfigFor(t, "nobody"), "forbidden")
	for namespace, name := range map[string]string{metav1.NamespaceSystem: "kube-controller-manager", corev1.NamespaceNodeLease: "worker"} {
		lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
		must.Do(s, s.Create(t.Context(), lease))
		refused(cluster.Config, "real cluster")
		must.Do(s, s.Delete(t.Context(), lease))
	}
}
