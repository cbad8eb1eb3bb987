//go:build linux || darwin

package driver

import (
	"context"
	"errors"
	"log/slog"
	"path"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/remove"
	"github.com/stowage/stowage/internal/keylock"
)

// backend keeps the data of volumes. The caller holds the lock of each entry that it passes,
// except to Shows, Usage and Problems.
type backend interface {
	Create(ctx context.Context, draft *store.Entry) error
	Copy(ctx context.Context, draft, from *store.Entry) error
	Grow(v *store.Entry, size int64) error
	GrowFilesystem(v *store.Entry) error

	Stage(v *store.Entry, path string, options []string) error
	Unstage(v *store.Entry, path string) error
	// Publish takes an empty staging path for an inline volume.
	Publish(v *store.Entry, staging, target string, options []string) error
	Unpublish(v *store.Entry, target string) error
	Release(v *store.Entry) error
	Thaw(v *store.Entry) error
	Maintain(v *store.Entry) error

	Shows(v *store.Entry, path string) (bool, error)
	Usage(v *store.Entry, path string) (store.Usage, error)
	Problems(v *store.Entry) ([]store.Problem, error)
}

// service is the three CSI services.
type service struct {
	csi.UnimplementedIdentityServer
	csi.UnimplementedControllerServer
	csi.UnimplementedNodeServer

	// life ends with the driver. Copies run under it and not under their call, because one that takes
	// longer than the caller's timeout would otherwise never finish.
	life        context.Context
	store       *store.Store
	backend     backend
	locks       keylock.Set[store.Source]
	inlineLimit int64
	metrics     *metrics
}

// lock waits for an entry, so a repeated call gets its answer as soon as the first is done.
func (s *service) lock(ctx context.Context, kind store.Kind, id string) (unlock func(), _ error) {
	return s.locks.Take(ctx, store.Source{Kind: kind, ID: id})
}

// withEntry calls use with an entry, which nothing else changes meanwhile.
func (s *service) withEntry(ctx context.Context, kind store.Kind, id string, use func(*store.Entry) error) error {
	unlock, err := s.lock(ctx, kind, id)
	if err != nil {
		return err
	}
	defer unlock()
	e, err := s.store.Get(kind, id)
	if err != nil {
		return err
	}
	return use(e)
}

// intercept gives each error its CSI code, and times each call.
func (s *service) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	start, method := time.Now(), path.Base(info.FullMethod)
	response, err := handle(ctx, request)
	code := codeOf(err)
	s.metrics.calls.WithLabelValues(method, code.String()).Observe(time.Since(start).Seconds())
	// Requests are not logged: they can hold secrets.
	log := slog.With("method", method, "took", time.Since(start))
	if r, ok := request.(interface{ GetVolumeId() string }); ok {
		log = log.With("volume", r.GetVolumeId())
	}
	if err == nil {
		log.Debug("call succeeded")
		return response, nil
	}
	message := status.Convert(err).Message()
	log.Warn("call failed", "code", code.String(), "error", message)
	return nil, status.Error(code, message)
}

type errorCode struct {
	err  error
	code codes.Code
}

var errorCodes = slices.Concat(systemCodes, []errorCode{
	{store.ErrNotFound, codes.NotFound},
	{store.ErrNoSpace, codes.ResourceExhausted},
	{unix.ENOSPC, codes.ResourceExhausted},
	{unix.EDQUOT, codes.ResourceExhausted},
	{unix.EFBIG, codes.OutOfRange},
	{store.ErrInUse, codes.FailedPrecondition},
	{store.ErrState, codes.FailedPrecondition},
	{remove.ErrMounted, codes.FailedPrecondition},
	{remove.ErrOccupied, codes.FailedPrecondition},
	// Aborted would tell the caller that the copy may still appear.
	{store.ErrChanged, codes.FailedPrecondition},
	{context.Canceled, codes.Canceled},
	{context.DeadlineExceeded, codes.DeadlineExceeded},
})

func codeOf(err error) codes.Code {
	if s, ok := status.FromError(err); ok {
		return s.Code()
	}
	for _, known := range errorCodes {
		if errors.Is(err, known.err) {
			return known.code
		}
	}
	return codes.Internal
}

func invalid(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, format, args...)
}

func missing(field string) error { return invalid("%s is required", field) }
