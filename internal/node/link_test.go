//go:build linux

package node_test

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/testkit/must"
)

// keepOpening writes to a file by its path, over and over, until the returned function is called or a write fails.
func keepOpening(ctx context.Context, path string) (stop func() error) {
	ctx, cancel := context.WithCancel(ctx)
	result := make(chan error, 1)
	go func() {
		for pace := time.Tick(time.Millisecond); ; <-pace {
			if err := os.WriteFile(path, []byte("alive"), 0o644); err != nil || ctx.Err() != nil {
				result <- err
				return
			}
		}
	}()
	return func() error {
		cancel()
		return <-result
	}
}

func TestTheStableLinkStaysWhileAMountIsBusy(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"csi", "local"} {
		t.Run(kind, func(t *testing.T) {
			r := newRig(t).withDriver().start()
			if kind == "csi" {
				r.disk("old")
			} else {
				must.Do(r, os.Mkdir(r.path("dir"), 0o755))
				r.bind("old", "local: {path: %s}\n%s", r.path("dir"), anyHost)
			}
			r.disk("new")
			const spec = `volumes: [{name: data, persistentVolumeClaim: {claimName: %s}}, {name: idle, emptyDir: {medium: Memory}}]`
			old := r.pod("app", spec, "old")
			r.mounted("app")
			verify := r.fill(r.at("app", "data", "file"))
			open := must.Get(os.Open(r.at("app", "data", "file")))(r)
			stop := keepOpening(r.Context(), r.at("app", "data", "log"))

			r.delete(old)
			r.stuck("app", "data", "busy")
			r.agent.Kill()
			r.start().ready()
			r.stuck("app", "data", "busy")

			r.delete(old, now)
			heir := r.pod("app", spec, "new")
			waitsForTheName := func(p status.Pod) bool {
				return p.UID == string(heir.UID) && !p.Mounted && strings.Contains(p.Reason, "still belongs to")
			}
			for range 2 {
				r.eventually("the new pod waits for the name", func() error {
					pods := r.fetch().Pods
					return expect(slices.ContainsFunc(pods, waitsForTheName), "%+v", pods)
				})
				verify(r.at("app", "data", "file"))
				r.agent.Kill()
				r.start()
			}

			must.Do(r, errors.Join(stop(), open.Close()))
			r.check(r.mounted("app").UID == string(heir.UID), "the name leads to the old pod")
			r.absent(r.at("app", "data", "file"))
			r.finish()
		})
	}
}

func TestTheStableLinkLeadsToNoBareMountPointAndOutlastsAFailedUnmount(t *testing.T) {
	r := newRig(t).withDriver().start()
	disk, verify := r.seeded("data")
	for _, fails := range []bool{false, true} {
		pod := r.podWith("app", "data")
		verify("app")
		reached, proceed := make(chan struct{}), make(chan struct{})
		pause := func(_ context.Context, forward func() error) error {
			close(reached)
			<-proceed
			return forward()
		}
		if fails {
			r.tap.once("NodeUnpublishVolume", disk.id(), func(context.Context, func() error) error {
				r.tap.once("NodeUnpublishVolume", disk.id(), pause)
				return errKilled
			})
		} else {
			r.tap.once("NodeUnpublishVolume", disk.id(), pause)
		}
		r.delete(pod)
		r.await(reached)
		if fails {
			_, err := os.Stat(r.at("app", "data", "file"))
			must.Do(r, err)
		} else {
			r.absent(r.at("app"))
		}
		close(proceed)
		r.finish()
	}
}
