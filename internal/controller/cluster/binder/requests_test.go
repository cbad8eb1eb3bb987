package binder_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestABindIsFourWritesOfTheCheapestSafeKind(t *testing.T) {
	// A server that is newer than our types has fields that a PUT would drop.
	for version, method := range map[string]string{"v1.34.0": http.MethodPut, "v1.99.0": http.MethodPatch} {
		t.Run(version, func(t *testing.T) {
			w := testworld.New(t)
			const pairs = 20
			for i := range pairs {
				claim, volume := w.NewClaim(fmt.Sprint(i)), w.NewVolume(fmt.Sprint(i))
				claim.Spec.VolumeName, volume.Spec.ClaimRef = volume.Name, &corev1.ObjectReference{Namespace: w.ID, Name: claim.Name}
				w.Create(claim, volume)
			}
			var mu sync.Mutex
			writes := map[string]int{}
			stop := w.RunController(w.Through(func(out http.ResponseWriter, request *http.Request) bool {
				if request.URL.Path == "/version" {
					_, _ = fmt.Fprintf(out, `{"gitVersion":%q}`, version)
					return true
				}
				if w.Writes(request) {
					mu.Lock()
					defer mu.Unlock()
					writes[request.Method]++
				}
				return false
			}), controller.Options{MarkUnusedClaims: new(false)})
			awaitBound(w, pairs)
			stop()
			mu.Lock()
			defer mu.Unlock()
			if diff := cmp.Diff(map[string]int{method: 4 * pairs}, writes); diff != "" {
				t.Error(diff)
			}
			claim := w.NewClaim("0")
			must.Do(t, w.Reload(claim))
			if len(claim.ManagedFields) < 3 {
				t.Errorf("the claim's managed fields were lost: %v", claim.ManagedFields)
			}
		})
	}
}

func TestAStaleCacheReleasesNothing(t *testing.T) {
	w := testworld.New(t)
	claim, volume := w.NewClaim("data"), w.NewVolume("data")
	var proofs atomic.Int32
	way, freeze := w.Lagging("persistentvolumeclaims", func(request *http.Request) {
		if request.Method == http.MethodGet && strings.HasSuffix(request.URL.Path, w.ID+"/persistentvolumeclaims/data") {
			proofs.Add(1)
		}
	})
	w.RunController(way, controller.Options{})
	w.BindPair("first")

	thaw := freeze()
	w.Create(claim)
	volume.Spec.ClaimRef = &corev1.ObjectReference{Namespace: w.ID, Name: claim.Name, UID: claim.UID}
	w.Create(volume)
	testenv.Eventually(t, "the controller to ask twice about the claim", func() error { return testworld.AtLeast(proofs.Load(), 2) })
	w.InPhase(volume, "Pending")
	thaw()
	w.InPhase(claim, "Bound")
}
