package controller_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// through returns a way to the API server on which intercept sees each request
// first, and says whether it has dealt with it.
func (s scope) through(intercept func(http.ResponseWriter, *http.Request) (answered bool)) *rest.Config {
	config := s.Proxy(s.t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			if !intercept(w, request) {
				next.ServeHTTP(w, request)
			}
		})
	})
	config.UserAgent = "stowage-controller"
	return config
}

func TestABindIsFourWritesOfTheCheapestSafeKind(t *testing.T) {
	// A server that is newer than our types has fields that a PUT would drop.
	for version, method := range map[string]string{"v1.34.0": http.MethodPut, "v1.99.0": http.MethodPatch} {
		t.Run(version, func(t *testing.T) {
			s := newScope(t)
			const pairs = 20
			for i := range pairs {
				claim, volume := s.claim(fmt.Sprint(i)), s.volume(fmt.Sprint(i))
				claim.Spec.VolumeName, volume.Spec.ClaimRef = volume.Name, &corev1.ObjectReference{Namespace: s.name, Name: claim.Name}
				s.create(claim, volume)
			}
			var mu sync.Mutex
			writes := map[string]int{}
			stop := run(t, s.through(func(w http.ResponseWriter, request *http.Request) bool {
				if request.URL.Path == "/version" {
					_, _ = fmt.Fprintf(w, `{"gitVersion":%q}`, version)
					return true
				}
				if s.writes(request) {
					mu.Lock()
					defer mu.Unlock()
					writes[request.Method]++
				}
				return false
			}), controller.Options{})
			s.awaitBound(pairs)
			stop()
			if diff := cmp.Diff(map[string]int{method: 4 * pairs}, writes); diff != "" {
				t.Error(diff)
			}
			claim := s.claim("0")
			must.Do(t, s.refresh(claim))
			if len(claim.ManagedFields) < 3 {
				t.Errorf("the claim's managed fields were lost: %v", claim.ManagedFields)
			}
		})
	}
}

func TestAStaleCacheReleasesNothing(t *testing.T) {
	s := newScope(t)
	claim, volume := s.claim("data"), s.volume("data")
	var frozen sync.RWMutex
	var proofs atomic.Int32
	run(t, s.Proxy(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			if request.URL.Path == "/api/v1/persistentvolumeclaims" {
				w = freezable{w, &frozen}
			} else if request.Method == http.MethodGet && strings.HasSuffix(request.URL.Path, s.name+"/persistentvolumeclaims/data") {
				proofs.Add(1)
			}
			next.ServeHTTP(w, request)
		})
	}), controller.Options{})
	s.bindPair("first")

	frozen.Lock()
	thaw := sync.OnceFunc(frozen.Unlock)
	defer thaw()
	s.create(claim)
	volume.Spec.ClaimRef = &corev1.ObjectReference{Namespace: s.name, Name: claim.Name, UID: claim.UID}
	s.create(volume)
	testenv.Eventually(t, "the controller to ask twice about the claim", func() error { return atLeast(proofs.Load(), 2) })
	s.awaitPhase(volume, "Pending")
	thaw()
	s.awaitPhase(claim, "Bound")
}

type freezable struct {
	http.ResponseWriter
	frozen *sync.RWMutex
}

func (f freezable) Write(data []byte) (int, error) {
	f.frozen.RLock()
	defer f.frozen.RUnlock()
	return f.ResponseWriter.Write(data)
}

func (f freezable) Unwrap() http.ResponseWriter { return f.ResponseWriter }

func atLeast[T int | int32](got, want T) error {
	if got < want {
		return fmt.Errorf("%d of %d", got, want)
	}
	return nil
}

func get(url string) (string, error) {
	response, err := http.Get(url)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", response.Status, body)
	}
	return string(body), err
}

func awaitPage(t *testing.T, url string, lines ...string) {
	t.Helper()
	testenv.Eventually(t, url, func() error {
		page, err := get(url)
		for _, line := range lines {
			if err == nil && !strings.Contains(page, line) {
				err = fmt.Errorf("it lacks %s", line)
			}
		}
		return err
	})
}

func TestProbesFollowTheCachesAndMetricsCountObjects(t *testing.T) {
	s := newScope(t)
	listing := make(chan struct{})
	options := controller.Options{HealthAddress: freeAddress(t), MetricsAddress: freeAddress(t)}
	run(t, s.through(func(_ http.ResponseWriter, request *http.Request) bool {
		if request.URL.Path == "/api/v1/persistentvolumes" {
			select {
			case <-listing:
			case <-request.Context().Done():
			}
		}
		return false
	}), options)
	awaitPage(t, "http://"+options.HealthAddress+"/healthz")
	if _, err := get("http://" + options.HealthAddress + "/readyz"); err == nil {
		t.Error("ready before it has read the volumes")
	}
	close(listing)
	awaitPage(t, "http://"+options.HealthAddress+"/readyz")

	bound, waiting := s.claim("bound"), s.claim("waiting")
	s.create(bound, s.volume("data"))
	s.awaitPhase(bound, "Bound")
	s.create(waiting)
	labels := fmt.Sprintf(`{namespace=%q,storage_class=%[1]q,volume_attributes_class=""} 1`, s.name)
	awaitPage(t, "http://"+options.MetricsAddress+"/metrics",
		"pv_collector_bound_pvc_count"+labels,
		"pv_collector_unbound_pvc_count"+labels,
		fmt.Sprintf(`pv_collector_bound_pv_count{storage_class=%q} 1`, s.name),
		`pv_collector_total_pv_count{plugin_name="kubernetes.io/csi:disks.example.com",volume_mode="Filesystem"}`,
		"stowage_bind_seconds_bucket")
}

func TestBadOptionsAreRefusedBeforeAnyRequest(t *testing.T) {
	for want, options := range map[string]controller.Options{
		`unknown controller "binder"`: {Controllers: []string{"*", "binder"}},
		"nothing to run":              {Controllers: []string{"-" + binderOnly, "persistentvolume-binder"}},
		"cannot be negative":          {SyncPeriod: -1},
		"metrics address":             {MetricsAddress: "8080"},
	} {
		if err := controller.Run(t.Context(), &rest.Config{}, options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
