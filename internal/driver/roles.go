//go:build linux || darwin

package driver

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/store"
)

// arrivalWait is how long staging waits for a volume's last pass. The kubelet would wait longer between two tries.
const arrivalWait = 20 * time.Second

// requireLive fails for a volume that may not be used, since another copy is the one that counts.
func requireLive(v *store.Entry) error {
	switch v.Role {
	case store.Live:
		return nil
	case store.Incoming:
		return status.Errorf(codes.Unavailable, "volume %s is being moved here, and waits for its last pods to stop", v.ID)
	case store.Standby:
		return status.Errorf(codes.FailedPrecondition, "volume %s is a standby copy", v.ID)
	case store.MovedAway:
		return status.Errorf(codes.FailedPrecondition, "volume %s has moved away, as %s", v.ID, v.MovedTo)
	}
	return status.Errorf(codes.FailedPrecondition, "volume %s is stale: its standby copy %s has taken its place", v.ID, v.MovedTo)
}

// refuseCopy fails for a volume whose data may not be whole. One that has been live can still be read.
func refuseCopy(v *store.Entry) error {
	if v.Role.IsCopy() {
		return requireLive(v)
	}
	return nil
}

// lockSource locks an entry that is to be read, and returns it as it is now if it passes the check.
func (s *service) lockSource(ctx context.Context, key store.Source, check func(*store.Entry) error) (*store.Entry, func(), error) {
	unlock, err := s.locks.Take(ctx, key)
	if err != nil {
		return nil, nil, err
	}
	e, err := s.pools.get(key.Kind, key.ID)
	if err == nil {
		err = check(e)
	}
	if err != nil {
		unlock()
		return nil, nil, err
	}
	return e, unlock, nil
}

// awaitArrival returns once an incoming volume is live, or has been waited for long enough.
func (s *service) awaitArrival(ctx context.Context, id string) {
	r := s.receptions.get(id)
	if r == nil {
		return
	}
	if v, err := s.pools.get(store.Volume, id); err != nil || v.Role != store.Incoming {
		return
	}
	select {
	case <-r.over:
	case <-time.After(arrivalWait):
	case <-ctx.Done():
	case <-s.life.Done():
	}
}

// changeVolume saves a change to a volume's record, unless change fails.
func (s *service) changeVolume(ctx context.Context, id string, change func(*store.Entry) error) error {
	return s.withEntry(ctx, store.Volume, id, func(v *store.Entry) error {
		if err := change(v); err != nil {
			return err
		}
		return s.pools.of(v).Save(v)
	})
}

// dropCopy deletes a copy unless it is live, or has been.
func (s *service) dropCopy(ctx context.Context, id string) (control.Transfer, error) {
	state := control.Transfer{Phase: control.Abandoned}
	err := s.withEntry(ctx, store.Volume, id, func(v *store.Entry) error {
		if !v.Role.IsCopy() {
			state = control.Transfer{Phase: control.Live, Size: v.Size}
			return nil
		}
		return s.delete(v)
	})
	if errors.Is(err, store.ErrNotFound) {
		err = nil
	}
	return state, err
}

func checkCopyID(id string) error {
	if store.IDFor(id) != id {
		return invalid("%.120q is not the ID of a copy", id)
	}
	return nil
}
