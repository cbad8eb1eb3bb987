//go:build linux

// Package setup sets volumes up on this machine and takes them down again. It decides nothing about
// when. Every step can be repeated, whichever of its system calls was the last before a kill.
//
// An agent that is not root cannot mount. It uses symbolic links and plain directories instead, so
// read-only, sizes and ownership are not enforced.
package setup

import (
	"context"
	"errors"
	"fmt"
	"os"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/host/loop"
	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/host/remove"
	"github.com/stowage/stowage/internal/node/statedir"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// Drivers finds a connected CSI driver by name, or returns nil.
type Drivers interface {
	Driver(name string) *csiclient.Driver
}

// Cluster is what the steps need from the API server.
type Cluster interface {
	ReadSecret(context.Context, *corev1.SecretReference) (map[string]string, error)
	// Expand calls grow if the claim is ready for it, and keeps the claim's status true.
	Expand(ctx context.Context, want *podvolumes.Want, grow func(bytes int64) error) error
}

// Host is the machine that the agent runs on.
type Host struct {
	*statedir.Dir
	drivers Drivers
	cluster Cluster
	allowed Allowed
	root    bool

	teardowns teardowns
}

// New returns the host of a state directory.
func New(dir *statedir.Dir, drivers Drivers, cluster Cluster, allowed Allowed) *Host {
	return &Host{Dir: dir, drivers: drivers, cluster: cluster, allowed: allowed, root: os.Geteuid() == 0}
}

// Stage prepares a volume once for all the pods of the node.
func (h *Host) Stage(ctx context.Context, want *podvolumes.Want) error {
	if want.Kind == podvolumes.CSI {
		return h.stageCSI(ctx, want)
	}
	return h.stageLocal(want)
}

// Publish makes a volume and its subpaths usable in its pod's directory.
func (h *Host) Publish(ctx context.Context, want *podvolumes.Want) (err error) {
	switch want.Kind {
	case podvolumes.CSI:
		err = h.publishCSI(ctx, want)
	case podvolumes.HostPath:
		err = h.publishHostPath(want, want.PathType)
	case podvolumes.Local:
		err = h.publishLocal(want)
	case podvolumes.EmptyDir:
		err = h.publishScratch(want, 0o777)
	default:
		err = h.publishScratch(want, 0o755)
		if err == nil {
			err = h.Refresh(want)
		}
	}
	if err != nil {
		return err
	}
	for _, sub := range want.SubPaths {
		if err := h.publishSubPath(want.Mount, sub); err != nil {
			return fmt.Errorf("subPath %q of container %s: %w", sub.Path, sub.Container, err)
		}
	}
	return h.MarkMounted(want.Mount)
}

// Unpublish removes a volume from its pod's directory. Only a volume that lives and dies with its pod
// loses its content.
func (h *Host) Unpublish(ctx context.Context, m podvolumes.Mount) error {
	if err := h.UnmarkMounted(m); err != nil {
		return err
	}
	return h.nameHolders(m, h.keepingLink(m, func() error { return h.unpublish(ctx, m) }))
}

func (h *Host) unpublish(ctx context.Context, m podvolumes.Mount) error {
	for _, sub := range m.SubPaths {
		if err := detach(h.SubPathTarget(m, sub)); err != nil {
			return err
		}
	}
	target := h.Target(m)
	switch {
	case m.Kind == podvolumes.CSI:
		return h.unpublishCSI(ctx, m)
	case m.Kind == podvolumes.EmptyDir || m.Kind.HoldsFiles():
		if err := mounts.UnmountAll(target); err != nil {
			return err
		}
		return remove.Tree(target)
	}
	if err := detach(target); err != nil {
		return err
	}
	return loop.CloseView(h.View(m))
}

// Unstage undoes Stage.
func (h *Host) Unstage(ctx context.Context, m podvolumes.Mount) error {
	if m.Kind == podvolumes.CSI {
		return h.nameHolders(m, h.unstageCSI(ctx, m))
	}
	return h.nameHolders(m, detach(h.Staging(m)))
}

// inMemory reports whether a volume is a tmpfs, which keeps secrets off the disk.
func (h *Host) inMemory(m podvolumes.Mount) bool { return h.root && (m.Memory || m.Kind.HoldsFiles()) }

func (h *Host) publishScratch(want *podvolumes.Want, mode os.FileMode) error {
	target := h.Target(want.Mount)
	if err := os.Mkdir(target, 0o700); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	_, mounted, err := mounts.At(target)
	if err == nil && !mounted && h.inMemory(want.Mount) {
		err = mounts.Memory(target, want.SizeLimit)
	}
	if err != nil {
		return err
	}
	if h.root && want.FSGroup != nil {
		if err := os.Chown(target, -1, int(*want.FSGroup)); err != nil {
			return err
		}
		mode |= os.ModeSetgid
	}
	return os.Chmod(target, mode)
}
