//go:build linux || darwin

package driver

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/stowage/stowage/internal/driver/store"
)

// guardInterval is how often Guard looks for a freeze with no driver.
const guardInterval = time.Second

// Guard thaws what the driver of these stores leaves frozen when it is killed with all of its processes, as it is with
// its container. It runs until ctx ends, and belongs in another container or service.
func Guard(ctx context.Context, stores []string, healthAddress string) error {
	group, ctx := errgroup.WithContext(ctx)
	if err := serveHealth(ctx, group, healthAddress, nil); err != nil {
		return err
	}
	for {
		for _, dir := range stores {
			if err := thawOrphans(dir); err != nil && !errors.Is(err, store.ErrLocked) {
				slog.Error("a volume may still be frozen", "store", dir, "error", err)
			}
		}
		select {
		case <-time.After(guardInterval):
		case <-ctx.Done():
			return group.Wait()
		}
	}
}

func thawOrphans(dir string) error {
	view, err := store.Inspect(dir)
	if err != nil {
		// The driver has yet to make the store, or says itself what is wrong with it.
		return nil
	}
	frozen, err := view.Frozen()
	if errors.Is(err, fs.ErrNotExist) {
		// A new store has its header before its directories.
		return nil
	}
	if err != nil || len(frozen) == 0 {
		return err
	}
	if err := imageSupport(); err != nil {
		return err
	}
	return view.WhileStopped(func(st *store.Store) (err error) {
		for _, v := range frozen {
			slog.Warn("thawing a volume that a killed driver left frozen", "volume", v.ID)
			err = errors.Join(err, doing("thaw", v, newBackends(st, false)[store.ImageBackend].Thaw(v)))
		}
		return err
	})
}
