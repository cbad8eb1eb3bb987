package programs

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/stowage/stowage/internal/host/remove"
)

// installPackage links path to its program in a conda-forge environment.
func (f Finder) installPackage(ctx context.Context, micromamba, version, path string) error {
	name := filepath.Base(path)
	pkg := "kubernetes-server"
	if name == "kubectl" {
		pkg = "kubernetes-client"
	}
	prefix := filepath.Join(f.Cache, pkg+"-"+version)
	complete := filepath.Join(prefix, "complete")
	if !installed(complete) {
		_, _ = fmt.Fprintf(f.Progress, "Installing %s %s from conda-forge into %s\n", pkg, version, f.Cache)
		if err := remove.Tree(prefix); err != nil {
			return err
		}
		create := exec.CommandContext(ctx, micromamba, "create", "--yes", "--quiet", "--prefix", prefix,
			"--override-channels", "--channel", "conda-forge", pkg+"="+version)
		if output, err := create.CombinedOutput(); err != nil {
			return fmt.Errorf("micromamba: %w: %s", err, bytes.TrimSpace(output))
		}
		if err := os.WriteFile(complete, nil, 0o644); err != nil {
			return err
		}
	}
	program := filepath.Join(prefix, "bin", name)
	if _, err := os.Stat(program); err != nil {
		return err
	}
	// A link may dangle from an environment that was deleted.
	if err := remove.Tree(path); err != nil {
		return err
	}
	return os.Symlink(program, path)
}
