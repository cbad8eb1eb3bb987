package controller_test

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
)

func (s scope) createMany(claims, volumes int) {
	var objects []client.Object
	for i := range claims {
		objects = append(objects, s.claim(fmt.Sprint(i)))
	}
	for i := range volumes {
		objects = append(objects, s.volume(fmt.Sprint(i)))
	}
	s.create(objects...)
}

// awaitBound waits until exactly n claims are Bound, each to a volume that points
// back at it.
func (s scope) awaitBound(n int) {
	s.t.Helper()
	testenv.Eventually(s.t, fmt.Sprint(n, " bound claims"), func() error {
		var claims corev1.PersistentVolumeClaimList
		var volumes corev1.PersistentVolumeList
		if err := errors.Join(s.Client.List(s.t.Context(), &claims, client.InNamespace(s.name)), s.Client.List(s.t.Context(), &volumes)); err != nil {
			return err
		}
		holders := map[string]types.UID{}
		for _, volume := range volumes.Items {
			if volume.Spec.StorageClassName == s.name && volume.Status.Phase == corev1.VolumeBound && volume.Spec.ClaimRef != nil {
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
func (s scope) recordHistory() (checkHistory func(deleted map[types.UID]bool)) {
	record := func(list client.ObjectList) <-chan []client.Object {
		must.Do(s.t, s.Client.List(s.t.Context(), list, client.Limit(1)))
		watcher, err := toolswatch.NewRetryWatcherWithContext(s.t.Context(), list.GetResourceVersion(), &toolscache.ListWatch{
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				return s.Client.Watch(ctx, list, &client.ListOptions{Raw: &options})
			}})
		must.Do(s.t, err)
		history := make(chan []client.Object, 1)
		go func() {
			defer close(history)
			defer watcher.Stop()
			var versions []client.Object
			for event := range watcher.ResultChan() {
				if event.Type == watch.Error {
					s.t.Log(event.Object)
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
		s.create(newClaim(s.name, "the-end", "none"), newVolume(s.name+"-the-end", "other"))
		served := map[string]types.UID{}
		for _, version := range <-claims {
			if claim := version.(*pvc); claim.Namespace == s.name && metav1.HasAnnotation(claim.ObjectMeta, storagehelpers.AnnBindCompleted) {
				if other, ok := served[claim.Spec.VolumeName]; (ok && other != claim.UID) || claim.Status.Phase == corev1.ClaimLost {
					s.t.Errorf("claim %s is %s on volume %s, which served claim %s", claim.UID, claim.Status.Phase, claim.Spec.VolumeName, other)
				}
				served[claim.Spec.VolumeName] = claim.UID
			}
		}
		taken := map[string]bool{}
		for _, version := range <-volumes {
			volume := version.(*pv)
			if volume.Spec.StorageClassName != s.name {
				continue
			}
			var holder types.UID
			if volume.Spec.ClaimRef != nil {
				holder = volume.Spec.ClaimRef.UID
			}
			if taken[volume.Name] && holder != served[volume.Name] {
				s.t.Errorf("volume %s left the claim that it serves, for %q", volume.Name, holder)
			}
			taken[volume.Name] = holder != "" && holder == served[volume.Name]
			if volume.Status.Phase == corev1.VolumeReleased && !deleted[holder] {
				s.t.Errorf("volume %s was released though its claim lives", volume.Name)
			}
		}
		if len(served) == 0 || len(taken) == 0 {
			s.t.Error("the history is incomplete")
		}
	}
}

// rationed is a way to the API server that lets a number of writes through and
// then hangs, which stops a controller in the middle of its work.
type rationed struct {
	*rest.Config
	left atomic.Int32
}

func (s scope) ration(writes int32) *rationed {
	r := &rationed{}
	r.left.Store(writes)
	r.Config = s.through(func(w http.ResponseWriter, request *http.Request) bool {
		if strings.Contains(request.URL.Path, "/events") {
			w.WriteHeader(http.StatusForbidden)
			return true
		}
		if s.writes(request) && r.left.Add(-1) < 0 {
			<-request.Context().Done()
			return true
		}
		return false
	})
	return r
}

func (r *rationed) awaitUsedUp(t *testing.T) {
	t.Helper()
	testenv.Eventually(t, "the controller to use up its writes", func() error { return atLeast(-r.left.Load(), 1) })
}

func (s scope) startKubeBinder(config *rest.Config) *testenv.Process {
	return s.StartControllerManager(s.t, "--kubeconfig="+s.WriteKubeconfig(s.t, config), "--controllers="+binderOnly,
		"--kube-api-qps=10000", "--kube-api-burst=10000", "--pvclaimbinder-sync-period=200ms")
}

func (s scope) startReplica(config *rest.Config) *testenv.Process {
	return testenv.Start(s.t, testenv.Binary(s.t), "controller", "--kubeconfig", s.WriteKubeconfig(s.t, config), "--leader-elect=false")
}

func TestKubeControllerManagerAndStowageFinishEachOthersBurst(t *testing.T) {
	s := newScope(t)
	checkHistory := s.recordHistory()
	const claims, volumes = 70, 60
	s.createMany(claims, volumes)

	// The burst needs at least 240 writes, so each of the first two leaves it unfinished.
	way := s.ration(90)
	upstream := s.startKubeBinder(way.Config)
	way.awaitUsedUp(t)
	upstream.Kill()

	way = s.ration(110)
	stop := run(t, way.Config, controller.Options{})
	way.awaitUsedUp(t)
	stop()

	s.startKubeBinder(s.ration(1 << 30).Config)
	s.awaitBound(volumes)
	checkHistory(nil)
}

func TestTwoUnelectedReplicasSurviveBeingKilledAgainAndAgain(t *testing.T) {
	s := newScope(t)
	checkHistory := s.recordHistory()
	const claims, volumes, kills = 200, 150, 16
	s.createMany(claims, volumes)

	random := rand.New(rand.NewPCG(1, 1))
	deleted := map[types.UID]bool{}
	for range kills / 2 {
		// Together they make fewer writes than the burst needs, so every kill falls within it.
		ways := []*rationed{s.ration(20 + random.Int32N(15)), s.ration(20 + random.Int32N(15))}
		replicas := []*testenv.Process{s.startReplica(ways[0].Config), s.startReplica(ways[1].Config)}
		for i, replica := range replicas {
			ways[i].awaitUsedUp(t)
			replica.Kill()
		}
		claim := s.claim(fmt.Sprint(len(deleted) * 20))
		must.Do(t, s.refresh(claim))
		deleted[claim.UID] = true
		s.delete(claim)
	}
	s.startReplica(s.ration(1 << 30).Config)
	s.startReplica(s.ration(1 << 30).Config)
	for i := range len(deleted) {
		s.awaitGone(s.claim(fmt.Sprint(i * 20)))
	}

	// More claims wait than there are volumes, so none may stay unused.
	var released int
	testenv.Eventually(t, "every volume to be taken", func() error {
		var all corev1.PersistentVolumeList
		err := s.Client.List(t.Context(), &all)
		released = 0
		for _, volume := range all.Items {
			switch ref := volume.Spec.ClaimRef; {
			case volume.Spec.StorageClassName != s.name:
			case ref != nil && deleted[ref.UID] && volume.Status.Phase == corev1.VolumeReleased:
				released++
			case ref == nil || deleted[ref.UID] || volume.Status.Phase != corev1.VolumeBound:
				return fmt.Errorf("volume %s is %s", volume.Name, volume.Status.Phase)
			}
		}
		return err
	})
	s.awaitBound(volumes - released)
	checkHistory(deleted)
}

func TestItWarnsOfAnotherBinder(t *testing.T) {
	s := newScope(t)
	stowage := s.startReplica(s.Config)
	s.bindPair("alone")
	const warning = "another binder"
	if strings.Contains(stowage.Output(), warning) {
		t.Fatalf("it warns of itself:\n%s", stowage.Output())
	}
	s.startKubeBinder(s.Config)
	n := 0
	testenv.Eventually(t, "the warning", func() error {
		if strings.Contains(stowage.Output(), warning) {
			return nil
		}
		n++
		volume := s.volume(fmt.Sprint(n))
		volume.Spec.ClaimRef = &corev1.ObjectReference{Namespace: s.name, Name: "later"}
		s.create(volume)
		return errors.New("none yet")
	})
}
