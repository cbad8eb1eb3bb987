// Package keylock lets one caller at a time work on each thing, such as a volume.
package keylock

import (
	"context"
	"sync"
)

// Set has a lock for each key. Unlike a hashed set of mutexes, it never makes one key wait
// for another, and a wait can be cancelled. The zero value is ready.
type Set[K comparable] struct {
	// held maps a key to a channel that is closed when the key is given back.
	held sync.Map
}

// Take waits for the key, and returns the function that gives it back.
func (s *Set[K]) Take(ctx context.Context, key K) (done func(), _ error) {
	for {
		done, ended := s.try(key)
		if done != nil {
			return done, nil
		}
		select {
		case <-ended:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// Try is Take for a caller that does not wait.
func (s *Set[K]) Try(key K) (done func(), ok bool) {
	done, _ = s.try(key)
	return done, done != nil
}

func (s *Set[K]) try(key K) (done func(), ended <-chan struct{}) {
	mine := make(chan struct{})
	if theirs, taken := s.held.LoadOrStore(key, mine); taken {
		return nil, theirs.(chan struct{})
	}
	return func() {
		s.held.Delete(key)
		close(mine)
	}, nil
}
