package controller_test

import (
	"context"
	"encoding/json"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/stowage/stowage/internal/controller/cluster/grower"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/grow"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
	"github.com/stowage/stowage/internal/usage"
)

func startGrower(w *testworld.World, cluster *rest.Config) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	mgr := must.Get(manager.New(cluster, manager.Options{
		Scheme: kube.Scheme, Metrics: server.Options{BindAddress: "0"}, Controller: config.Controller{SkipNameValidation: new(true)},
		Cache: cache.Options{DefaultNamespaces: map[string]cache.Config{w.ID: {}}},
	}))(w)
	must.Do(w, grower.Setup(ctx, mgr, 20*time.Millisecond))
	var running sync.WaitGroup
	running.Go(func() { _ = mgr.Start(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	w.Cleanup(stop)
	return stop
}

func TestAnotherDriversClaimGrowsOnceForEachReading(t *testing.T) {
	w := testworld.WithData(t, faultdriver.Options{})
	w.Start()
	pod := testworld.Add(w, testworld.Pod(w.ID, "app", w.ID, testworld.Using("data")))
	testworld.EditStatus(w, pod, func(p *corev1.Pod) { p.Status.Phase = corev1.PodRunning })

	// The fault is a kubelet that is forbidden at first, whose figures stand still, and whose clock is ahead.
	var total, asked atomic.Int64
	cluster := w.Proxy(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
			if !strings.HasSuffix(r.URL.Path, "/nodes/"+w.ID+"/proxy/stats/summary") {
				next.ServeHTTP(out, r)
				return
			}
			asked.Add(1)
			size := total.Load()
			if size == 0 {
				out.WriteHeader(http.StatusForbidden)
				return
			}
			_ = json.NewEncoder(out).Encode(usage.Summarize(map[types.NamespacedName]usage.Reading{{Namespace: w.ID, Name: "data"}: {
				Time: time.Now().Add(time.Hour), Bytes: amount.Fill{Total: size, Used: size / 10 * 9, Available: size / 10},
			}}))
		})
	})
	annotate := func(key, value string) {
		testworld.Edit(w, w.Data(), func(c *corev1.PersistentVolumeClaim) { metav1.SetMetaDataAnnotation(&c.ObjectMeta, key, value) })
	}
	staysAt := func(size string) {
		t.Helper()
		enough := asked.Load() + 10
		w.Await("more readings", func() bool { return asked.Load() >= enough })
		if request := w.Data().Spec.Resources.Requests.Storage().String(); request != size {
			t.Fatalf("the claim asks for %s, want %s", request, size)
		}
	}
	stop := startGrower(w, cluster)

	annotate(grow.LimitAnnotation, "2GB")
	w.Told(w.Data(), "AutoGrowInvalid", `stowage.local/grow-limit of the PVC is "2GB"`)
	if asked.Load() > 0 {
		t.Error("a kubelet was asked for a claim that cannot grow")
	}
	annotate(grow.LimitAnnotation, "1500Mi")
	w.Told(w.Data(), "AutoGrowFailed", "autoGrow.otherDrivers=true")
	total.Store(1e9)
	w.Told(w.Data(), "AutoGrow", "from 1Gi to 1280Mi")
	testenv.Eventually(t, "the first step", w.Grown("1280Mi"))
	w.Told(w.Data(), "AutoGrowFailed", "no more room")
	stop()
	startGrower(w, cluster)
	staysAt("1280Mi")

	allowed := corev1.ResourceList{corev1.ResourceRequestsStorage: resource.MustParse("1280Mi")}
	quota := testworld.Add(w, &corev1.ResourceQuota{ObjectMeta: w.Local("storage"), Spec: corev1.ResourceQuotaSpec{Hard: allowed}})
	testworld.EditStatus(w, quota, func(q *corev1.ResourceQuota) { q.Status = corev1.ResourceQuotaStatus{Hard: allowed, Used: allowed} })
	w.Await("the quota to be in force", func() bool {
		return w.Client.Create(t.Context(), w.NewClaim("probe"), client.DryRunAll) != nil
	})
	total.Store(1.25e9)
	w.Told(w.Data(), "AutoGrowQuota", "cannot grow to 1500Mi")
	w.Delete(quota)
	testenv.Eventually(t, "the second step", w.Grown("1500Mi"))

	total.Store(1.5e9)
	w.Told(w.Data(), "AutoGrowAtLimit", "limit of 1500Mi")
	staysAt("1500Mi")
}
