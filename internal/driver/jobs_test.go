//go:build linux

package driver

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/testkit/must"
)

func newJob(name string) *job {
	return &job{Job: control.Job{Name: name, Purpose: control.ForSnapshot}, from: store.Source{Kind: store.Volume, ID: "data"}}
}

func untilCancelled(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestAJobOutlivesItsCallAndItsFailureWaitsForTheNext(t *testing.T) {
	js := newJobs()
	first := js.start(t.Context(), newJob("snap"), untilCancelled)
	impatient, cancel := context.WithCancel(t.Context())
	cancel()
	if err := js.wait(impatient, first); !errors.Is(err, context.Canceled) || !first.running() {
		t.Fatalf("the call ended with %v, and the job runs: %t", err, first.running())
	}
	source := &store.Entry{Kind: store.Volume, ID: "data"}
	if err := js.refuseRead(source); !errors.Is(err, store.ErrInUse) {
		t.Errorf("its source is free: %v", err)
	}

	must.Get(js.cancel(t.Context(), func(*job) bool { return true }))(t)
	must.Do(t, js.refuseRead(source))
	succeed := func(context.Context) error { return nil }
	if err := js.wait(t.Context(), js.start(t.Context(), newJob("snap"), succeed)); !errors.Is(err, errCancelled) {
		t.Errorf("the next call got %v", err)
	}
	must.Do(t, js.wait(t.Context(), js.start(t.Context(), newJob("snap"), succeed)))
}

func TestOnlyADraftThatNobodyWantsForAnHourIsAbandoned(t *testing.T) {
	js := newJobs()
	running := js.start(t.Context(), newJob("slow"), untilCancelled).draftName()
	drafts, now := []string{running, "left"}, time.Now()
	for _, c := range []struct {
		after time.Duration
		want  []string
	}{{0, nil}, {patience / 2, nil}, {patience + time.Minute, []string{"left"}}} {
		if got := js.abandoned(drafts, now.Add(c.after)); !slices.Equal(got, c.want) {
			t.Errorf("after %s: %v, want %v", c.after, got, c.want)
		}
	}
}
