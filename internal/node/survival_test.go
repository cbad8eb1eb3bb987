//go:build linux

package node_test

import (
	"context"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

const claimAndScratch = `volumes: [{name: data, persistentVolumeClaim: {claimName: %s}}, {name: scratch, emptyDir: {}}]`

var now = client.GracePeriodSeconds(0)

// cuttable puts a switch between the agent and the API server. While it is on, connections are dropped.
func (r *rig) cuttable() (cut *atomic.Bool, refused *atomic.Int64) {
	cut, refused = new(atomic.Bool), new(atomic.Int64)
	r.config = r.cluster.ProxyFor(r.T, r.config, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			if cut.Load() {
				refused.Add(1)
				panic(http.ErrAbortHandler)
			}
			next.ServeHTTP(w, request)
		})
	})
	return cut, refused
}

func TestNothingIsTornDownUntilTheAPIServerIsBack(t *testing.T) {
	t.Parallel()
	for _, outage := range []string{"restart", "reboot"} {
		t.Run(outage, func(t *testing.T) {
			r := newRig(t).withDriver()
			cut, refused := r.cuttable()
			r.start()
			kept, deleted := r.disk("kept"), r.disk("deleted")
			r.pod("kept", claimAndScratch, "kept")
			pod := r.pod("deleted", claimAndScratch, "deleted")
			r.mounted("kept")
			scratch := filepath.Join(r.mounted("deleted").Volumes[1].Path, "file")
			inKept, inKeptScratch := r.fill(r.at("kept", "data", "file")), r.fill(r.at("kept", "scratch", "file"))
			inDeleted, inDeletedScratch := r.fill(r.at("deleted", "data", "file")), r.fill(scratch)

			if outage == "reboot" {
				r.reboot()
			} else {
				r.agent.Kill()
			}
			r.delete(pod, now)
			cut.Store(true)
			r.start()
			r.eventually("the agent has its driver, and has tried the API server", func() error {
				return expect(len(r.fetch().Drivers) == 1 && refused.Load() > 2, "%+v", r.fetch())
			})
			r.stuck("deleted", "data", "nothing is torn down")
			state := r.fetch()
			r.check(!state.Ready && len(state.Pods) == 2 && len(state.Problems) > 0, "with no API server, the state is %+v", state)
			r.check(r.tap.count("NodeUnpublishVolume", deleted.id()) == 0, "a volume was torn down")
			inDeletedScratch(scratch)
			if outage == "reboot" {
				r.check(state.Pods[1].Volumes[0].State == status.Uncertain && !state.Pods[1].Mounted, "after a reboot: %+v", state.Pods[1])
				r.absent(r.at("kept"))
			} else {
				r.mounted("kept")
				inKept(r.at("kept", "data", "file"))
			}

			cut.Store(false)
			r.eventually("the deleted pod is cleaned up", func() error { return expect(len(r.fetch().Pods) == 1, "%+v", r.fetch()) })
			r.absent(scratch)
			r.mounted("kept")
			inKept(r.at("kept", "data", "file"))
			inKeptScratch(r.at("kept", "scratch", "file"))
			r.check(r.tap.count("NodeUnpublishVolume", kept.id()) == 0, "the volume of a pod that stayed was torn down")
			r.podWith("heir", "deleted")
			r.mounted("heir")
			inDeleted(r.at("heir", "data", "file"))
			r.finish()
		})
	}
}

func TestAPodDeletedHalfWayThroughItsSetupLeavesNothing(t *testing.T) {
	r := newRig(t).withDriver().start()
	disk, verify := r.seeded("data")
	for _, method := range []string{"NodeStageVolume", "NodePublishVolume"} {
		reached, proceed := make(chan struct{}), make(chan struct{})
		r.tap.once(method, disk.id(), func(_ context.Context, forward func() error) error {
			close(reached)
			<-proceed
			return errors.Join(forward(), errKilled)
		})
		pod := r.podWith("app", "data")
		r.await(reached)
		r.delete(pod)
		r.eventually("the agent knows", func() error { return expect(!r.fetch().Pods[0].Wanted, "the pod is wanted") })
		r.check(r.exists(pod), "the pod was removed while %s was under way", method)
		close(proceed)
		r.finish()
	}
	r.podWith("app", "data")
	verify("app")
	r.finish()
}

func TestAPodOfTheSameNameGetsOnlyItsOwnVolumes(t *testing.T) {
	r := newRig(t).withDriver().start()
	_, verify := r.seeded("data")
	for _, agentDown := range []bool{false, true} {
		old := r.pod("app", claimAndScratch, "data")
		verify("app")
		r.fill(r.at("app", "scratch", "file"))
		if agentDown {
			r.agent.Kill()
		}
		r.delete(old, now)
		heir := r.pod("app", claimAndScratch, "data")
		if agentDown {
			r.start()
		}
		r.eventually("only the new pod is known", func() error {
			pods := r.fetch().Pods
			return expect(len(pods) == 1 && pods[0].UID == string(heir.UID), "%+v", pods)
		})
		verify("app")
		r.absent(r.at("app", "scratch", "file"))
		r.finish()
	}
}

