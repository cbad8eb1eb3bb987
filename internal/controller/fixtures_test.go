package controller_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// A controller acts on a whole cluster, so the tests that share one take turns.
func TestMain(m *testing.M) {
	if os.Getenv("STOWAGE_TEST_LOGS") == "" {
		slog.SetDefault(slog.New(slog.DiscardHandler))
		klog.SetSlogLogger(slog.Default())
	}
	testcluster.Main(m)
}

type (
	pv  = corev1.PersistentVolume
	pvc = corev1.PersistentVolumeClaim
)

const binderOnly = "persistentvolume-binder-controller"

// run runs the controller in this process, until stop is called or the test ends.
func run(t *testing.T, config *rest.Config, options controller.Options) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- controller.Run(ctx, config, options) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Errorf("the controller ended with: %v", err)
		}
	})
	t.Cleanup(stop)
	return stop
}

// scope is one test's corner of a cluster: a namespace, and a storage class of the
// same name that keeps its volumes from other tests' claims.
type scope struct {
	*testcluster.Cluster
	t    *testing.T
	name string
}

func newScope(t *testing.T) scope {
	c := testcluster.Shared(t)
	return scope{c, t, c.Namespace(t)}
}

func storage(size string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
}

func newVolume(name, class string) *pv {
	return &pv{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PersistentVolumeSpec{
		StorageClassName: class, Capacity: storage("1Gi"), AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: "disks.example.com", VolumeHandle: name}},
	}}
}

func newClaim(namespace, name, class string) *pvc {
	return &pvc{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: corev1.PersistentVolumeClaimSpec{
		StorageClassName: &class, AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		Resources: corev1.VolumeResourceRequirements{Requests: storage("1Gi")},
	}}
}

func newPod(namespace, name, node string, source corev1.VolumeSource) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: corev1.PodSpec{
		NodeName: node, TerminationGracePeriodSeconds: new(int64(0)),
		Containers: []corev1.Container{{Name: "app", Image: "app"}},
		Volumes:    []corev1.Volume{{Name: "data", VolumeSource: source}},
	}}
}

func using(claim string) corev1.VolumeSource {
	return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}
}

func (s scope) volume(name string) *pv { return newVolume(s.name+"-"+name, s.name) }
func (s scope) claim(name string) *pvc { return newClaim(s.name, name, s.name) }

func (s scope) create(objects ...client.Object) {
	s.t.Helper()
	var group errgroup.Group
	group.SetLimit(16)
	for _, object := range objects {
		group.Go(func() error { return s.Client.Create(s.t.Context(), object) })
	}
	must.Do(s.t, group.Wait())
}

func (s scope) delete(object client.Object) {
	s.t.Helper()
	must.Do(s.t, s.Client.Delete(s.t.Context(), object))
}

func (s scope) patch(object client.Object, patch string) {
	s.t.Helper()
	must.Do(s.t, s.Client.Patch(s.t.Context(), object, client.RawPatch(types.MergePatchType, []byte(patch))))
}

func (s scope) refresh(object client.Object) error {
	return s.Client.Get(s.t.Context(), client.ObjectKeyFromObject(object), object)
}

func phaseOf(object client.Object) string {
	if claim, ok := object.(*pvc); ok {
		return string(claim.Status.Phase)
	}
	return string(object.(*pv).Status.Phase)
}

func (s scope) awaitPhase(object client.Object, phase string) {
	s.t.Helper()
	testenv.Eventually(s.t, object.GetName()+" to be "+phase, func() error {
		if err := s.refresh(object); err != nil || phaseOf(object) == phase {
			return err
		}
		return fmt.Errorf("it is %s", phaseOf(object))
	})
}

func (s scope) await(object client.Object) {
	s.t.Helper()
	testenv.Eventually(s.t, object.GetName()+" to exist", func() error { return s.refresh(object) })
}

func (s scope) awaitGone(object client.Object) {
	s.t.Helper()
	testenv.Eventually(s.t, object.GetName()+" to go", func() error {
		if err := s.refresh(object); !apierrors.IsNotFound(err) {
			return errors.Join(err, fmt.Errorf("it has finalizers %v", object.GetFinalizers()))
		}
		return nil
	})
}

func (s scope) awaitEvent(object client.Object, reason string) {
	s.t.Helper()
	testenv.Eventually(s.t, "event "+reason, func() error {
		var events corev1.EventList
		if err := s.Client.List(s.t.Context(), &events, client.MatchingFields{"involvedObject.uid": string(object.GetUID())}); err != nil {
			return err
		}
		if !slices.ContainsFunc(events.Items, func(e corev1.Event) bool { return e.Reason == reason }) {
			return fmt.Errorf("it is not among %d events", len(events.Items))
		}
		return nil
	})
}

// bindPair binds a new claim to a new volume, which also shows that the controller
// has seen everything of those kinds that was created before.
func (s scope) bindPair(name string) (*pvc, *pv) {
	s.t.Helper()
	claim, volume := s.claim(name), s.volume(name)
	claim.Spec.StorageClassName, volume.Spec.StorageClassName = &volume.Name, volume.Name
	s.create(volume, claim)
	s.awaitPhase(claim, "Bound")
	return claim, volume
}

// writes reports whether a request writes one of this scope's claims or volumes.
func (s scope) writes(request *http.Request) bool {
	return request.Method != http.MethodGet && strings.Contains(request.URL.Path, "/persistentvolume") && strings.Contains(request.URL.Path, s.name)
}

func freeAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must.Do(t, err)
	must.Do(t, listener.Close())
	return listener.Addr().String()
}

func (s scope) awaitThat(object client.Object, holds func() bool) {
	s.t.Helper()
	testenv.Eventually(s.t, "a change of "+object.GetName(), func() error {
		if err := s.refresh(object); err != nil || holds() {
			return err
		}
		return fmt.Errorf("it is %v", object)
	})
}
