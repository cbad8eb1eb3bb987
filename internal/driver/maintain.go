//go:build linux || darwin

package driver

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/store"
)

const (
	// maintenanceInterval bounds how long a hole that a workload punched stays unreserved. The kernel sends no event for that.
	maintenanceInterval = 30 * time.Second
	// reminderInterval is how often a problem that lasts is told again. Events are kept for an hour.
	reminderInterval = 30 * time.Minute
)

func (s *service) keepMaintaining(ctx context.Context) error {
	ticker := time.NewTicker(maintenanceInterval)
	defer ticker.Stop()
	var told map[problemKey]time.Time
	for {
		told = s.tellProblems(told)
		select {
		case <-ticker.C:
			s.maintain()
		case <-ctx.Done():
			return nil
		}
	}
}

// maintain looks after each volume that is not busy. Trouble with one does not keep the others from being served.
func (s *service) maintain() {
	var drafts []string
	for _, p := range s.pools.open {
		volumes, damaged, err := p.List(store.Volume)
		for _, v := range volumes {
			if err := s.maintainVolume(v.Key()); err != nil && !errors.Is(err, store.ErrNotFound) {
				slog.Warn("volume needs attention", "volume", v.ID, "error", err)
			}
		}
		for _, d := range damaged {
			slog.Warn("volume cannot be read", "volume", d.ID, "error", d.Err)
		}
		names, listErr := p.Drafts()
		drafts = append(drafts, names...)
		if err := errors.Join(err, listErr, p.KeepSpare()); err != nil {
			slog.Warn("pool needs attention", "pool", p.Pool, "error", err)
		}
	}
	s.dropAbandoned(drafts)
	s.dropBrokenGroups()
}

func (s *service) maintainVolume(key store.Source) error {
	unlock, free := s.locks.Try(key)
	if !free {
		return nil
	}
	defer unlock()
	v, err := s.pools.get(key.Kind, key.ID)
	// A copy belongs to whatever is filling it.
	if err != nil || v.Role.IsCopy() {
		return err
	}
	if v.RolledBack != "" {
		// The data from before the rollback.
		if unlock, free := s.draftLocks.Try(rollbackDraft(v.RolledBack)); free {
			err = s.pools.of(v).DropDraft(rollbackDraft(v.RolledBack))
			unlock()
		}
	}
	return errors.Join(err, s.backendOf(v).Maintain(v))
}

func (s *service) dropAbandoned(drafts []string) {
	for _, name := range s.jobs.abandoned(drafts, time.Now()) {
		unlock, free := s.draftLocks.Try(name)
		if !free {
			continue
		}
		slog.Info("dropping a copy that nobody has asked for again", "draft", name)
		if err := s.pools.dropDraft(name); err != nil {
			slog.Warn("a copy cannot be dropped", "draft", name, "error", err)
		}
		unlock()
	}
}

type problemKey struct{ volume, reason string }

// tellProblems warns of those that are new since told, and returns when each present one was last told.
func (s *service) tellProblems(told map[problemKey]time.Time) map[problemKey]time.Time {
	present := map[problemKey]time.Time{}
	// maintain reports a pool that cannot be listed.
	volumes, _ := s.pools.list(store.Volume)
	for _, v := range volumes {
		if s.life.Err() != nil || v.Role != store.Live || s.pools.of(v).serves(v.Backend) != nil {
			continue
		}
		problems, err := s.backendOf(v).Problems(v)
		if err != nil {
			slog.Debug("volume cannot be checked", "volume", v.ID, "error", err)
		}
		for _, p := range problems {
			// One that was deleted meanwhile has lost nothing.
			if _, err := s.pools.get(v.Kind, v.ID); err != nil {
				break
			}
			key := problemKey{v.ID, p.Reason}
			present[key] = told[key]
			if time.Since(told[key]) > reminderInterval {
				present[key] = time.Now()
				s.warn(control.Notice{Volume: v.ID, Claim: v.Claim, Reason: p.Reason, Message: p.Message})
			}
		}
	}
	return present
}

// eachVolume visits every volume, also one whose record is damaged. It takes no locks, so no call may be running.
func (s *service) eachVolume(verb string, visit func(backend.Backend, *store.Entry) error) (err error) {
	for _, p := range s.pools.open {
		volumes, damaged, listErr := p.List(store.Volume)
		err = errors.Join(err, listErr)
		for _, d := range damaged {
			if store.ValidID(d.ID) {
				volumes = append(volumes, p.Guess(store.Volume, d.ID))
			}
		}
		for _, v := range volumes {
			failure := p.serves(v.Backend)
			if failure == nil {
				failure = visit(s.backendOf(v), v)
			}
			err = errors.Join(err, doing(verb, v, failure))
		}
	}
	return err
}
