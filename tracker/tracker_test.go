package tracker_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/tracker"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

// space is a namespace of a real cluster.
type space struct {
	*testing.T
	cluster *testcluster.Cluster
	name    string
	pods    corev1client.PodInterface
}

func newSpace(t *testing.T, cluster *testcluster.Cluster) space {
	name := cluster.Namespace(t)
	return space{t, cluster, name, cluster.Clientset.CoreV1().Pods(name)}
}

var podSpec = corev1.PodSpec{RestartPolicy: corev1.RestartPolicyNever, Containers: []corev1.Container{{Name: "c", Image: "none"}}}

func (s space) create(name, index, value string) {
	s.Helper()
	pod := jobPod(name, index, value)
	pod.UID, pod.Spec, pod.Labels = "", podSpec, map[string]string{"job-name": "x", "ordinal": "7"}
	_, err := s.pods.Create(s.Context(), &pod, metav1.CreateOptions{})
	must.Do(s, err)
}

func (s space) patch(name, patch string, subresource ...string) {
	s.Helper()
	_, err := s.pods.Patch(s.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
	must.Do(s, err)
}

func (s space) annotate(name, value string) {
	s.Helper()
	s.patch(name, fmt.Sprintf(`{"metadata":{"annotations":{%q:%q}}}`, failures, value))
}

func (s space) delete(name string) {
	s.Helper()
	must.Do(s, s.pods.Delete(s.Context(), name, metav1.DeleteOptions{}))
}

func (s space) track(pods tracker.Pods) *tracker.Tracker {
	s.Helper()
	running, err := tracker.Start(s.Context(), pods, tracker.Options{Selector: "job-name=x", Annotation: failures})
	must.Do(s, err)
	return running
}

func (s space) await(running *tracker.Tracker, want map[int][]string) {
	s.Helper()
	testenv.Eventually(s, "the values", func() error {
		if diff := cmp.Diff(want, running.Snapshot()); diff != "" {
			return errors.New(diff)
		}
		return nil
	})
}

func TestFollowsAnIndexedJobThroughItsReplacements(t *testing.T) {
	t.Parallel()
	s := newSpace(t, testcluster.Shared(t))
	s.cluster.StartControllerManager(t, "--controllers=job-controller")
	seen := make(chan tracker.Pod, 10)
	running, err := tracker.Start(t.Context(), s.pods, tracker.Options{
		Selector: "job-name=x", Annotation: failures, OnPod: func(pod tracker.Pod) { seen <- pod },
	})
	must.Do(s, err)
	must.Do(s, s.cluster.Client.Create(t.Context(), &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.name, Name: "x"},
		Spec: batchv1.JobSpec{
			CompletionMode: new(batchv1.IndexedCompletion), Completions: new(int32(3)), Parallelism: new(int32(3)),
			BackoffLimitPerIndex: new(int32(3)), Template: corev1.PodTemplateSpec{Spec: podSpec},
		},
	}))
	// A failure that is dated long ago has already served the controller's backoff.
	const failed = `{"status":{"phase":"Failed","containerStatuses":[{"name":"c",` +
		`"state":{"terminated":{"exitCode":1,"finishedAt":"2020-01-01T00:00:00Z"}}}]}}`
	for range 6 {
		select {
		case pod := <-seen:
			if pod.Value < fmt.Sprint(pod.Index) {
				s.patch(pod.Name, failed, "status")
			}
		case <-time.After(testenv.Patience):
			t.Fatalf("no more pods after %v", running.Snapshot())
		}
	}
	must.Do(s, running.Stop())
	s.await(running, map[int][]string{0: {"0"}, 1: {"0", "1"}, 2: {"0", "1", "2"}})
}

func TestViolationsNameThePodAndTheValuesOnce(t *testing.T) {
	t.Parallel()
	s := newSpace(t, testcluster.Shared(t))
	running := s.track(s.pods)
	s.create("bad", "one", "a")
	s.patch("bad", `{"metadata":{"labels":{"other":"change"}}}`)
	s.create("changed", "0", "a")
	s.annotate("changed", "b")
	s.delete("changed")
	s.create("last", "1", "")
	s.await(running, map[int][]string{0: {"a"}, 1: {""}})

	err := running.Stop()
	want := `pod bad: index ` + tracker.JobIndexAnnotation + ` is "one", not an integer` + "\n" +
		`pod changed: annotation ` + failures + ` changed from "a" to "b"`
	if violation, ok := errors.AsType[*tracker.Violation](err); !ok || violation.Pod != "bad" || err.Error() != want {
		t.Errorf("error is %v, want %s", err, want)
	}
}

