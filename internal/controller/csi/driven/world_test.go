// These tests cover the reconcilers that share this package's scope, and the
// common snapshot controller beside them, so that all use one API server.
package driven_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/retry"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/stowage/stowage/internal/controller/cluster/snapshotbinder"
	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/csi/modifier"
	"github.com/stowage/stowage/internal/controller/csi/resizer"
	"github.com/stowage/stowage/internal/controller/csi/snapshotter"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestMain(m *testing.M) {
	// Each killed reconciler would log the events that it had yet to send.
	klog.SetSlogLogger(slog.New(slog.DiscardHandler))
	testcluster.Main(m)
}

const gib = 1 << 30

type (
	claim    = corev1.PersistentVolumeClaim
	volume   = corev1.PersistentVolume
	snapshot = snapshotv1.VolumeSnapshot
	content  = snapshotv1.VolumeSnapshotContent
)

// permissions are those that the manual lists. The reconcilers under test have no others.
var permissions = []rbacv1.PolicyRule{
	{APIGroups: []string{""}, Resources: []string{"persistentvolumeclaims", "persistentvolumes"}, Verbs: []string{"get", "list", "watch", "patch", "update"}},
	{APIGroups: []string{""}, Resources: []string{"persistentvolumeclaims/status"}, Verbs: []string{"patch", "update"}},
	{APIGroups: []string{""}, Resources: []string{"pods", "nodes"}, Verbs: []string{"list", "watch"}},
	{APIGroups: []string{""}, Resources: []string{"secrets", "nodes"}, Verbs: []string{"get"}},
	{APIGroups: []string{""}, Resources: []string{"events"}, Verbs: []string{"create", "patch"}},
	{APIGroups: []string{storagev1.GroupName}, Resources: []string{"volumeattachments", "volumeattributesclasses"}, Verbs: []string{"list", "watch"}},
	{APIGroups: []string{snapshotv1.GroupName}, Resources: []string{"volumesnapshotclasses"}, Verbs: []string{"get", "list", "watch"}},
	{APIGroups: []string{snapshotv1.GroupName}, Resources: []string{"volumesnapshots"}, Verbs: []string{"get", "list", "watch", "patch"}},
	{APIGroups: []string{snapshotv1.GroupName}, Resources: []string{"volumesnapshotcontents"}, Verbs: []string{"get", "list", "watch", "create", "patch", "delete"}},
	{APIGroups: []string{snapshotv1.GroupName}, Resources: []string{"volumesnapshots/status", "volumesnapshotcontents/status"}, Verbs: []string{"patch"}},
}

var granted sync.Once

// world is a namespace, a driver, and a claim named data that is bound to a disk of 1 GiB.
// The namespace's name is also that of the volume and of every class.
type world struct {
	*testing.T
	cluster *testcluster.Cluster
	name    string
	driver  *faultdriver.Driver
	disk    string
	options driven.Options
}

func newWorld(t *testing.T, options faultdriver.Options, edits ...func(*volume)) *world {
	t.Helper()
	cluster := testcluster.Shared(t)
	w := &world{T: t, cluster: cluster, name: cluster.Namespace(t)}
	granted.Do(func() {
		w.create(&rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: "driven"}, Rules: permissions}, &rbacv1.ClusterRoleBinding{
			ObjectMeta: metav1.ObjectMeta{Name: "driven"},
			RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "driven"},
			Subjects:   []rbacv1.Subject{{Kind: "User", Name: "driven"}},
		})
	})
	if options.Name == "" {
		options.Name = w.name
	}
	w.driver = faultdriver.Start(t, options)
	w.disk = w.driver.AddDisk("data", gib)

	size := corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
	modes := []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	c := &claim{ObjectMeta: w.local("data"), Spec: corev1.PersistentVolumeClaimSpec{
		AccessModes: modes, StorageClassName: &w.name, VolumeName: w.name, Resources: corev1.VolumeResourceRequirements{Requests: size},
	}}
	w.create(&storagev1.StorageClass{ObjectMeta: w.global(), Provisioner: w.driver.Name, AllowVolumeExpansion: new(true)}, c)
	v := &volume{ObjectMeta: w.global(), Spec: corev1.PersistentVolumeSpec{
		AccessModes: modes, Capacity: size, StorageClassName: w.name,
		ClaimRef:               &corev1.ObjectReference{Namespace: w.name, Name: c.Name, UID: c.UID},
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: w.driver.Name, VolumeHandle: w.disk}},
	}}
	for _, edit := range edits {
		edit(v)
	}
	w.create(v)
	c.Status = corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound, AccessModes: modes, Capacity: size}
	must.Do(w, cluster.Client.Status().Update(t.Context(), c))
	return w
}

// start runs the reconcilers, and returns a function that ends them with no chance to write again.
func (w *world) start() (kill func()) {
	return w.startWith(w.driver, w.options, func(*http.Request) bool { return false })
}

