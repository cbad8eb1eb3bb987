// Package programs finds the Kubernetes programs that the sandbox runs, and
// installs a pinned version of those that are absent.
package programs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/gofrs/flock"
)

// Version is the Kubernetes release that gets installed.
const Version = "1.34.3"

var release = regexp.MustCompile(`^v?(1\.\d+\.\d+)$`)

// Finder looks for a program on PATH, then in its cache, then installs it.
type Finder struct {
	// Cache is the directory that installed programs live in.
	Cache string
	// ReleaseURL is the root of the Kubernetes release downloads.
	ReleaseURL string
	// ControlPlane, if set, is the only source of the kube-* programs: a release such as 1.33.4, or their directory.
	ControlPlane string
	// Progress is told what is being installed.
	Progress io.Writer
}

// NewFinder returns a Finder over the user's cache directory. The variable
// STOWAGE_RELEASE_URL names a mirror of the release downloads, and STOWAGE_KUBERNETES another control plane.
func NewFinder(progress io.Writer) (Finder, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return Finder{}, fmt.Errorf("find the cache directory: %w", err)
	}
	return Finder{
		Cache:        filepath.Join(cache, "stowage"),
		ReleaseURL:   cmp.Or(os.Getenv("STOWAGE_RELEASE_URL"), "https://dl.k8s.io/release"),
		ControlPlane: os.Getenv("STOWAGE_KUBERNETES"),
		Progress:     progress,
	}, nil
}

// Find returns the path of a program of the Kubernetes release.
func (f Finder) Find(ctx context.Context, name string) (string, error) {
	if f.ControlPlane != "" && strings.HasPrefix(name, "kube-") {
		path, err := f.chosen(ctx, name)
		if err != nil {
			return "", fmt.Errorf("find %s for STOWAGE_KUBERNETES=%q: %w", name, f.ControlPlane, err)
		}
		return path, nil
	}
	if path, err := exec.LookPath(name); err == nil {
		return path, nil
	}
	path, err := f.cached(ctx, Version, name)
	if err != nil {
		return "", fmt.Errorf("%s is not on PATH, and version %s could not be installed: %w", name, Version, err)
	}
	return path, nil
}

func (f Finder) chosen(ctx context.Context, name string) (string, error) {
	if match := release.FindStringSubmatch(f.ControlPlane); match != nil {
		return f.cached(ctx, match[1], name)
	}
	if !filepath.IsAbs(f.ControlPlane) {
		return "", errors.New("give a release such as 1.33.4, or the absolute path of a directory")
	}
	return exec.LookPath(filepath.Join(f.ControlPlane, name))
}

func (f Finder) cached(ctx context.Context, version, name string) (string, error) {
	path := filepath.Join(f.Cache, "kubernetes-"+version, name)
	if installed(path) {
		return path, nil
	}
	return path, f.install(ctx, version, path)
}

// install makes path appear whole or not at all, so a file in the cache is
// always good to run.
func (f Finder) install(ctx context.Context, version, path string) (err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	lock := flock.New(filepath.Join(f.Cache, "lock"))
	if _, err := lock.TryLockContext(ctx, 100*time.Millisecond); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lock.Unlock()) }()
	if installed(path) {
		return nil
	}
	if micromamba, err := exec.LookPath("micromamba"); err == nil {
		return f.installPackage(ctx, micromamba, version, path)
	}
	return f.download(ctx, version, path)
}

func installed(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
