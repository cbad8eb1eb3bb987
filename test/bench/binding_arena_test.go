//go:build linux

package bench

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	toolswatch "k8s.io/client-go/tools/watch"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// contender is who binds.
type contender string

const (
	asShipped   contender = "as shipped"
	limitLifted contender = "limit lifted"
	stowageBind contender = "Stowage"
	writesFloor contender = "floor"

	// parallelClients is how many requests the load, and the floor, keep in flight.
	parallelClients = 64
	arenaClass      = "static"
	arenaDriver     = "disks.example.com"

	bindingControllers = "persistentvolume-binder-controller,persistentvolume-expander-controller,persistentvolume-protection-controller," +
		"persistentvolumeclaim-protection-controller,volumeattributesclass-protection-controller,ephemeral-volume-controller"
)

// arena is a fresh cluster in which binds are timed.
type arena struct {
	*testcluster.Cluster
	b    *testing.B
	core corev1client.CoreV1Interface
	// way is how the contender reaches the API server.
	way      *rest.Config
	electing bool
	// floor is set when the floor is the contender.
	floor      corev1client.CoreV1Interface
	floorTurns chan struct{}

	mu      sync.Mutex
	boundAt map[string]chan time.Time
	closers []func()
}

func newArena(b *testing.B) *arena {
	c := testcluster.Start(b, testcluster.Options{})
	a := &arena{
		Cluster: c, b: b, core: c.Clientset.CoreV1(), way: c.Config, boundAt: map[string]chan time.Time{}, closers: []func(){c.Stop},
	}
	must.Do(a.b, c.Client.Create(b.Context(), &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: arenaClass}, Provisioner: storagehelpers.NotSupportedProvisioner,
	}))
	return a
}

// close frees the machine for the next contender.
func (a *arena) close() {
	for i := len(a.closers) - 1; i >= 0; i-- {
		a.closers[i]()
	}
}

// launch starts a controller, or returns nil for the floor.
func (a *arena) launch(who contender, controllers string) (p *testenv.Process) {
	args := []string{
		"--kubeconfig=" + a.WriteKubeconfig(a.b, a.way), "--controllers=" + controllers, fmt.Sprint("--leader-elect=", a.electing),
	}
	switch who {
	case writesFloor:
		a.floor, a.floorTurns = must.Value(kubernetes.NewForConfig(a.way)).CoreV1(), make(chan struct{}, parallelClients)
		return nil
	case stowageBind:
		p = testenv.Start(a.b, testenv.Binary(a.b), append(append([]string{"controller"}, args...), strings.Fields(*stowageFlags)...)...)
	case limitLifted:
		p = a.StartControllerManager(a.b, append(args, "--kube-api-qps=100000", "--kube-api-burst=100000")...)
	case asShipped:
		p = a.StartControllerManager(a.b, args...)
	}
	a.closers = append(a.closers, p.Kill)
	return p
}

// start launches a contender and returns once it has bound a first claim.
func (a *arena) start(who contender) *testenv.Process {
	a.watchClaims()
	name := "first-" + strings.ToLower(strings.ReplaceAll(string(who), " ", "-"))
	volume := a.availableVolumes(name, 1)[0]
	p := a.launch(who, bindingControllers)
	a.timeClaims([]*corev1.PersistentVolume{volume})
	return p
}

func (a *arena) watchClaims() {
	claims := a.core.PersistentVolumeClaims(metav1.NamespaceDefault)
	version := must.Value(claims.List(a.b.Context(), metav1.ListOptions{Limit: 1})).ResourceVersion
	watcher := must.Value(toolswatch.NewRetryWatcherWithContext(a.b.Context(), version,
		&toolscache.ListWatch{WatchFuncWithContext: claims.Watch}))
	a.closers = append(a.closers, watcher.Stop)
	go func() {
		for event := range watcher.ResultChan() {
			claim, ok := event.Object.(*corev1.PersistentVolumeClaim)
			if ok && event.Type == watch.Modified && claim.Status.Phase == corev1.ClaimBound {
				select {
				case a.whenBound(claim.Name) <- time.Now():
				default:
				}
			}
		}
	}()
}

func (a *arena) whenBound(claim string) chan time.Time {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.boundAt[claim] == nil {
		a.boundAt[claim] = make(chan time.Time, 1)
	}
	return a.boundAt[claim]
}

// awaitBound returns the time at which the watch showed a claim as Bound.
func (a *arena) awaitBound(claim string) time.Time {
	select {
	case at := <-a.whenBound(claim):
		return at
	case <-time.After(5 * time.Minute):
		a.b.Fatalf("claim %s is not bound", claim)
		return time.Time{}
	}
}

