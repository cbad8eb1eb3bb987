//go:build linux || darwin

package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/remove"
)

// A rollback copies a snapshot to a draft beside the volume, and then exchanges the two directories. The draft's record
// gets the rollback's ID once it is whole, and brings that along. So the volume itself says whether it was rolled back.

const (
	// rollbackWait is how long a call waits for the copy before it reports progress.
	rollbackWait = time.Second
	// rollbackLease is how long a volume waits for a rollback that nobody asks after. Without an end,
	// a controller that died would have it rolled back whenever its pod next restarts.
	rollbackLease = 5 * time.Minute
)

// awaited returns the ID of the rollback that a volume waits for, if any.
func awaited(v *store.Entry) string {
	if time.Now().After(v.AwaitedUntil) {
		return ""
	}
	return v.AwaitedRollback
}

func rollbackDraft(id string) string {
	return store.DraftName(string(control.ForRollback), store.IDFor(id))
}

func (s *service) rollBack(ctx context.Context, r control.Rollback) (control.RollbackStatus, error) {
	if err := checkName(r.ID); err != nil {
		return control.RollbackStatus{}, err
	}
	switch r.Step {
	case control.Abandon:
		return s.abandonRollback(ctx, r)
	case control.Prepare, control.Swap, control.SwapWhenFree:
	default:
		return control.RollbackStatus{}, invalid("unknown step %.40q", r.Step)
	}
	s.jobs.want(rollbackDraft(r.ID))
	state, err := s.prepareRollback(ctx, r)
	if err == nil && state.Phase == control.Prepared && r.Step != control.Prepare {
		err = s.withEntry(ctx, store.Volume, r.Volume, func(v *store.Entry) (err error) {
			state, err = s.finishRollback(v, r)
			return doing("roll back", v, err)
		})
	}
	if err == nil && state.Phase == control.Done {
		err = s.dropDraft(ctx, rollbackDraft(r.ID))
	}
	return state, err
}

// rollbackPhase reads from the store whether a rollback is Done, Prepared or neither.
func (s *service) rollbackPhase(r control.Rollback) (control.Phase, *store.Entry, error) {
	v, err := s.pools.get(store.Volume, r.Volume)
	if err != nil {
		return "", nil, err
	}
	if _, err := s.wholeDraft(v, r.ID); err == nil {
		return control.Prepared, v, nil
	}
	// Reading the volume last means that a swap meanwhile is seen.
	if v, err = s.pools.get(store.Volume, r.Volume); err == nil && v.RolledBack == r.ID {
		return control.Done, v, nil
	}
	return control.Copying, v, err
}

func (s *service) wholeDraft(v *store.Entry, id string) (*store.Entry, error) {
	draft, err := s.pools.of(v).Draft(rollbackDraft(id), store.Volume)
	if err == nil && (draft.RolledBack != id || draft.ID != v.ID) {
		return nil, fmt.Errorf("the copy for rollback %q: %w", id, store.ErrNotFound)
	}
	return draft, err
}

func (s *service) prepareRollback(ctx context.Context, r control.Rollback) (control.RollbackStatus, error) {
	phase, v, err := s.rollbackPhase(r)
	if err != nil || phase != control.Copying {
		return control.RollbackStatus{Phase: phase}, err
	}
	// Finding a backup takes requests, which a report of progress can do without.
	if j := s.jobs.get(rollbackDraft(r.ID)); j != nil {
		return s.awaitRollbackCopy(ctx, j)
	}
	snapshot, err := s.findSource(ctx, store.Source{Kind: store.Snapshot, ID: r.Snapshot}, v.Claim)
	if err == nil {
		err = cmp.Or(requireLive(v), checkRollback(v, snapshot))
	}
	if err != nil {
		return control.RollbackStatus{}, err
	}
	in := s.pools.of(v)
	j := s.startCopy(copyPlan{
		purpose: control.ForRollback, name: r.ID, from: snapshot, pool: in, kind: store.Volume,
		record: store.Record{
			Name: v.Name, Claim: v.Claim, Backend: v.Backend, Size: v.Size, Thin: v.Thin, Block: v.Block, Filesystem: v.Filesystem,
			Source: snapshot.Key(),
		},
		made: func() (bool, error) {
			phase, _, err := s.rollbackPhase(r)
			return phase != control.Copying, err
		},
		finish: func(draft *store.Entry) error {
			draft.RolledBack = r.ID
			return in.Save(draft)
		},
	})
	return s.awaitRollbackCopy(ctx, j)
}

