package binder_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	toolswatch "k8s.io/client-go/tools/watch"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func createMany(w *testworld.World, claims, volumes int) {
	var objects []client.Object
	for i := range claims {
		objects = append(objects, w.NewClaim(fmt.Sprint(i)))
	}
	for i := range volumes {
		objects = append(objects, w.NewVolume(fmt.Sprint(i)))
	}
	w.Create(objects...)
}

// awaitBound waits until exactly n claims are Bound, each to a volume that points
// back at it.
func awaitBound(w *testworld.World, n int) {
	w.Helper()
	testenv.Eventually(w, fmt.Sprint(n, " bound claims"), func() error {
		var claims corev1.PersistentVolumeClaimList
		var volumes corev1.PersistentVolumeList
		if err := errors.Join(w.Client.List(w.Context(), &claims, client.InNamespace(w.ID)),
			w.Client.List(w.Context(), &volumes)); err != nil {
			return err
		}
		holders := map[string]types.UID{}
		for _, volume := range volumes.Items {
			if volume.Spec.StorageClassName == w.ID && volume.Status.Phase == corev1.VolumeBound && volume.Spec.ClaimRef != nil {
				holders[volume.Name] = volume.Spec.ClaimRef.UID
			}
		}
		bound := 0
		for _, claim := range claims.Items {
			if claim.Status.Phase == corev1.ClaimBound && holders[claim.Spec.VolumeName] == claim.UID {
				bound++
			}
		}
		if bound != n || len(holders) != n {
			return fmt.Errorf("%d claims and %d volumes are bound", bound, len(holders))
		}
		return nil
	})
}

// recordHistory keeps every version of the claims and volumes. The function that it
// returns checks that at no moment did a volume serve two claims, or was one
// released or a claim lost, except through the claims that the test deleted.
func recordHistory(w *testworld.World) (checkHistory func(deleted map[types.UID]bool)) {
	record := func(list client.ObjectList) <-chan []client.Object {
		must.Do(w, w.Client.List(w.Context(), list, client.Limit(1)))
		watcher, err := toolswatch.NewRetryWatcherWithContext(w.Context(), list.GetResourceVersion(), &toolscache.ListWatch{
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				return w.Client.Watch(ctx, list, &client.ListOptions{Raw: &options})
			}})
		must.Do(w, err)
		history := make(chan []client.Object, 1)
		go func() {
			defer close(history)
			defer watcher.Stop()
			var versions []client.Object
			for event := range watcher.ResultChan() {
				if event.Type == watch.Error {
					w.Log(event.Object)
					return
				}
				object := event.Object.(client.Object)
				if strings.HasSuffix(object.GetName(), "the-end") {
					history <- versions
					return
				}
				versions = append(versions, object)
			}
		}()
		return history
	}
	claims, volumes := record(&corev1.PersistentVolumeClaimList{}), record(&corev1.PersistentVolumeList{})

	return func(deleted map[types.UID]bool) {
		w.Create(testworld.Claim(w.ID, "the-end", "none"), testworld.Volume(w.ID+"-the-end", "other"))
		served := map[string]types.UID{}
		for _, version := range <-claims {
			if claim := version.(*pvc); claim.Namespace == w.ID && metav1.HasAnnotation(claim.ObjectMeta, storagehelpers.AnnBindCompleted) {
				if other, ok := served[claim.Spec.VolumeName]; (ok && other != claim.UID) || claim.Status.Phase == corev1.ClaimLost {
					w.Errorf("claim %s is %s on volume %s, which served claim %s", claim.UID,
						claim.Status.Phase, claim.Spec.VolumeName, other)
				}
				served[claim.Spec.VolumeName] = claim.UID
			}
		}
		taken := map[string]bool{}
		for _, version := range <-volumes {
			volume := version.(*pv)
			if volume.Spec.StorageClassName != w.ID {
				continue
			}
			var holder types.UID
			if volume.Spec.ClaimRef != nil {
				holder = volume.Spec.ClaimRef.UID
			}
			if taken[volume.Name] && holder != served[volume.Name] {
				w.Errorf("volume %s left the claim that it serves, for %q", volume.Name, holder)
			}
			taken[volume.Name] = holder != "" && holder == served[volume.Name]
			if volume.Status.Phase == corev1.VolumeReleased && !deleted[holder] {
				w.Errorf("volume %s was released though its claim lives", volume.Name)
			}
		}
		if len(served) == 0 || len(taken) == 0 {
			w.Error("the history is incomplete")
		}
	}
}

