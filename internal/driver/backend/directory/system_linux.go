package directory

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/host/mounts"
)

func canBind() bool { return mounts.Permitted() }

func checkOptions(options []string) error {
	_, err := mounts.Parse(options)
	return err
}

func bind(tree, target string, options []string) error {
	parsed, err := mounts.Parse(options)
	if err != nil {
		return err
	}
	if err := mounts.PrepareDirectory(target); err != nil {
		return err
	}
	return mounts.Bind(tree, target, parsed)
}

func unbind(target string) error { return mounts.Unmount(target) }

func openNameless(dir string) (*os.File, error) {
	return os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
}
