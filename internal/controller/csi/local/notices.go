package local

import (
	"context"
	"errors"
	"log/slog"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/driver/control"
)

func (b *beside) relayNotices(ctx context.Context) error {
	// The driver holds each call until it has something to tell.
	return repeat(ctx, "take the driver's notices", 100*time.Millisecond, func(ctx context.Context) error {
		notices, err := control.TakeNotices.Call(ctx, b.driver, struct{}{})
		for _, notice := range notices {
			b.relay(ctx, notice)
		}
		return err
	})
}

// relay logs what it cannot deliver, since the driver hands out a notice once.
func (b *beside) relay(ctx context.Context, notice control.Notice) {
	claim, claimErr := b.claimOf(ctx, notice.Volume)
	owner, _, ownerErr := b.ownerOf(ctx, notice.Job)
	if claim != nil {
		b.events.Event(claim, corev1.EventTypeWarning, notice.Reason, notice.Message)
	}
	if owner != nil && (claim == nil || owner.UID != claim.UID) {
		b.events.Event(owner, corev1.EventTypeWarning, notice.Reason, notice.Message)
	}
	if err := errors.Join(claimErr, ownerErr); err != nil || claim == nil && owner == nil {
		slog.WarnContext(ctx, "found no object for a notice of the driver",
			"volume", notice.Volume, "reason", notice.Reason, "message", notice.Message, "error", err)
	}
}
