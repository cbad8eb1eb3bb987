//go:build linux

package image

import (
	"context"
	"errors"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/host/loop"
)

// noLostAndFound is an e2fsck.conf that lets a filesystem do without lost+found, as ours do. e2fsck would make
// it, and where no inode or block is free it would then declare a sound filesystem damaged.
const noLostAndFound = `[problems]
0x030004 = {
	force_no = true
	no_ok = true
}
`

// checkExt4 makes the repairs that are safe without a person. Unless it is thorough, it trusts a filesystem that is marked clean.
func checkExt4(d loop.Device, thorough bool) error {
	// e2fsck takes its settings only from a regular file.
	fd, err := unix.MemfdCreate("e2fsck.conf", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	settings := os.NewFile(uintptr(fd), "e2fsck.conf")
	defer func() { _ = settings.Close() }()
	if _, err := settings.WriteString(noLostAndFound); err != nil {
		return err
	}
	flags := "-p"
	if thorough {
		flags = "-fp"
	}
	err = runWith(context.Background(), func(cmd *exec.Cmd) {
		cmd.ExtraFiles, cmd.Env = []*os.File{settings}, append(cmd.Environ(), "E2FSCK_CONFIG=/proc/self/fd/3")
	}, "e2fsck", flags, d.Path())
	// Statuses 1 and 2 mean that it repaired something.
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() > 0 && exit.ExitCode() <= 3 {
		return nil
	}
	return err
}
