// Package binder binds claims to volumes and reclaims the volumes afterwards, by
// performing the steps that package binding decides.
//
// Many workers run at once. Each claim and each volume is decided by one worker at
// a time, and one write at a time is in flight for a volume, so the workers never
// conflict with each other. Against everyone else, the API server's check of the
// resourceVersion has the last word.
package binder

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stowage/stowage/internal/controller/kit/contain"
	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/rules/binding"
)

// Options configures the binder. Workers and SyncPeriod must be positive.
type Options struct {
	binding.Options
	// Workers is how many claims, and how many volumes, are handled at once.
	Workers int
	// SyncPeriod is how often everything unsettled is decided again.
	SyncPeriod time.Duration
	// RecyclerImage is the image, with a shell, of the pod that scrubs a volume.
	RecyclerImage string
}

type queue = workqueue.TypedRateLimitingInterface[binding.Key]

type binder struct {
	options Options
	client  client.Client
	live    client.Reader
	events  record.EventRecorder
	log     *slog.Logger
	sources sources

	// Claims have a queue of their own, so no number of volumes delays one.
	claims, volumes queue

	mu    sync.Mutex
	state *binding.State
	// writing has the objects for which a write is in flight, and written signals
	// that one has come back.
	writing map[binding.Key]bool
	written *sync.Cond
	// offered has the volume for whose sake a claim was woken. If the claim does
	// not take it, the volume is offered to the next.
	offered   map[binding.Key][]binding.Key
	notes     map[binding.Key]*note
	recyclers map[binding.Key]*corev1.Pod
	rivals    rivals
	arrivals  arrivals
}

// Setup adds the binder to a manager.
func Setup(ctx context.Context, mgr manager.Manager, options Options) error {
	if err := index.Add(ctx, mgr, index.PodsByClaim); err != nil {
		return err
	}
	sources, err := newSources(ctx, mgr.GetCache())
	if err != nil {
		return err
	}
	b := &binder{
		options:   options,
		client:    mgr.GetClient(),
		live:      mgr.GetAPIReader(),
		events:    events.Recorder(mgr, "persistentvolume-controller"),
		log:       slog.With("controller", "binder"),
		sources:   sources,
		state:     binding.NewState(options.Options),
		writing:   map[binding.Key]bool{},
		offered:   map[binding.Key][]binding.Key{},
		recyclers: map[binding.Key]*corev1.Pod{},
		notes:     map[binding.Key]*note{},
	}
	b.written = sync.NewCond(&b.mu)
	return mgr.Add(b)
}

// Start runs the binder until ctx ends. The manager calls it on the leader only.
func (b *binder) Start(ctx context.Context) error {
	b.claims, b.volumes = newQueue("claims"), newQueue("volumes")
	var workers sync.WaitGroup
	defer workers.Wait()
	defer b.claims.ShutDown()
	defer b.volumes.ShutDown()

	b.rivals.excuse(handOverGrace)
	if err := b.watch(ctx); err != nil || ctx.Err() != nil {
		return err
	}
	counted.Store(b)
	defer counted.CompareAndSwap(b, nil)
	b.log.Info("binding claims")

	for range b.options.Workers {
		workers.Go(func() { b.work(ctx, b.claims) })
		workers.Go(func() { b.work(ctx, b.volumes) })
	}
	wait.UntilWithContext(ctx, func(context.Context) { b.resync() }, b.options.SyncPeriod)
	return nil
}

func newQueue(name string) queue {
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[binding.Key](10*time.Millisecond, 15*time.Second)
	return workqueue.NewTypedRateLimitingQueueWithConfig(backoff, workqueue.TypedRateLimitingQueueConfig[binding.Key]{Name: name})
}

func isVolume(key binding.Key) bool { return key.Namespace == "" }

func (b *binder) wake(keys ...binding.Key) {
	for _, key := range keys {
		if isVolume(key) {
			b.volumes.Add(key)
		} else {
			b.claims.Add(key)
		}
	}
}

func (b *binder) work(ctx context.Context, q queue) {
	for {
		key, shutDown := q.Get()
		if shutDown || ctx.Err() != nil {
			return
		}
		err := contain.Panic(func() error { return b.sync(ctx, key) })
		switch {
		case err == nil || ctx.Err() != nil:
			q.Forget(key)
		case errors.Is(err, errStale) || apierrors.IsConflict(err) || apierrors.IsNotFound(err):
			b.log.Debug("the cache is behind", "object", key, "error", err)
			q.AddRateLimited(key)
		default:
			b.log.Error("cannot settle an object, and will try again", "object", key, "error", err)
			b.countFailure(key)
			q.AddRateLimited(key)
		}
		b.mu.Lock()
		b.wake(b.offered[key]...)
		delete(b.offered, key)
		b.mu.Unlock()
		q.Done(key)
	}
}

// resync starts the work, and later is its safety net. It wakes only what is unsettled, and lets go of the
// lock between objects, so that it neither costs much nor delays a bind.
func (b *binder) resync() {
	b.mu.Lock()
	defer b.mu.Unlock()
	wakeUnless := func(object client.Object, isSettled func() bool) {
		var settled bool
		// The worker that gets the object says which it is, and backs off.
		_ = contain.Panic(func() error {
			settled = isSettled()
			return nil
		})
		if !settled {
			b.wake(binding.KeyOf(object))
		}
		b.mu.Unlock()
		b.mu.Lock() //nolint:staticcheck // The gap lets waiting workers in; a map may change while it is ranged over.
	}
	for claim := range b.state.Claims() {
		wakeUnless(claim, func() bool {
			step := b.state.ForClaim(claim)
			return step.Action == binding.None && step.Cause == binding.Bound
		})
	}
	for volume := range b.state.Volumes() {
		wakeUnless(volume, func() bool {
			step := b.state.ForVolume(volume)
			return step.Action == binding.None && step.Cause != binding.ReservedWrongMode && step.Cause != binding.WaitsForDeleter
		})
	}
}

func describe(object client.Object) string {
	if _, ok := object.(*corev1.PersistentVolume); ok {
		return "volume " + object.GetName()
	}
	return fmt.Sprintf("claim %s", binding.KeyOf(object))
}
