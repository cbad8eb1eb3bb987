package mounts

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// WriteSysfs changes a setting under /sys. Where that is read-only, as on a node of kind, it goes through a mount of its own.
// Each network namespace has its own sysfs, so a pod's is writable whatever the node did to its own.
func WriteSysfs(path, value string) error {
	err := os.WriteFile(path, []byte(value), 0)
	if !errors.Is(err, unix.EROFS) {
		return err
	}
	root, failure := OpenDetached("sysfs", "sysfs")
	if failure != nil {
		return fmt.Errorf("%w, and no other sysfs can be mounted: %w", err, failure)
	}
	defer func() { _ = unix.Close(root) }()
	fd, err := unix.Openat(root, strings.TrimPrefix(path, "/sys/"), unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: path, Err: err}
	}
	file := os.NewFile(uintptr(fd), path)
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}
