package keylock_test

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"testing"

	"github.com/stowage/stowage/internal/keylock"
)

func TestAHeldKeyHoldsUpOnlyItsOwnCallers(t *testing.T) {
	var set keylock.Set[string]
	done, _ := set.Try("busy")
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := set.Take(cancelled, "busy"); !errors.Is(err, context.Canceled) {
		t.Errorf("a second caller got %v", err)
	}
	if _, ok := set.Try("idle"); !ok {
		t.Error("another key had to wait")
	}
	done()
	if _, ok := set.Try("busy"); !ok {
		t.Error("the key was not given back")
	}
}

func TestNoTwoCallersOverlap(t *testing.T) {
	var set keylock.Set[string]
	var callers sync.WaitGroup
	count := 0
	for range 100 {
		callers.Go(func() {
			done, err := set.Take(t.Context(), "key")
			if err != nil {
				t.Error(err)
				return
			}
			defer done()
			seen := count
			runtime.Gosched()
			count = seen + 1
		})
	}
	callers.Wait()
	if count != 100 {
		t.Errorf("%d of 100 turns counted", count)
	}
}