func TestAClaimOfTheSameNameIsNeverMistakenForTheOld(t *testing.T) {
	r := newRig(t).withDriver()
	// While this is set, the agent's watch of claims hears nothing.
	var lagging atomic.Bool
	caughtUp := make(chan struct{})
	r.config = r.cluster.ProxyFor(t, r.config, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			if request.URL.Path == "/api/v1/persistentvolumeclaims" {
				w = heldWriter{w, func() {
					if lagging.Load() {
						select {
						case <-caughtUp:
						case <-request.Context().Done():
						}
					}
				}}
			}
			next.ServeHTTP(w, request)
		})
	})
	r.start()
	old := r.disk("data")
	r.podWith("before", "data")
	r.mounted("before")
	verify := r.fill(r.at("before", "data", "file"))

	lagging.Store(true)
	r.drop(old.claim)
	r.disk("data")
	r.podWith("after", "data")
	r.stuck("after", "data", "claim data has just changed")
	close(caughtUp)
	r.mounted("after")
	r.absent(r.at("after", "data", "file"))

	r.agent.Kill()
	r.start().ready()
	r.mounted("after")
	r.mounted("before")
	verify(r.at("before", "data", "file"))
	r.check(r.tap.count("NodeUnpublishVolume", old.id()) == 0, "the old claim's volume was taken from its pod")

	// The old volume is no longer the pod's to mount, and may have been given to someone else.
	r.reboot()
	r.start()
	r.mounted("before")
	r.absent(r.at("before", "data", "file"))
	r.finish()
}

type heldWriter struct {
	http.ResponseWriter
	hold func()
}

func (w heldWriter) Write(data []byte) (int, error) {
	w.hold()
	return w.ResponseWriter.Write(data)
}

