//go:build linux

package setup

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/keylock"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// A pod's stable link stays until its last mount has gone, because a workload that holds a mount goes on opening
// files by that path. But an unmount bares the mount point for a moment, and a write that came through the link
// then would land on the host's disk. So if nothing is using the pod's mounts, the link is hidden for that moment.

// teardowns holds the pods that have begun to lose their mounts.
type teardowns struct {
	locks keylock.Set[types.UID]
	// pods maps a UID to its *teardown, which belongs to whoever has the pod's lock.
	pods sync.Map
}

type teardown struct {
	underWay int
	// failed is set once an unmount has failed. Its cause may be a user that Busy cannot see.
	failed bool
}

func (t *teardowns) with(pod types.UID, use func(*teardown) error) error {
	// The lock is held for a few system calls, and the link must be put right even when the agent is stopping.
	done, err := t.locks.Take(context.Background(), pod)
	if err != nil {
		return err
	}
	defer done()
	state, _ := t.pods.LoadOrStore(pod, &teardown{})
	return use(state.(*teardown))
}

// keepingLink runs a step that unmounts a volume, and looks after the pod's stable link around it.
func (h *Host) keepingLink(m podvolumes.Mount, unmount func() error) (err error) {
	err = h.teardowns.with(m.Pod, func(t *teardown) error {
		// The other unmounts of the pod would pass for users of its mounts.
		if t.underWay == 0 && !t.failed {
			points, err := h.mountsOf(m.Pod)
			if err != nil {
				return err
			}
			if !slices.ContainsFunc(points, lastinglyBusy) {
				h.HideName(m.Pod, m.Namespace, m.PodName)
			}
		}
		t.underWay++
		return nil
	})
	if err != nil {
		return err
	}
	defer func() {
		failed := err != nil
		err = errors.Join(err, h.teardowns.with(m.Pod, func(t *teardown) error {
			t.underWay--
			t.failed = t.failed || failed
			if t.underWay > 0 && !failed {
				return nil
			}
			return h.settleLink(m)
		}))
	}()
	return unmount()
}

func (h *Host) settleLink(m podvolumes.Mount) error {
	points, err := h.mountsOf(m.Pod)
	if err == nil && len(points) == 0 {
		return h.Unname(m.Pod, m.Namespace, m.PodName)
	}
	return errors.Join(err, h.ShowName(m.Pod, m.Namespace, m.PodName))
}

// RemovePod removes a pod's directory, provided that nothing is left in it.
func (h *Host) RemovePod(pod types.UID, namespace, name string) error {
	h.teardowns.pods.Delete(pod)
	return h.Dir.RemovePod(pod, namespace, name)
}

// lastinglyBusy overlooks a user that only passes through, such as a scrape of the volume's size.
func lastinglyBusy(path string) bool {
	for pause := time.Millisecond; mounts.Busy(path); pause *= 2 {
		if pause > 16*time.Millisecond {
			return true
		}
		time.Sleep(pause)
	}
	return false
}

// mountsOf returns the mount points in a pod's directory.
func (h *Host) mountsOf(pod types.UID) (points []string, _ error) {
	entries, err := os.ReadDir(h.Volumes(pod))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		path := filepath.Join(h.Volumes(pod), entry.Name())
		_, mounted, failure := mounts.At(path)
		if mounted {
			points = append(points, path)
		}
		err = errors.Join(err, failure)
	}
	return points, err
}