// rationed is a way to the API server that lets a number of writes through and
// then hangs, which stops a controller in the middle of its work.
type rationed struct {
	*rest.Config
	left atomic.Int32
}

func ration(w *testworld.World, writes int32) *rationed {
	r := &rationed{}
	r.left.Store(writes)
	r.Config = w.Through(func(out http.ResponseWriter, request *http.Request) bool {
		if strings.Contains(request.URL.Path, "/events") {
			out.WriteHeader(http.StatusForbidden)
			return true
		}
		if w.Writes(request) && r.left.Add(-1) < 0 {
			<-request.Context().Done()
			return true
		}
		return false
	})
	return r
}

func (r *rationed) awaitUsedUp(t *testing.T) {
	t.Helper()
	testenv.Eventually(t, "the controller to use up its writes", func() error { return testworld.AtLeast(-r.left.Load(), 1) })
}

func startKubeBinder(w *testworld.World, config *rest.Config) *testenv.Process {
	return w.StartControllerManager(w, "--kubeconfig="+w.WriteKubeconfig(w, config), "--controllers=persistentvolume-binder-controller",
		"--kube-api-qps=10000", "--kube-api-burst=10000", "--pvclaimbinder-sync-period=200ms")
}

func TestKubeControllerManagerAndStowageFinishEachOthersBurst(t *testing.T) {
	w := testworld.New(t)
	checkHistory := recordHistory(w)
	const claims, volumes = 70, 60
	createMany(w, claims, volumes)

	// The burst needs at least 240 writes, so each of the first two leaves it unfinished.
	way := ration(w, 90)
	upstream := startKubeBinder(w, way.Config)
	way.awaitUsedUp(t)
	upstream.Kill()

	way = ration(w, 110)
	stop := w.RunController(way.Config, controller.Options{})
	way.awaitUsedUp(t)
	stop()

	startKubeBinder(w, ration(w, 1<<30).Config)
	awaitBound(w, volumes)
	checkHistory(nil)
}

func TestTwoUnelectedReplicasSurviveBeingKilledAgainAndAgain(t *testing.T) {
	w := testworld.New(t)
	checkHistory := recordHistory(w)
	const claims, volumes, kills = 200, 150, 16
	createMany(w, claims, volumes)

	random := rand.New(rand.NewPCG(1, 1))
	deleted := map[types.UID]bool{}
	for range kills / 2 {
		// Together they make fewer writes than the burst needs, so every kill falls within it.
		ways := []*rationed{ration(w, 20+random.Int32N(15)), ration(w, 20+random.Int32N(15))}
		replicas := []func(){w.RunController(ways[0].Config, controller.Options{}), w.RunController(ways[1].Config, controller.Options{})}
		for i, kill := range replicas {
			ways[i].awaitUsedUp(t)
			kill()
		}
		claim := w.NewClaim(fmt.Sprint(len(deleted) * 20))
		must.Do(t, w.Reload(claim))
		deleted[claim.UID] = true
		w.Delete(claim)
	}
	w.RunController(ration(w, 1<<30).Config, controller.Options{})
	w.RunController(ration(w, 1<<30).Config, controller.Options{})
	for i := range len(deleted) {
		w.Gone(w.NewClaim(fmt.Sprint(i * 20)))
	}

	// More claims wait than there are volumes, so none may stay unused.
	var released int
	testenv.Eventually(t, "every volume to be taken", func() error {
		var all corev1.PersistentVolumeList
		err := w.Client.List(t.Context(), &all)
		released = 0
		for _, volume := range all.Items {
			switch ref := volume.Spec.ClaimRef; {
			case volume.Spec.StorageClassName != w.ID:
			case ref != nil && deleted[ref.UID] && volume.Status.Phase == corev1.VolumeReleased:
				released++
			case ref == nil || deleted[ref.UID] || volume.Status.Phase != corev1.VolumeBound:
				return fmt.Errorf("volume %s is %s", volume.Name, volume.Status.Phase)
			}
		}
		return err
	})
	awaitBound(w, volumes-released)
	checkHistory(deleted)
}
