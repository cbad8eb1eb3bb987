//go:build linux || darwin

package driver

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/peer"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/keylock"
)

// reception lets one sender write one copy. It is a peer.Copy.
type reception struct {
	s *service
	// wanted never changes. Another request gets another reception.
	wanted control.Incoming
	lease  *time.Timer
	// over is closed when there is nothing more to wait for.
	over      chan struct{}
	closeOver func()

	// mu is taken before the volume's lock.
	mu      sync.RWMutex
	revoked bool
	session string
	sink    peer.Sink
}

// receptions are known by the ID of their copy. They are a peer.Receiver.
type receptions struct {
	// turns keeps the calls about one copy apart.
	turns  keylock.Set[string]
	mu     sync.Mutex
	byCopy map[string]*reception
}

func (rs *receptions) get(id string) *reception {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	return rs.byCopy[id]
}

func (rs *receptions) Expects(key string) bool {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	return slices.ContainsFunc(slices.Collect(maps.Values(rs.byCopy)), func(r *reception) bool { return r.wanted.From == key })
}

func (rs *receptions) Accepted(id, key string) (peer.Copy, bool) {
	r := rs.get(id)
	return r, r != nil && r.wanted.From == key
}

// revoke returns once nothing more of the sender's can reach the copy. The caller must not hold the volume's lock.
func (rs *receptions) revoke(r *reception) {
	if r == nil {
		return
	}
	r.mu.Lock()
	r.revoked = true
	r.endSession()
	r.mu.Unlock()
	r.closeOver()
	rs.mu.Lock()
	defer rs.mu.Unlock()
	maps.DeleteFunc(rs.byCopy, func(_ string, other *reception) bool { return other == r })
}

func (rs *receptions) revokeAll() {
	rs.mu.Lock()
	all := slices.Collect(maps.Values(rs.byCopy))
	rs.mu.Unlock()
	for _, r := range all {
		rs.revoke(r)
	}
}

func (s *service) receive(ctx context.Context, in control.Incoming) (control.Transfer, error) {
	if err := checkCopyID(in.Copy); err != nil {
		return control.Transfer{}, err
	}
	done, err := s.receptions.turns.Take(ctx, in.Copy)
	if err != nil {
		return control.Transfer{}, err
	}
	defer done()
	switch in.Step {
	case control.Accept:
		err = s.accept(in)
	case control.Promote:
		err = s.promote(ctx, in)
	case control.Abandon:
		s.receptions.revoke(s.receptions.get(in.Copy))
		return s.dropCopy(ctx, in.Copy)
	default:
		err = invalid("unknown step %.40q", in.Step)
	}
	if err != nil {
		return control.Transfer{}, err
	}
	v, err := s.pools.existing(store.Volume, in.Copy)
	switch {
	case v == nil || err != nil:
		return control.Transfer{Phase: control.Waiting}, err
	case !v.Role.IsCopy():
		return control.Transfer{Phase: control.Live, Size: v.Size}, nil
	case v.Role == store.Standby && !v.AsOf.IsZero():
		return control.Transfer{Phase: control.Standing, Size: v.Size, AsOf: v.AsOf}, nil
	}
	return control.Transfer{Phase: control.Copying, Size: v.Size}, nil
}

func (s *service) accept(in control.Incoming) error {
	switch {
	case in.From == "":
		return missing("the sender's key")
	case s.peerAddress == "":
		return fmt.Errorf("%w: this driver takes no volumes from others, since it has no --peer-address", store.ErrState)
	}
	if _, err := s.pools.named(cmp.Or(in.Pool, DefaultPool)); err != nil {
		return err
	}
	old := s.receptions.get(in.Copy)
	if old != nil && old.wanted == in && old.lease.Reset(errandLease) {
		return nil
	}
	s.receptions.revoke(old)
	r := &reception{s: s, wanted: in, over: make(chan struct{})}
	r.closeOver = sync.OnceFunc(func() { close(r.over) })
	r.lease = time.AfterFunc(errandLease, func() { s.receptions.revoke(r) })
	s.receptions.mu.Lock()
	defer s.receptions.mu.Unlock()
	s.receptions.byCopy[in.Copy] = r
	return nil
}

