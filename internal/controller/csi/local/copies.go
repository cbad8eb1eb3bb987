package local

import (
	"context"
	"log/slog"
	"time"

	"github.com/dustin/go-humanize"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/stowage/stowage/internal/driver/control"
)

const (
	copiesInterval = time.Second
	// firstReport spares a quick copy any event. Each later one waits twice as long,
	// so that a copy of days stays within the 25 events that a recorder allows an object.
	firstReport = 5 * time.Second
	// upgradeInterval is how often a driver that lacks a call is asked again.
	upgradeInterval = time.Minute
)

// repeat calls work until ctx ends, at the interval while it succeeds.
func repeat(ctx context.Context, what string, interval time.Duration, work func(context.Context) error) error {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		pause := time.Second
		switch err := work(ctx); {
		case err == nil:
			return
		case status.Code(err) == codes.Unimplemented:
			pause = upgradeInterval
		case status.Code(err) == codes.Unavailable, status.Code(err) == codes.DeadlineExceeded, ctx.Err() != nil:
			// Readiness tells of a driver that is down.
		default:
			slog.WarnContext(ctx, "cannot "+what, "error", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}, interval)
	return nil
}

func (b *beside) watchCopies(ctx context.Context) error {
	reported := map[string]time.Duration{}
	return repeat(ctx, "follow the driver's copies", copiesInterval, func(ctx context.Context) error {
		jobs, err := control.AwaitJobs.Call(ctx, b.driver, struct{}{})
		if err != nil {
			return err
		}
		next := map[string]time.Duration{}
		for _, job := range jobs {
			attempt := job.Name + job.Started.String()
			if next[attempt], err = b.tend(ctx, job, reported[attempt]); err != nil && ctx.Err() == nil {
				slog.WarnContext(ctx, "cannot follow a copy", "copy", job.Name, "error", err)
			}
		}
		reported = next
		return nil
	})
}

// tend takes and returns the age at which the job was last reported.
func (b *beside) tend(ctx context.Context, job control.Job, reported time.Duration) (time.Duration, error) {
	owner, unwanted, err := b.ownerOf(ctx, job.Name)
	age := time.Since(job.Started)
	if owner != nil && !unwanted && age >= copiesInterval {
		// A bar that stands still harms nothing, and a namespace that is being deleted takes no events.
		_ = b.showProgress(ctx, owner, job)
	}
	switch {
	case err != nil:
		return reported, err
	case unwanted:
		return 0, b.cancel(ctx, job.Name)
	case owner == nil || age < max(firstReport, 2*reported):
		return reported, nil
	default:
		b.events.Eventf(owner, corev1.EventTypeNormal, "Copying", "Copied %s of %s in %s",
			humanize.IBytes(uint64(job.DoneBytes)), humanize.IBytes(uint64(job.TotalBytes)), age.Round(time.Second))
		return age, nil
	}
}

// cancel does not wait long for the copy to end, since one on a sick disk would hold up the others.
func (b *beside) cancel(ctx context.Context, job string) error {
	slog.InfoContext(ctx, "cancelling a copy whose object is deleted", "copy", job)
	ctx, done := context.WithTimeout(ctx, copiesInterval)
	defer done()
	if _, err := control.CancelJob.Call(ctx, b.driver, job); status.Code(err) != codes.DeadlineExceeded {
		return err
	}
	return nil
}
