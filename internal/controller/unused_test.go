package controller_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/rules/conditions"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func awaitMark(w *testworld.World, claim *pvc, used bool) {
	w.Helper()
	w.Until(claim, fmt.Sprint("the condition Unused to be ", !used), func() bool { return protection.Marked(claim, used) })
}

func TestClaimsAreMarkedUnusedOnceTheClusterHasTheFeature(t *testing.T) {
	w := testworld.New(t)
	var emulated atomic.Int32
	emulated.Store(36)
	w.RunController(w.Through(func(out http.ResponseWriter, request *http.Request) bool {
		if request.URL.Path == "/version" {
			_, _ = fmt.Fprintf(out, `{"gitVersion":"v1.37.2","emulationMajor":"1","emulationMinor":"%d"}`, emulated.Load())
		}
		return request.URL.Path == "/version"
	}), controller.Options{SyncPeriod: never})

	plain, _ := w.BindPair("plain")
	marked, _ := w.BindPair("marked")
	testworld.EditStatus(w, marked, func(c *pvc) { protection.Mark(c, false, c.CreationTimestamp.Time) })
	pod := testworld.Add(w, testworld.Pod(w.ID, "unscheduled", "", testworld.Using(marked.Name)))
	awaitMark(w, marked, true)
	if got := conditions.Find(testworld.Read(w, plain), corev1.PersistentVolumeClaimUnused); got != nil {
		t.Errorf("before the upgrade, a claim got %v", got)
	}

	emulated.Store(37)
	awaitMark(w, plain, false)
	testworld.EditStatus(w, pod, func(p *corev1.Pod) { p.Status.Phase = corev1.PodFailed })
	awaitMark(w, marked, false)
}

func TestAStaleCacheMarksNoClaimUnused(t *testing.T) {
	w := testworld.New(t)
	var proofs atomic.Int32
	way, freeze := w.Lagging("pods", func(request *http.Request) {
		if strings.HasSuffix(request.URL.Path, w.ID+"/pods") {
			proofs.Add(1)
		}
	})
	w.RunController(way, controller.Options{SyncPeriod: never, MarkUnusedClaims: new(true)})
	idle, _ := w.BindPair("idle")
	awaitMark(w, idle, false)

	thaw := freeze()
	w.Create(testworld.Pod(w.ID, "app", "", testworld.Using("data")))
	proofs.Store(0)
	claim, _ := w.BindPair("data")
	testenv.Eventually(t, "the controller to ask twice for the pods", func() error { return testworld.AtLeast(proofs.Load(), 2) })
	if protection.Marked(testworld.Read(w, claim), false) {
		t.Error("the claim of a pod is marked Unused")
	}
	thaw()
	awaitMark(w, claim, true)
}
