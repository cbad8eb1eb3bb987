//go:build linux || darwin

package driver

import (
	"context"
	"errors"
	"log/slog"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/backup"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/peer"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/remove"
	"github.com/stowage/stowage/internal/keylock"
)

// service is the four CSI services.
type service struct {
	csi.UnimplementedIdentityServer
	csi.UnimplementedControllerServer
	csi.UnimplementedGroupControllerServer
	csi.UnimplementedNodeServer

	// life ends with the driver. Jobs run under it, and not under the call that starts them.
	life  context.Context
	node  string
	pools *pools
	// mode gives the back end of classes that name none.
	mode  Mode
	locks keylock.Set[store.Source]
	// groupLocks guard the records of groups, and come before their members' locks.
	groupLocks keylock.Set[string]
	// draftLocks are held by jobs for as long as they run.
	draftLocks keylock.Set[string]
	jobs       *jobs
	errands    *errands
	receptions *receptions
	identity   *peer.Identity
	// peerAddress is empty if the driver takes no volumes from others.
	peerAddress  string
	imports      importPaths
	repositories map[string]*repository
	chains       *chains
	notices      chan control.Notice
	inlineLimit  int64
	metrics      *metrics
}

func newService(life context.Context, all *pools, o Options) *service {
	s := &service{
		life: life, node: o.NodeName, pools: all, mode: o.Mode, inlineLimit: o.InlineLimit,
		jobs: newJobs(), notices: make(chan control.Notice, maxNotices),
		errands: &errands{byCopy: map[string]*errand{}}, receptions: &receptions{byCopy: map[string]*reception{}},
		imports:      importPaths{o.ImportRoot, o.ImportPaths},
		repositories: map[string]*repository{}, chains: &chains{idle: map[chainKey]*chain{}},
	}
	s.metrics = newMetrics(all, s.jobs)
	return s
}

func (s *service) backendOf(e *store.Entry) backend.Backend { return s.pools.of(e).backends[e.Backend] }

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
	e, err := s.pools.get(kind, id)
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
	if strings.HasPrefix(info.FullMethod, "/csi.") {
		s.metrics.calls.WithLabelValues(method, code.String()).Observe(time.Since(start).Seconds())
	}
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
	{errUnsure, codes.FailedPrecondition},
	// After any other code, a provisioner asks again for the volume of a deleted claim, which would start the copy anew.
	{errCancelled, codes.NotFound},
	{backup.ErrNoBackup, codes.NotFound},
	{backup.ErrDamaged, codes.DataLoss},
	{backup.ErrPassword, codes.PermissionDenied},
	{backup.ErrRefused, codes.PermissionDenied},
	{backup.ErrMissing, codes.FailedPrecondition},
	{backup.ErrNoRepository, codes.FailedPrecondition},
	{backup.ErrFull, codes.FailedPrecondition},
	// The backup may have been published by a request whose answer was lost.
	{backup.ErrUnreachable, codes.Unavailable},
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
