//go:build linux

package node_test

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/testkit/must"
)

var (
	killRounds = flag.Int("kill-rounds", 8, "how many pods the test of kills at random moments sets up and tears down")
	killSeed   = flag.Uint64("kill-seed", 1, "the seed of that test")
)

// bystander keeps writing to a volume of its own, by path, until the returned function is called. That
// fails the test if a write failed, or if the volume was disturbed or lost one.
func (r *rig) bystander() (stop func()) {
	disk := r.disk("bystander")
	r.podWith("bystander", "bystander")
	r.mounted("bystander")
	path := r.at("bystander", "data", "log")
	ctx, cancel := context.WithCancel(r.Context())
	result := make(chan error, 1)
	go func() {
		var last []byte
		for n := 0; ; n++ {
			got, err := os.ReadFile(path)
			if n > 0 && (err != nil || !bytes.Equal(got, last)) {
				result <- fmt.Errorf("write %d was lost: %w", n, err)
				return
			}
			last = bytes.Repeat(fmt.Appendf(nil, "%08d", n), 512)
			if err := writeThrough(path, last); err != nil || ctx.Err() != nil {
				result <- err
				return
			}
			time.Sleep(10 * time.Millisecond)
		}
	}()
	return func() {
		r.Helper()
		cancel()
		must.Do(r, <-result)
		r.check(r.tap.count("NodeUnpublishVolume", disk.id())+r.tap.count("NodeUnstageVolume", disk.id()) == 0,
			"the bystander's volume was torn down")
	}
}

// seeded returns a disk that holds data and is not mounted, and a check that a pod sees that data.
func (r *rig) seeded(name string) (_ pair, verify func(pod string)) {
	disk := r.disk(name)
	pod := r.podWith("seed-"+name, name)
	r.mounted(pod.Name)
	same := r.fill(r.at(pod.Name, "data", "file"))
	r.delete(pod)
	r.gone(pod)
	return disk, func(pod string) {
		r.Helper()
		r.mounted(pod)
		same(r.at(pod, "data", "file"))
	}
}

var errKilled = grpcstatus.Error(codes.Unavailable, "killed")

func TestSurvivesAKillAroundEachDriverCall(t *testing.T) {
	t.Parallel()
	for _, victim := range []string{"agent", "driver"} {
		t.Run(victim, func(t *testing.T) {
			r := newRig(t).withDriver().start()
			stop := r.bystander()
			disk, verify := r.seeded("data")
			kill, revive := func() { r.agent.Kill() }, func() { r.start() }
			if victim == "driver" {
				kill, revive = func() { r.driver.Kill() }, r.startDriver
			}
			for _, method := range []string{"NodeStageVolume", "NodePublishVolume", "NodeUnpublishVolume", "NodeUnstageVolume"} {
				for _, moment := range []string{"before", "after"} {
					t.Log(moment, method)
					setUp := !strings.HasPrefix(method, "NodeUn")
					var pod *corev1.Pod
					if !setUp {
						pod = r.podWith("app", "data")
						verify("app")
					}
					reached, killed := make(chan struct{}), make(chan struct{})
					r.tap.once(method, disk.id(), func(_ context.Context, forward func() error) error {
						for moment == "after" && grpcstatus.Code(forward()) == codes.Unavailable {
							time.Sleep(10 * time.Millisecond) // The driver is still coming back from the last kill.
						}
						close(reached)
						<-killed
						return errKilled
					})
					if setUp {
						pod = r.podWith("app", "data")
					} else {
						r.delete(pod)
					}
					r.await(reached)
					kill()
					close(killed)
					revive()
					if setUp {
						verify("app")
						r.delete(pod)
					}
					r.gone(pod)
				}
			}
			r.podWith("app", "data")
			verify("app")
			stop()
			r.finish()
		})
	}
}

func TestSurvivesAKillAtEachRequestToTheAPIServer(t *testing.T) {
	r := newRig(t).withDriver()
	type trap struct {
		method, suffix string
		sprung         chan struct{}
	}
	var armed atomic.Pointer[trap]
	r.config = r.cluster.ProxyFor(t, r.config, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			t := armed.Load()
			if t != nil && request.Method == t.method && strings.HasSuffix(request.URL.Path, t.suffix) && armed.CompareAndSwap(t, nil) {
				close(t.sprung)
				// The server notices a closed connection only once the body has been read.
				_, _ = new(bytes.Buffer).ReadFrom(request.Body)
				<-request.Context().Done()
				return
			}
			next.ServeHTTP(w, request)
		})
	})
	r.start()
	stop := r.bystander()
	_, verify := r.seeded("data")
	killAt := func(method, suffix string, cause func()) {
		t := &trap{method, suffix, make(chan struct{})}
		armed.Store(t)
		cause()
		r.await(t.sprung)
		r.agent.Kill()
	}
	var pod *corev1.Pod
	killAt(http.MethodGet, "/persistentvolumeclaims/data", func() { pod = r.podWith("app", "data") })
	killAt(http.MethodPatch, "/pods/app/status", func() { r.start() })
	r.start()
	verify("app")
	r.eventually("the pod is ready", func() error {
		r.get(pod)
		return expect(isReady(pod), "%+v", pod.Status)
	})
	killAt(http.MethodDelete, "/pods/app", func() { r.delete(pod) })
	r.start()
	stop()
	r.finish()
}

// The kills of this test fall inside driver calls, and between the system calls of the agent's own kinds.
func TestSurvivesKillsAtRandomMoments(t *testing.T) {
	r := newRig(t).withDriver().start()
	stop := r.bystander()
	_, verify := r.seeded("data")
	r.create(&corev1.Secret{ObjectMeta: r.meta("secret"), StringData: map[string]string{"key": "value"}})
	must.Do(r, os.Mkdir(r.path("host"), 0o755))
	onHost := r.fill(r.path("host", "file"))
	random := rand.New(rand.NewPCG(*killSeed, 0))
	kill := func() {
		time.Sleep(time.Duration(random.ExpFloat64() * float64(5*time.Millisecond)))
		if random.IntN(3) > 0 {
			r.agent.Kill()
			r.start().ready()
		} else {
			r.driver.Kill()
			r.startDriver()
		}
	}
	for range *killRounds {
		pod := r.pod("app", `
securityContext: {fsGroup: 2000}
volumes:
- {name: data, persistentVolumeClaim: {claimName: data}}
- {name: host, hostPath: {path: %s/host}}
- {name: scratch, emptyDir: {}}
- {name: secret, secret: {secretName: secret}}
containers:
- name: app
  volumeMounts:
  - {name: data, mountPath: /a, subPath: file}
  - {name: host, mountPath: /b}
  - {name: scratch, mountPath: /c, subPath: deep/er}
  - {name: secret, mountPath: /d}`, r.dir)
		kill()
		if random.IntN(4) > 0 {
			verify("app")
			onHost(r.at("app", "host", "file"))
			r.holds(r.at("app", "secret", "key"), "value")
			must.Do(r, os.WriteFile(r.at("app", "scratch.app.2", "file"), nil, 0o644))
		}
		r.delete(pod)
		kill()
		r.gone(pod)
	}
	r.podWith("app", "data")
	verify("app")
	stop()
	r.finish()
	onHost(r.path("host", "file"))
}