func TestASnapshotIsACopyAndStopIsFinal(t *testing.T) {
	t.Parallel()
	s := newSpace(t, testcluster.Shared(t))
	s.create("a", "0", "a")
	running := s.track(s.pods)
	running.Snapshot()[0][0] = "scribble"
	must.Do(s, running.Stop())

	later := s.track(s.pods)
	s.create("b", "1", "b")
	s.await(later, map[int][]string{0: {"a"}, 1: {"b"}})
	must.Do(s, running.Stop())
	s.await(running, map[int][]string{0: {"a"}})
}

func TestExistingPodsComeInOrderOfCreation(t *testing.T) {
	pods := fixedPods{jobPod("a", "0", "third"), jobPod("b", "0", "second"), jobPod("c", "0", "first")}
	pods[0].CreationTimestamp, pods[1].CreationTimestamp, pods[2].CreationTimestamp = metav1.Unix(2,
		0), metav1.Unix(2, 0), metav1.Unix(1, 0)
	pods[1].Status.Phase = corev1.PodFailed
	s := space{T: t}
	s.await(s.track(pods), map[int][]string{0: {"first", "second", "third"}})
}

func TestStartFailsWithoutPermission(t *testing.T) {
	t.Parallel()
	client := corev1client.NewForConfigOrDie(testcluster.Shared(t).ConfigFor(t, "nobody"))
	if _, err := tracker.Start(t.Context(), client.Pods("default"), tracker.Options{Annotation: failures}); !apierrors.IsForbidden(err) {
		t.Errorf("error is %v, want Forbidden", err)
	}
}

// cable carries requests to the API server until it is cut.
type cable struct {
	mu      sync.Mutex
	session context.Context
	cut     context.CancelFunc
	lists   atomic.Int32
}

func (c *cable) mend() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.session, c.cut = context.WithCancel(context.Background())
}

func (c *cable) carry(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c.mu.Lock()
		session := c.session
		c.mu.Unlock()
		if session.Err() != nil {
			http.Error(w, "cut", http.StatusBadGateway)
			return
		}
		if !r.URL.Query().Has("watch") {
			c.lists.Add(1)
		}
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		defer context.AfterFunc(session, cancel)()
		next.ServeHTTP(w, r.WithContext(ctx))
	})
}

func (s space) cutUntilNoticed(c *cable, running *tracker.Tracker) {
	c.cut()
	testenv.Eventually(s, "the tracker to notice", func() error {
		if running.Err() == nil {
			return errors.New("no error")
		}
		return nil
	})
}

func TestSurvivesABrokenWatch(t *testing.T) {
	t.Parallel()
	// Without the watch cache, compacting etcd is what expires a watch.
	s := newSpace(t, testcluster.Start(t, testcluster.Options{APIServerArgs: []string{"--watch-cache=false"}}))
	c := new(cable)
	c.mend()
	s.create("kept", "0", "a")
	s.create("reborn", "1", "a")
	s.create("changed", "2", "a")
	running := s.track(corev1client.NewForConfigOrDie(s.cluster.Proxy(t, c.carry)).Pods(s.name))

	s.cutUntilNoticed(c, running)
	s.create("brief", "3", "a")
	s.delete("brief")
	c.mend()
	s.await(running, map[int][]string{0: {"a"}, 1: {"a"}, 2: {"a"}, 3: {"a"}})
	if err := running.Err(); err != nil || c.lists.Load() != 1 {
		t.Fatalf("after resuming: error %v and %d lists, want none and one", err, c.lists.Load())
	}

	s.cutUntilNoticed(c, running)
	s.delete("reborn")
	s.create("reborn", "1", "b")
	s.annotate("changed", "b")
	s.cluster.Compact(t)
	c.mend()
	s.await(running, map[int][]string{0: {"a"}, 1: {"a", "b"}, 2: {"a"}, 3: {"a"}})
	s.create("after", "4", "a")
	s.await(running, map[int][]string{0: {"a"}, 1: {"a", "b"}, 2: {"a"}, 3: {"a"}, 4: {"a"}})
	if err := running.Stop(); c.lists.Load() != 2 || err == nil || !strings.HasPrefix(err.Error(), "pod changed:") ||
		strings.Contains(err.Error(), "\n") {
		t.Errorf("after expiry: error %v and %d lists, want one violation and two", err, c.lists.Load())
	}
}
