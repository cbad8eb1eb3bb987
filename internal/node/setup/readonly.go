//go:build linux

package setup

import (
	"fmt"
	"io/fs"
	"os"

	"github.com/stowage/stowage/internal/host/loop"
	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// sealed returns the options of a bind mount, with those that stop writes if it is read-only. A device's node
// takes writes even on a read-only mount, so the nodes in it cannot be opened at all.
func sealed(options []string, readOnly bool) mounts.Options {
	if readOnly {
		return mounts.Restrictions(options, []string{"ro", "nodev"})
	}
	return mounts.Restrictions(options)
}

// publishFile shows a file, directory or device of the host in the pod's directory.
func (h *Host) publishFile(want *podvolumes.Want, source *os.File) error {
	target := h.Target(want.Mount)
	info, err := source.Stat()
	switch {
	case err != nil:
		return err
	case !want.ReadOnly || !h.root || info.Mode()&fs.ModeDevice == 0:
		return h.attach(source, target, sealed(want.MountOptions, want.ReadOnly))
	case info.Mode()&fs.ModeCharDevice != 0:
		// Linux has no way to let a character device be read and not written.
		return h.attach(source, target, mounts.Restrictions(want.MountOptions, []string{"ro"}))
	}
	if _, mounted, err := mounts.At(target); mounted || err != nil {
		return err
	}
	view, err := loop.OpenView(h.View(want.Mount), openPath(source))
	if err != nil {
		return fmt.Errorf("%s: %w", source.Name(), err)
	}
	node, err := place{view.Path(), "."}.open()
	if err != nil {
		return err
	}
	defer func() { _ = node.Close() }()
	return h.attach(node, target, mounts.Options{})
}

// sealCSI holds a driver to its word that a volume is read-only. Many only bind a device's node read-only,
// and leave the mounts below a directory as they are.
func (h *Host) sealCSI(want *podvolumes.Want) error {
	if !want.ReadOnly || !h.root {
		return nil
	}
	target := h.Target(want.Mount)
	_, mounted, err := mounts.At(target)
	if mounted && !want.Block {
		return mounts.Restrict(target, sealed(nil, true))
	}
	if err != nil {
		return err
	}
	writable, err := mounts.TakesWrites(target)
	if writable && err == nil {
		return fmt.Errorf("the volume is read-only, but driver %s published it so that it takes writes", want.Driver)
	}
	return err
}
