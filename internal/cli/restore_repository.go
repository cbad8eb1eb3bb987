//go:build linux || darwin

package cli

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/driver/backup"
	"github.com/stowage/stowage/internal/restore"
)

// readBackups returns what a repository holds. Damaged says which descriptions it could not read.
func readBackups(ctx context.Context, url string) (backups []restore.Backup, damaged, _ error) {
	flags := repositoryFlags{url: url}
	err := flags.open(ctx, func(r *backup.Repository) error {
		all, unread, err := r.List(ctx)
		for _, b := range all {
			backups = append(backups, restore.Backup{
				ID: b.ID, Time: b.Time, Claim: types.NamespacedName{Namespace: b.Namespace, Name: b.Claim},
				Spec: b.Spec, Size: b.Shape.Size, Block: b.Shape.Block,
			})
		}
		damaged = errors.Join(unread...)
		return err
	})
	return backups, damaged, err
}
