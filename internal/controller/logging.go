package controller

import (
	"context"
	"errors"
	"log/slog"
	"slices"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// libraryLogger leaves out controller-runtime's line for every watch and worker that
// starts. Errors pass until the call to stop, which it reports as a lost election.
// A reconciler's conflict is no error.
func libraryLogger(ctx context.Context) logr.Logger {
	return logr.FromSlogHandler(untilStopped{slog.Default().Handler(), ctx.Done()}).V(1)
}

type untilStopped struct {
	slog.Handler
	stopped <-chan struct{}
}

func (h untilStopped) Handle(ctx context.Context, record slog.Record) error {
	select {
	case <-h.stopped:
		return nil
	default:
	}
	record.Attrs(func(attr slog.Attr) bool {
		if err, ok := attr.Value.Any().(error); ok && onlyConflicts(err) {
			record.Level = slog.LevelDebug
		}
		return true
	})
	if !h.Enabled(ctx, record.Level) {
		return nil
	}
	return h.Handler.Handle(ctx, record)
}

// onlyConflicts reports whether all that went wrong is that others wrote first, which the retry mends.
func onlyConflicts(err error) bool {
	var joined interface{ Unwrap() []error }
	if errors.As(err, &joined) {
		return !slices.ContainsFunc(joined.Unwrap(), func(part error) bool { return !onlyConflicts(part) })
	}
	return apierrors.IsConflict(err)
}

func (h untilStopped) WithAttrs(attrs []slog.Attr) slog.Handler {
	return untilStopped{h.Handler.WithAttrs(attrs), h.stopped}
}

func (h untilStopped) WithGroup(name string) slog.Handler {
	return untilStopped{h.Handler.WithGroup(name), h.stopped}
}