func (s *service) promote(ctx context.Context, in control.Incoming) error {
	r := s.receptions.get(in.Copy)
	switch {
	case in.Standby:
		s.receptions.revoke(r)
		return s.changeVolume(ctx, in.Copy, s.promoteStandby)
	case r != nil:
		return r.Commit(ctx)
	}
	return s.changeVolume(ctx, in.Copy, commitCopy)
}

func commitCopy(v *store.Entry) error {
	if !v.Role.IsCopy() {
		return nil
	}
	if v.Role != store.Incoming || v.AsOf.IsZero() {
		return fmt.Errorf("%w: volume %s is not sealed", store.ErrState, v.ID)
	}
	v.Role, v.AsOf = store.Live, time.Time{}
	return nil
}

func (s *service) promoteStandby(v *store.Entry) error {
	disks, ok := s.backendOf(v).(backend.Disks)
	switch {
	case !v.Role.IsCopy():
		return nil
	case !ok || v.Role != store.Standby || v.AsOf.IsZero():
		return fmt.Errorf("%w: volume %s is not a whole standby copy", store.ErrState, v.ID)
	}
	// Opening it finishes a refresh that was interrupted.
	disk, err := disks.WriteDisk(v, true)
	if err != nil {
		return err
	}
	v.Role, v.AsOf = store.Live, time.Time{}
	return disk.Close()
}

var errSessionOver = errors.New("the session is over")

// endSession needs mu. What was not sealed is compared by the next session, so an error here loses nothing.
func (r *reception) endSession() {
	if r.sink.Disk != nil {
		_ = r.sink.Disk.Close()
	}
	r.session, r.sink = "", peer.Sink{}
}

func (r *reception) Open(ctx context.Context, shape peer.Shape) (peer.Opened, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.revoked {
		return peer.Opened{}, errSessionOver
	}
	r.endSession()
	if err := r.takeBase(ctx, shape); err != nil {
		return peer.Opened{}, err
	}
	unlock, err := r.s.lock(ctx, store.Volume, r.wanted.Copy)
	if err != nil {
		return peer.Opened{}, err
	}
	defer unlock()
	v, err := r.s.pools.existing(store.Volume, r.wanted.Copy)
	empty := err == nil && v == nil
	if empty {
		v, err = r.create(ctx, shape)
	} else if err == nil {
		err = r.reopen(v, shape)
	}
	if err != nil {
		return peer.Opened{}, err
	}
	if err := r.openSink(v); err != nil {
		return peer.Opened{}, err
	}
	r.session = rand.Text()
	return peer.Opened{Session: r.session, Empty: empty}, nil
}

func (r *reception) role() store.Role {
	if r.wanted.Standby {
		return store.Standby
	}
	return store.Incoming
}

// fits reports whether what a copy holds can be brought to this shape.
func fits(v *store.Entry, shape peer.Shape) bool {
	return v.Role.IsCopy() && v.Backend == shape.Backend && v.Thin == shape.Thin && v.Size <= shape.Size
}

// takeBase gives a standby the ID of the copy, if there is one to start from.
func (r *reception) takeBase(ctx context.Context, shape peer.Shape) error {
	if v, err := r.s.pools.existing(store.Volume, r.wanted.Copy); v != nil || err != nil || r.wanted.Base == "" {
		return err
	}
	if r.wanted.Base == r.wanted.Copy {
		return nil
	}
	r.s.receptions.revoke(r.s.receptions.get(r.wanted.Base))
	err := r.s.withEntry(ctx, store.Volume, r.wanted.Base, func(base *store.Entry) error {
		usable := fits(base, shape) && base.Pool == cmp.Or(r.wanted.Pool, DefaultPool) && base.Claim == r.wanted.Claim
		// A reception that came meanwhile may have it open.
		if !usable || r.s.receptions.get(base.ID) != nil {
			return nil
		}
		base.Role, base.AsOf = store.Incoming, time.Time{}
		return r.s.pools.of(base).Rename(base, r.wanted.Copy)
	})
	if errors.Is(err, store.ErrNotFound) {
		return nil
	}
	return err
}

