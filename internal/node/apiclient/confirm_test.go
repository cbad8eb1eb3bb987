package apiclient

import (
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/podvolumes"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

func TestABurstOfClaimsSharesOneListThatNoLaterReadUses(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	cluster := testcluster.Shared(t)
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: cluster.Namespace(t), Name: "data"},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources: corev1.VolumeResourceRequirements{
				Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Mi")},
			},
		},
	}
	must(cluster.Client.Create(t.Context(), claim))
	var requests atomic.Int64
	c, err := New(t.Context(), cluster.Proxy(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			requests.Add(1)
			next.ServeHTTP(w, r)
		})
	}), Node{Name: "node"}, Agent{})
	must(err)
	want := &podvolumes.Want{Mount: podvolumes.Mount{Namespace: claim.Namespace, Claim: claim.Name, ClaimUID: claim.UID}}

	// Joining keeps the list in memory to the end, and taking every turn lets the burst queue up.
	queue, leave := c.confirming.join(claim.Namespace)
	defer leave()
	for range readsAtOnce {
		c.reads <- struct{}{}
	}
	var burst sync.WaitGroup
	for range queuedForList {
		burst.Go(func() {
			if err := c.Confirm(t.Context(), want); err != nil {
				t.Error(err)
			}
		})
	}
	testenv.Eventually(t, "the burst has queued", func() error {
		if waiting := queue.waiting.Load(); waiting <= queuedForList {
			return fmt.Errorf("%d are waiting", waiting)
		}
		return nil
	})
	for range readsAtOnce {
		<-c.reads
	}
	burst.Wait()
	if requests.Load() != 1 {
		t.Errorf("the burst made %d requests", requests.Load())
	}

	must(cluster.Client.Delete(t.Context(), claim))
	if c.Confirm(t.Context(), want) == nil {
		t.Error("a deleted claim was confirmed from an earlier list")
	}
}
