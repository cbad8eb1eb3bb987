//go:build linux

package setup

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	corev1 "k8s.io/api/core/v1"
	mount "k8s.io/mount-utils"
	"k8s.io/utils/exec"

	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/node/engine"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// stageLocal binds a local volume's directory, or mounts its device. A device is formatted only if
// blkid finds neither a filesystem nor a partition table on it.
func (h *Host) stageLocal(want *podvolumes.Want) error {
	staging := h.Staging(want.Mount)
	if _, mounted, err := mounts.At(staging); mounted || err != nil {
		return err
	}
	device, err := h.openHostPath(want.Path, corev1.HostPathBlockDev)
	if err != nil {
		return h.attachHostPath(want, corev1.HostPathDirectory, staging, false)
	}
	defer func() { _ = device.Close() }()
	path, err := os.Readlink(fmt.Sprintf("/proc/self/fd/%d", device.Fd()))
	if err != nil {
		return err
	}
	if !h.root {
		return fmt.Errorf("only root can mount the device %s", path)
	}
	fsType := cmp.Or(want.FSType, "ext4")
	if filepath.Base(fsType) != fsType {
		return fmt.Errorf("%q is not a type of filesystem", fsType)
	}
	if err := checkBlank(path); err != nil {
		return err
	}
	if err := os.MkdirAll(staging, 0o700); err != nil {
		return err
	}
	return mount.NewSafeFormatAndMount(mount.NewWithoutSystemd(""), exec.New()).FormatAndMount(path, staging, fsType, want.MountOptions)
}

// checkBlank refuses a device that blkid does not recognise and that has been written to all the same:
// that may be a database's raw data, or a filesystem that has lost its superblock.
func checkBlank(path string) error {
	format, err := mount.NewSafeFormatAndMount(nil, exec.New()).GetDiskFormat(path)
	if format != "" || err != nil {
		return err
	}
	device, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = device.Close() }()
	start := make([]byte, 1<<20)
	n, err := io.ReadFull(device, start)
	if err != nil && !errors.Is(err, io.ErrUnexpectedEOF) {
		return err
	}
	if slices.Max(start[:n]) != 0 {
		return fmt.Errorf("%s has no filesystem but is not blank, so it is not formatted: run mkfs on it if its content can go", path)
	}
	return nil
}

func (h *Host) publishLocal(want *podvolumes.Want) error {
	target := h.Target(want.Mount)
	if want.Block {
		return h.attachHostPath(want, corev1.HostPathBlockDev, target, want.ReadOnly)
	}
	staging := h.Staging(want.Mount)
	// Binding the bare directory would send the pod's data to the wrong disk.
	if _, mounted, err := mounts.At(staging); h.root && !mounted {
		return cmp.Or(err, fmt.Errorf("%s was unmounted behind the agent's back; %w", staging, engine.ErrNotStaged))
	}
	source, err := place{staging, "."}.open()
	if err != nil {
		return err
	}
	defer func() { _ = source.Close() }()
	if err := h.attach(source, target, want.ReadOnly, nil); err != nil {
		return err
	}
	return h.applyFSGroup(want)
}
