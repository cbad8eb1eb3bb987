//go:build linux

package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/driver/backup"
	"github.com/stowage/stowage/internal/sandbox/chart"
)

// urlFile lies beside the repository's password and keys, which are a file each, as a mounted Secret gives them.
const urlFile = "url"

func (s *Sandbox) secretDir() string { return s.path(clusterDir, "backup") }

// repository returns the URL of the sandbox's backup repository, or "".
func (s *Sandbox) repository() (string, error) {
	url, err := os.ReadFile(filepath.Join(s.secretDir(), urlFile))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(url), err
}

// UseRepository opens a backup repository with the environment's password and keys, or makes it, and remembers all three.
// The nodes take it up at the next Start.
func (s *Sandbox) UseRepository(ctx context.Context, location backup.Location) error {
	if dir := location.Directory(); dir != "" {
		if err := s.makeOutside(dir); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(s.secretDir(), 0o700); err != nil {
		return err
	}
	repository, err := backup.Open(ctx, location, backup.Options{Work: s.secretDir(), Create: true})
	if err != nil {
		return err
	}
	if err := repository.Close(); err != nil {
		return err
	}
	for _, name := range []string{
		backup.PasswordSetting, backup.AccessKeySetting, backup.SecretKeySetting, backup.TokenSetting, backup.CASetting,
	} {
		value := []byte(os.Getenv(name))
		switch {
		case name != backup.PasswordSetting && location.Directory() != "":
			value = nil
		case name == backup.CASetting && len(value) > 0:
			value, err = os.ReadFile(string(value))
		}
		if err != nil {
			return err
		}
		if err := renameio.WriteFile(filepath.Join(s.secretDir(), name), value, 0o600); err != nil {
			return err
		}
	}
	return renameio.WriteFile(filepath.Join(s.secretDir(), urlFile), []byte(location.URL), 0o600)
}

// makeOutside makes a directory, unless a purge would delete it.
func (s *Sandbox) makeOutside(dir string) error {
	recorded, err := s.readMarker()
	if err != nil {
		return err
	}
	existing, rest := dir, ""
	resolved, err := realPath(existing)
	for errors.Is(err, fs.ErrNotExist) {
		existing, rest = filepath.Dir(existing), filepath.Join(filepath.Base(existing), rest)
		resolved, err = realPath(existing)
	}
	if err != nil {
		return err
	}
	resolved = filepath.Join(resolved, rest)
	for _, own := range slices.Concat(s.paths(marker{Version: formatVersion}.entries()), slices.Collect(maps.Values(recorded.Pools))) {
		if resolved == s.dir || strings.HasPrefix(resolved+"/", own+"/") {
			return fmt.Errorf("%s is the sandbox's own, and down --purge would delete the backups", dir)
		}
	}
	return os.MkdirAll(dir, 0o700)
}

// offerBackups leaves a class that exists as the user has it.
func offerBackups(ctx context.Context, api client.Client) error {
	if err := client.IgnoreAlreadyExists(api.Create(ctx, chart.BackupClass())); err != nil {
		return fmt.Errorf("install the class for backups: %w", err)
	}
	return nil
}
