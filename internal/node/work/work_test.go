package work

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestWakesDuringACallLeadToOneMoreAndDelayNoOtherKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release, calls := make(chan struct{}), make(chan string, 10)
		r := New(t.Context(), func(_ context.Context, key string) error {
			calls <- key
			<-release
			return nil
		})
		for _, key := range []string{"a", "a", "a", "b"} {
			r.Wake(key)
			synctest.Wait()
		}
		if len(calls) != 2 {
			t.Errorf("%d calls are under way, want one for each key", len(calls))
		}
		close(release)
		synctest.Wait()
		if len(calls) != 3 {
			t.Errorf("%d calls were made, want 3", len(calls))
		}
	})
}

func TestAFailureIsRetriedWithBackoffOrWhenWoken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		calls := make(chan struct{}, 1000)
		r := New(ctx, func(context.Context, string) error {
			calls <- struct{}{}
			return errors.New("failed")
		})
		r.Wake("a")
		time.Sleep(time.Minute)
		before := len(calls)
		if before < 10 || before > 20 {
			t.Errorf("%d calls in a minute", before)
		}
		r.Wake("a")
		synctest.Wait()
		if len(calls) != before+1 {
			t.Error("waking did not cut the backoff short")
		}
		cancel()
		r.Wait()
	})
}

func TestAPanicIsOneMoreFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		calls := make(chan struct{}, 2)
		r := New(t.Context(), func(context.Context, string) error {
			calls <- struct{}{}
			if len(calls) == 1 {
				panic("the first call")
			}
			return nil
		})
		r.Wake("a")
		time.Sleep(time.Minute)
		if len(calls) != 2 {
			t.Errorf("%d calls were made, want 2", len(calls))
		}
	})
}