func (w heldWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func TestAHungCallDelaysNoOtherVolume(t *testing.T) {
	r := newRig(t).withDriver().start()
	slow, verify := r.seeded("slow")
	r.disk("sibling")
	r.disk("other")
	reached, proceed := make(chan struct{}), make(chan struct{})
	r.tap.once("NodeStageVolume", slow.id(), func(_ context.Context, forward func() error) error {
		close(reached)
		<-proceed
		return forward()
	})
	r.pod("app", `volumes: [{name: data, persistentVolumeClaim: {claimName: slow}},
  {name: sibling, persistentVolumeClaim: {claimName: sibling}}]`)
	r.await(reached)
	other := r.podWith("other", "other")
	r.mounted("other")
	r.delete(other)
	r.gone(other)
	r.eventually("the pod's other volume is mounted", func() error {
		volumes := r.fetch().Pods[0].Volumes
		return expect(volumes[0].State == status.Uncertain && volumes[1].State == status.Mounted, "%+v", volumes)
	})
	r.stuck("app", "data", "waiting for the stage step to finish")
	close(proceed)
	verify("app")
	r.finish()
}

func TestACallWithNoAnswerIsRepeated(t *testing.T) {
	r := newRig(t).withDriver().start("--csi-timeout", "1s")
	disk, verify := r.seeded("data")
	r.tap.once("NodePublishVolume", disk.id(), func(ctx context.Context, forward func() error) error {
		_ = forward()
		<-ctx.Done()
		return ctx.Err()
	})
	r.podWith("app", "data")
	verify("app")
	r.event("app", "FailedMount", "DeadlineExceeded")
	r.finish()
}

func TestAVolumeThatLostItsStagingIsStagedAgain(t *testing.T) {
	r := newRig(t).withDriver().start()
	_, verify := r.seeded("data")
	r.podWith("first", "data")
	verify("first")
	r.unmountAll(filepath.Join(r.state, "staging"))
	r.podWith("second", "data")
	verify("second")
	r.finish()
}

func TestAFullDiskStopsNewMountsAndNothingElse(t *testing.T) {
	r := newRig(t).withDriver()
	must.Do(r, os.Mkdir(r.state, 0o755))
	must.Do(r, unix.Mount("tmpfs", r.state, "tmpfs", 0, "size=256k,mode=755"))
	r.start()
	stop := r.bystander()
	disk, verify := r.seeded("data")
	r.disk("leaving")
	leaving := r.podWith("leaving", "leaving")
	r.mounted("leaving")
	filler, err := os.Create(filepath.Join(r.state, "filler"))
	must.Do(r, err)
	fill := func() {
		_, err := filler.Write(make([]byte, 1<<20))
		r.check(errors.Is(err, syscall.ENOSPC), "filling the disk: %v", err)
	}

	fill()
	r.agent.Kill()
	r.start()
	r.delete(leaving)
	r.gone(leaving)
	fill()
	stages := r.tap.count("NodeStageVolume", disk.id())
	r.podWith("app", "data")
	r.event("app", "FailedMount", "no space left on device")
	r.check(r.tap.count("NodeStageVolume", disk.id()) == stages, "a volume was staged with no record of it")

	must.Do(r, errors.Join(filler.Close(), os.Remove(filler.Name())))
	verify("app")
	stop()
	r.finish()
}

func TestATruncatedStateFileIsReportedAndDeletesNothing(t *testing.T) {
	r := newRig(t).withDriver().start()
	r.disk("kept")
	r.disk("deleted")
	r.pod("kept", claimAndScratch, "kept")
	pod := r.pod("deleted", claimAndScratch, "deleted")
	checks := map[string]func(string){}
	for _, volume := range slices.Concat(r.mounted("kept").Volumes, r.mounted("deleted").Volumes) {
		checks[filepath.Join(volume.Path, "file")] = r.fill(filepath.Join(volume.Path, "file"))
	}
	r.agent.Kill()
	r.delete(pod, now)
	files, err := filepath.Glob(filepath.Join(r.state, "records", "*"))
	must.Do(r, err)
	header := filepath.Join(r.state, "state.json")
	whole := map[string][]byte{}
	for _, file := range append(files, header) {
		whole[file], err = os.ReadFile(file)
		must.Do(r, errors.Join(err, os.Truncate(file, 20)))
	}

	refused := testenv.StartCommand(t, r.agentCommand())
	r.check(refused.Wait() != nil && strings.Contains(refused.Output(), header+" is damaged"), "the agent said: %s", refused.Output())
	must.Do(r, os.Remove(header))
	r.start().ready()
	r.stuck("deleted", "data", "is damaged: unexpected end of JSON input")
	r.stuck("deleted", "scratch", "is damaged")
	r.mounted("kept")
	r.check(len(r.fetch().Problems) == 2, "the records of the pod that stayed should be written anew: %q", r.fetch().Problems)
	for path, verify := range checks {
		verify(path)
	}

	r.agent.Kill()
	for _, file := range files {
		if strings.Contains(file, string(pod.UID)) {
			must.Do(r, os.WriteFile(file, whole[file], 0o600))
		}
	}
	r.start().finish()
}

func TestVolumesStayWhileTheWorkloadHoldsThem(t *testing.T) {
	r := newRig(t).withDriver().start()
	_, verify := r.seeded("data")
	pod := r.pod("app", claimAndScratch, "data")
	verify("app")
	inScratch := r.fill(r.at("app", "scratch", "file"))
	lock, err := os.Open(r.at("app"))
	must.Do(r, errors.Join(err, unix.Flock(int(lock.Fd()), unix.LOCK_SH)))
	open, err := os.OpenFile(r.at("app", "data", "log"), os.O_CREATE|os.O_WRONLY, 0o644)
	must.Do(r, err)

	r.delete(pod)
	r.stuck("app", "data", "workload is still running")
	r.stuck("app", "scratch", "workload is still running")
	inScratch(r.at("app", "scratch", "file"))

	must.Do(r, lock.Close())
	r.event("app", "FailedUnmount", "busy")
	_, err = open.WriteString("still here")
	must.Do(r, errors.Join(err, open.Sync()))
	r.check(r.exists(pod), "the pod was removed while its volume was busy")
	must.Do(r, open.Close())
	r.finish()
	r.podWith("heir", "data")
	verify("heir")
	r.holds(r.at("heir", "data", "log"), "still here")
	r.finish()
}

func TestAFinalPhaseReleasesTheVolumesAndStands(t *testing.T) {
	r := newRig(t, anyUser).start()
	pod := r.pod("job", `volumes: [{name: data, emptyDir: {}}]`)
	r.mounted("job")
	r.patchStatus(pod, `{"phase":"Succeeded"}`)
	r.eventually("the volumes are released", r.leaks)
	r.agent.Kill()
	r.start().ready()

	tracked := r.podOf("tracked", `volumes: [{name: data, emptyDir: {}}]`)
	tracked.Finalizers = []string{"batch.kubernetes.io/job-tracking"}
	r.create(tracked)
	r.mounted("tracked")
	r.delete(tracked)
	r.eventually("a deleted pod that a Job tracks has failed", func() error {
		r.get(tracked)
		return expect(tracked.Status.Phase == corev1.PodFailed, "%+v", tracked.Status)
	})
	r.get(pod)
	r.check(pod.Status.Phase == corev1.PodSucceeded, "the phase became %s", pod.Status.Phase)
	r.patch(tracked, `{"metadata":{"finalizers":null}}`)
	r.finish()
}
