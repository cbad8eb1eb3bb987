//go:build linux

package setup

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/node/engine"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// stageLocal binds a local volume's directory, or mounts its device.
func (h *Host) stageLocal(want *podvolumes.Want) error {
	staging := h.Staging(want.Mount)
	if _, mounted, err := mounts.At(staging); mounted || err != nil {
		return err
	}
	if device, err := h.openHostPath(want.Path, corev1.HostPathBlockDev); err == nil {
		defer func() { _ = device.Close() }()
		return h.stageDevice(want, device)
	}
	directory, err := h.openHostPath(want.Path, corev1.HostPathDirectory)
	if err != nil {
		return err
	}
	defer func() { _ = directory.Close() }()
	// Each pod's own mount has the restrictions.
	return h.attach(directory, staging, mounts.Options{})
}

// stageDevice mounts a device read-only for a pod that only reads, so that not even its superblock changes.
func (h *Host) stageDevice(want *podvolumes.Want, device *os.File) error {
	path, err := os.Readlink(openPath(device))
	if err != nil {
		return err
	}
	if !h.root {
		return fmt.Errorf("only root can mount the device %s", path)
	}
	list := want.MountOptions
	if want.ReadOnly {
		list = slices.Concat(list, []string{"ro"})
	}
	options, err := mounts.Parse(list)
	if err != nil {
		return err
	}
	staging := h.Staging(want.Mount)
	if err := mounts.PrepareDirectory(staging); err != nil {
		return err
	}
	return mounts.MountDisk(path, staging, cmp.Or(want.FSType, "ext4"), options)
}

func (h *Host) publishLocal(want *podvolumes.Want) error {
	if want.Block {
		return h.publishHostPath(want, corev1.HostPathBlockDev)
	}
	staging := h.Staging(want.Mount)
	// Binding the bare directory would send the pod's data to the wrong disk.
	_, mounted, err := mounts.At(staging)
	if h.root && !mounted {
		return cmp.Or(err, fmt.Errorf("%s was unmounted behind the agent's back; %w", staging, engine.ErrNotStaged))
	}
	if !want.ReadOnly && isDevice(want.Path) {
		// A pod that only reads may have staged it.
		options, err := mounts.Parse(want.MountOptions)
		if err != nil {
			return err
		}
		if err := mounts.MakeWritable(want.Path, staging, options); err != nil {
			return err
		}
	}
	source, err := place{staging, "."}.open()
	if err != nil {
		return err
	}
	defer func() { _ = source.Close() }()
	if err := h.publishFile(want, source); err != nil {
		return err
	}
	return h.applyFSGroup(want)
}

func isDevice(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().Type() == fs.ModeDevice
}
