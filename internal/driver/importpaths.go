//go:build linux || darwin

package driver

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// importPaths say which of the host's directories may be imported.
type importPaths struct {
	// root is where the driver sees the host's /. Empty means that nothing may be.
	root string
	// within are the host's directories that imports must lie in. None means any.
	within []string
}

// open opens a directory by its path on the host. Below the allowed directory it follows no symlink, which a pod may have made.
func (p importPaths) open(path string, all *pools) (*os.File, error) {
	path, err := cleanPath("the directory to import", path)
	if err != nil {
		return nil, err
	}
	top, rest, err := p.split(path)
	if err != nil {
		return nil, err
	}
	refuse := func(format string, args ...any) error {
		return status.Errorf(codes.FailedPrecondition, "cannot import %q: %s", path, fmt.Sprintf(format, args...))
	}
	top, err = securejoin.SecureJoin(p.root, top)
	if err != nil {
		return nil, refuse("%v", err)
	}
	dir, err := os.OpenFile(top, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, refuse("%v", err)
	}
	for name := range strings.SplitSeq(rest, "/") {
		fd, err := unix.Openat(int(dir.Fd()), name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		_ = dir.Close()
		if errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENOTDIR) {
			return nil, refuse("%q is a symlink, or not a directory", name)
		}
		if err != nil {
			return nil, refuse("%q: %v", name, err)
		}
		dir = os.NewFile(uintptr(fd), filepath.Join(dir.Name(), name))
	}
	for _, pool := range all.open {
		if lies(pool.Root, dir.Name()) || lies(dir.Name(), pool.Root) {
			return nil, errors.Join(refuse("it overlaps the pool %s, which holds other claims' volumes", pool.Pool), dir.Close())
		}
	}
	return dir, nil
}

// split parts a path into the allowed directory that it lies in, and the rest.
func (p importPaths) split(path string) (top, rest string, _ error) {
	if p.root == "" {
		return "", "", status.Error(codes.FailedPrecondition, "this driver imports nothing, since it has no --import-root")
	}
	within := p.within
	if len(within) == 0 {
		within = []string{"/"}
	}
	for _, top := range within {
		if rest, err := filepath.Rel(top, path); err == nil && filepath.IsLocal(rest) {
			return top, rest, nil
		}
	}
	return "", "", status.Errorf(codes.FailedPrecondition,
		"cannot import %q: --import-path allows only %s", path, strings.Join(within, ", "))
}

// lies reports whether path is dir or lies in it, by whichever mount each is reached.
func lies(path, dir string) bool {
	outer, err := os.Stat(dir)
	if err != nil {
		return false
	}
	for {
		if inner, err := os.Stat(path); err == nil && os.SameFile(inner, outer) {
			return true
		}
		if path == filepath.Dir(path) {
			return false
		}
		path = filepath.Dir(path)
	}
}
