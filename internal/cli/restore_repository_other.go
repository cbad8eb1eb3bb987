//go:build !linux && !darwin

package cli

import (
	"context"
	"errors"

	"github.com/stowage/stowage/internal/restore"
)

func readBackups(context.Context, string) (backups []restore.Backup, damaged, _ error) {
	return nil, nil, errors.New("--repository needs Linux or macOS")
}