// startWith also ends the reconcilers, before they see the answer, after a request for which last is true.
func (w *world) startWith(fake *faultdriver.Driver, options driven.Options, last func(*http.Request) bool) (kill func()) {
	w.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	cluster := rest.CopyConfig(w.cluster.ConfigFor(w, "driven"))
	cluster.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(request *http.Request) (*http.Response, error) {
			if ctx.Err() != nil {
				return nil, ctx.Err()
			}
			response, err := next.RoundTrip(request)
			if err == nil && response.StatusCode < 300 && last(request) {
				cancel()
				return nil, errors.Join(ctx.Err(), response.Body.Close())
			}
			return response, err
		})
	})
	mgr, err := manager.New(cluster, manager.Options{
		Scheme: kube.Scheme, Metrics: server.Options{BindAddress: "0"},
		Cache:      cache.Options{DefaultNamespaces: map[string]cache.Config{w.name: {}}},
		Controller: config.Controller{SkipNameValidation: new(true), MaxConcurrentReconciles: 2},
	})
	must.Do(w, err)
	driver, err := csiclient.Connect(ctx, fake.Address, csiclient.Options{Services: csiclient.ControllerService})
	must.Do(w, err)
	must.Do(w, errors.Join(
		resizer.Setup(ctx, mgr, driver, options), modifier.Setup(ctx, mgr, driver, options),
		snapshotter.Setup(ctx, mgr, driver, options), snapshotbinder.Setup(ctx, mgr),
	))
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := errors.Join(mgr.Start(ctx), driver.Close()); ctx.Err() == nil {
			w.Errorf("the reconcilers stopped: %v", err)
		}
	}()
	kill = func() { cancel(); <-done }
	w.Cleanup(kill)
	return kill
}

// dieAfterEveryWrite runs the reconcilers until done holds, and replaces them each time that they change an object.
func (w *world) dieAfterEveryWrite(what string, done func() error) {
	w.Helper()
	lives := 0
	for ; done() != nil; lives++ {
		if lives > 30 {
			w.Fatalf("no end of writes before %s: %v", what, done())
		}
		var died atomic.Bool
		kill := w.startWith(w.driver, w.options, func(r *http.Request) bool {
			if r.Method != http.MethodGet && !strings.Contains(r.URL.Path, "/events") {
				died.Store(true)
			}
			return died.Load()
		})
		testenv.Eventually(w, what, func() error {
			if died.Load() {
				return nil
			}
			return done()
		})
		kill()
	}
	if lives < 2 {
		w.Fatalf("%s took %d lives, so nothing was resumed", what, lives)
	}
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func (w *world) local(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: w.name, Name: name}
}

func (w *world) global() metav1.ObjectMeta { return metav1.ObjectMeta{Name: w.name} }

func (w *world) create(objects ...client.Object) {
	w.Helper()
	for _, object := range objects {
		must.Do(w, w.cluster.Client.Create(w.Context(), object))
	}
}

func (w *world) delete(object client.Object) {
	w.Helper()
	must.Do(w, w.cluster.Client.Delete(w.Context(), object))
}

func (w *world) claim() *claim   { return read(w, &claim{ObjectMeta: w.local("data")}) }
func (w *world) volume() *volume { return read(w, &volume{ObjectMeta: w.global()}) }

func read[T client.Object](w *world, object T) T {
	w.Helper()
	must.Do(w, w.cluster.Client.Get(w.Context(), client.ObjectKeyFromObject(object), object))
	return object
}

func edit[T client.Object](w *world, object T, change func(T)) {
	w.Helper()
	// Admission reads classes from a cache, which may not have a new one yet.
	testenv.Eventually(w, "an edit of "+object.GetName(), func() error {
		change(read(w, object))
		return w.cluster.Client.Update(w.Context(), object)
	})
}

func (w *world) editClaimStatus(change func(*claim)) {
	w.Helper()
	must.Do(w, retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		c := w.claim()
		change(c)
		return w.cluster.Client.Status().Update(w.Context(), c)
	}))
}

func (w *world) absent(object client.Object) error {
	if err := w.cluster.Client.Get(w.Context(), client.ObjectKeyFromObject(object), object); !apierrors.IsNotFound(err) {
		return fmt.Errorf("%s is still there with finalizers %v (%w)", object.GetName(), object.GetFinalizers(), err)
	}
	return nil
}

func (w *world) await(what string, holds func() bool) {
	w.Helper()
	testenv.Eventually(w, what, func() error {
		if !holds() {
			return fmt.Errorf("the claim's status is %+v", w.claim().Status)
		}
		return nil
	})
}

func (w *world) awaitEvent(reason, text string) {
	w.Helper()
	testenv.Eventually(w, "the event "+reason, func() error {
		var events corev1.EventList
		must.Do(w, w.cluster.Client.List(w.Context(), &events, client.InNamespace(w.name)))
		var seen []string
		for _, event := range events.Items {
			if event.Reason == reason && strings.Contains(event.Message, text) {
				return nil
			}
			seen = append(seen, event.Reason+": "+event.Message)
		}
		return fmt.Errorf("saw %q", seen)
	})
}

var installed sync.Once

func (w *world) installSnapshots() {
	w.Helper()
	installed.Do(func() { w.cluster.InstallDefinitions(w) })
}