func (s *service) awaitRollbackCopy(ctx context.Context, j *job) (control.RollbackStatus, error) {
	brief, cancel := context.WithTimeout(ctx, rollbackWait)
	defer cancel()
	err := s.jobs.wait(brief, j)
	if errors.Is(err, context.DeadlineExceeded) {
		return control.RollbackStatus{Phase: control.Copying, DoneBytes: j.done.Load(), TotalBytes: j.total.Load()}, nil
	}
	return control.RollbackStatus{Phase: control.Prepared}, err
}

// checkRollback decides whether a snapshot can take the place of a volume's data.
func checkRollback(v, snapshot *store.Entry) error {
	switch {
	case v.Inline:
		return invalid("volume %s is an inline volume of a pod", v.ID)
	case v.Backend != snapshot.Backend:
		return invalid("snapshot %s is of the %s back end, and volume %s of the %s back end",
			snapshot.ID, snapshot.Backend, v.ID, v.Backend)
	case accessOf(v.Record) != accessOf(snapshot.Record):
		return invalid("snapshot %s is %s, and volume %s is %s", snapshot.ID, accessOf(snapshot.Record), v.ID, accessOf(v.Record))
	case snapshot.Size > v.Size:
		return status.Errorf(codes.OutOfRange, "snapshot %s has %s, and volume %s only %s: grow the volume first",
			snapshot.ID, store.Bytes(snapshot.Size), v.ID, store.Bytes(v.Size))
	}
	return nil
}

// finishRollback swaps if it can. The caller holds the volume's lock.
func (s *service) finishRollback(v *store.Entry, r control.Rollback) (control.RollbackStatus, error) {
	switch {
	case v.RolledBack == r.ID:
		return control.RollbackStatus{Phase: control.Done}, nil
	case awaited(v) != "" && awaited(v) != r.ID:
		return control.RollbackStatus{Phase: control.InUse, Message: "another rollback of it comes first"}, nil
	case r.Step == control.SwapWhenFree && time.Until(v.AwaitedUntil) < rollbackLease/2:
		v.AwaitedRollback, v.AwaitedUntil = r.ID, time.Now().Add(rollbackLease).UTC()
		if err := s.pools.of(v).Save(v); err != nil {
			return control.RollbackStatus{}, err
		}
	}
	err := s.swap(v, r.ID, "")
	if errors.Is(err, store.ErrInUse) || errors.Is(err, remove.ErrMounted) {
		return control.RollbackStatus{Phase: control.InUse, Message: err.Error()}, nil
	}
	return control.RollbackStatus{Phase: control.Done}, err
}

// swap exchanges a volume that no pod has for a rollback's draft.
func (s *service) swap(v *store.Entry, id, staging string) error {
	in, b := s.pools.of(v), s.backendOf(v)
	draft, err := s.wholeDraft(v, id)
	if err = cmp.Or(err, requireLive(v), s.refusePublished(v), s.jobs.refuseRead(v)); err != nil {
		return err
	}
	if draft.Size < v.Size {
		if err := b.Grow(draft, v.Size); err != nil {
			return err
		}
		draft.Size = v.Size
	}
	if err := s.vacate(v, staging); err != nil {
		return err
	}
	s.letGo(v.ID)
	// A repeated CreateVolume must still recognise the volume.
	draft.Created, draft.Source, draft.Restage = v.Created, v.Source, true
	return in.Replace(v, draft)
}

// settleRollback does the swap that a volume waits for, before a new pod gets it.
func (s *service) settleRollback(v *store.Entry, staging string) error {
	id := awaited(v)
	if id == "" {
		return nil
	}
	if err := s.swap(v, id, staging); err != nil {
		return fmt.Errorf("it is about to be rolled back to a snapshot: %w", err)
	}
	return nil
}

func (s *service) abandonRollback(ctx context.Context, r control.Rollback) (control.RollbackStatus, error) {
	name := rollbackDraft(r.ID)
	if _, err := s.jobs.cancel(ctx, func(j *job) bool { return j.draftName() == name }); err != nil {
		return control.RollbackStatus{}, err
	}
	state := control.RollbackStatus{Phase: control.Abandoned}
	// The draft goes under the volume's lock, so that no swap takes half of it.
	err := s.withEntry(ctx, store.Volume, r.Volume, func(v *store.Entry) error {
		switch r.ID {
		case v.RolledBack:
			state.Phase = control.Done
		case v.AwaitedRollback:
			v.AwaitedRollback, v.AwaitedUntil = "", time.Time{}
			if err := s.pools.of(v).Save(v); err != nil {
				return err
			}
		}
		return s.dropDraft(ctx, name)
	})
	if errors.Is(err, store.ErrNotFound) {
		err = s.dropDraft(ctx, name)
	}
	return state, err
}