func (a *arena) inParallel(n int, do func(ctx context.Context, i int) error) {
	group, ctx := errgroup.WithContext(a.b.Context())
	group.SetLimit(parallelClients)
	for i := range n {
		group.Go(func() error { return do(ctx, i) })
	}
	must.Do(a.b, group.Wait())
}

func gibibytes(n int) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(int64(n)<<30, resource.BinarySI)}
}

func arenaVolume(name string) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PersistentVolumeSpec{
		StorageClassName: arenaClass, Capacity: gibibytes(1), AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		PersistentVolumeSource: corev1.PersistentVolumeSource{
			CSI: &corev1.CSIPersistentVolumeSource{Driver: arenaDriver, VolumeHandle: name},
		},
	}}
}

func arenaClaim(name string) *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{
		Namespace: metav1.NamespaceDefault, Name: name,
	}, Spec: corev1.PersistentVolumeClaimSpec{
		StorageClassName: new(arenaClass), AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		Resources: corev1.VolumeResourceRequirements{Requests: gibibytes(1)},
	}}
}

// availableVolumes must be called while no controller runs, since it sets the phase.
func (a *arena) availableVolumes(prefix string, n int) []*corev1.PersistentVolume {
	volumes := make([]*corev1.PersistentVolume, n)
	a.inParallel(n, func(ctx context.Context, i int) error {
		volume, err := a.core.PersistentVolumes().Create(ctx, arenaVolume(fmt.Sprint(prefix, "-", i)), metav1.CreateOptions{})
		if err == nil {
			volume.Status.Phase = corev1.VolumeAvailable
			volumes[i], err = a.core.PersistentVolumes().UpdateStatus(ctx, volume, metav1.UpdateOptions{})
		}
		return err
	})
	return volumes
}

// submit creates a claim. If the floor is the contender, it binds it to volume.
func (a *arena) submit(ctx context.Context, claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) error {
	claim, err := a.core.PersistentVolumeClaims(claim.Namespace).Create(ctx, claim, metav1.CreateOptions{})
	if err == nil && a.floor != nil {
		go func() {
			a.floorTurns <- struct{}{}
			defer func() { <-a.floorTurns }()
			if _, _, err := fourWrites(a.b.Context(), a.floor, claim, volume); err != nil {
				a.b.Error(err)
			}
		}()
	}
	return err
}

// fourWrites is the least that binds a pair. Like the controllers it sends protobuf,
// and no managed fields.
func fourWrites(
	ctx context.Context, core corev1client.CoreV1Interface, claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume,
) (_ *corev1.PersistentVolumeClaim, _ *corev1.PersistentVolume, err error) {
	volume, _, err = storagehelpers.GetBindVolumeToClaim(volume, claim)
	if err != nil {
		return nil, nil, err
	}
	volume.ManagedFields = nil
	volume, err = core.PersistentVolumes().Update(ctx, volume, metav1.UpdateOptions{})
	if err != nil {
		return nil, nil, err
	}
	volume.ManagedFields, volume.Status.Phase = nil, corev1.VolumeBound
	volume, err = core.PersistentVolumes().UpdateStatus(ctx, volume, metav1.UpdateOptions{})
	if err != nil {
		return nil, nil, err
	}
	if claim.Spec.VolumeName == "" {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, storagehelpers.AnnBoundByController, "yes")
	}
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, storagehelpers.AnnBindCompleted, "yes")
	claim.ManagedFields, claim.Spec.VolumeName = nil, volume.Name
	claim, err = core.PersistentVolumeClaims(claim.Namespace).Update(ctx, claim, metav1.UpdateOptions{})
	if err != nil {
		return nil, nil, err
	}
	claim.ManagedFields = nil
	claim.Status = corev1.PersistentVolumeClaimStatus{
		Phase: corev1.ClaimBound, AccessModes: volume.Spec.AccessModes, Capacity: volume.Spec.Capacity,
	}
	claim, err = core.PersistentVolumeClaims(claim.Namespace).UpdateStatus(ctx, claim, metav1.UpdateOptions{})
	return claim, volume, err
}

// timeClaims creates a claim for each volume at once, and returns how long it takes
// until all are Bound.
func (a *arena) timeClaims(volumes []*corev1.PersistentVolume) time.Duration {
	return a.timeUntilBound(volumes, func(ctx context.Context, i int) error {
		return a.submit(ctx, arenaClaim(volumes[i].Name), volumes[i])
	})
}

func (a *arena) timeUntilBound(volumes []*corev1.PersistentVolume, create func(context.Context, int) error) (longest time.Duration) {
	start := time.Now()
	a.inParallel(len(volumes), create)
	for _, volume := range volumes {
		longest = max(longest, a.awaitBound(volume.Name).Sub(start))
	}
	return longest
}