func (r *reception) create(ctx context.Context, shape peer.Shape) (*store.Entry, error) {
	in, err := r.s.pools.named(cmp.Or(r.wanted.Pool, DefaultPool))
	if err != nil {
		return nil, err
	}
	if err := in.serves(shape.Backend); err != nil {
		return nil, err
	}
	record := store.Record{Name: r.wanted.Copy, Created: time.Now().UTC(), Claim: r.wanted.Claim, Role: r.role()}
	shape.Put(&record)
	return in.Create(store.Volume, record, func(draft *store.Entry) error {
		disks, ok := r.s.backendOf(draft).(backend.Disks)
		if !ok {
			return r.s.backendOf(draft).Create(ctx, draft)
		}
		disk, err := disks.WriteDisk(draft, false)
		if err != nil {
			return err
		}
		return disk.Close()
	})
}

// reopen keeps a standby whole. Any other copy is about to be changed in place, and so is no longer sealed.
func (r *reception) reopen(v *store.Entry, shape peer.Shape) error {
	if !fits(v, shape) {
		return fmt.Errorf("%w: volume %s is not a copy of this volume", store.ErrState, v.ID)
	}
	if v.Role == store.Standby && r.wanted.Standby {
		return nil
	}
	v.Name, v.Role, v.AsOf = r.wanted.Copy, r.role(), time.Time{}
	return r.s.pools.of(v).Save(v)
}

func (r *reception) openSink(v *store.Entry) (err error) {
	switch b := r.s.backendOf(v).(type) {
	case backend.Disks:
		r.sink.Size = new(v.Size)
		r.sink.Disk, err = b.WriteDisk(v, !v.AsOf.IsZero())
	case backend.Trees:
		r.sink.Tree = &filecopy.Inbox{To: b.Tree(v), Room: r.s.pools.of(v).HasRoom}
	}
	return err
}

func (r *reception) Share(session string, use func(peer.Sink) error) error {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.inSession(session, use)
}

func (r *reception) Own(session string, use func(peer.Sink) error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.inSession(session, use)
}

func (r *reception) inSession(session string, use func(peer.Sink) error) error {
	if r.session == "" || r.session != session {
		return errSessionOver
	}
	return use(r.sink)
}

func (r *reception) Seal(ctx context.Context, session string, shape peer.Shape) error {
	return r.Own(session, func(sink peer.Sink) error {
		var sealed *store.Entry
		err := r.s.changeVolume(ctx, r.wanted.Copy, func(v *store.Entry) (err error) {
			if !fits(v, shape) || shape.AsOf.IsZero() {
				return errSessionOver
			}
			if sink.Disk != nil {
				err = errors.Join(sink.Disk.Extend(shape.Size), sink.Disk.Apply())
			} else {
				err = errors.Join(r.s.backendOf(v).Grow(v, shape.Size), sink.Tree.Sync())
			}
			shape.Put(&v.Record)
			v.AsOf, sealed = shape.AsOf, v
			return err
		})
		// From here on a standby's writes must go aside, and any other copy takes none.
		r.endSession()
		if err != nil || !r.wanted.Standby {
			return err
		}
		if err := r.openSink(sealed); err != nil {
			return err
		}
		r.session = session
		return nil
	})
}

func (r *reception) Commit(ctx context.Context) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.revoked {
		return errSessionOver
	}
	err := r.s.changeVolume(ctx, r.wanted.Copy, commitCopy)
	if err == nil {
		r.closeOver()
	}
	return err
}
