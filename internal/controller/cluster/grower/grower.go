// Package grower raises the request of a claim that is filling up. It writes nothing else, so it
// works with any driver and any resizer.
package grower

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/grow"
	"github.com/stowage/stowage/internal/usage"
)

// Name is the controller's.
const Name = "volume-grow-controller"

const (
	// DefaultInterval adds little to the age of a kubelet's readings, which is up to two minutes.
	DefaultInterval = 15 * time.Second
	// reminder is how often a warning that lasts is repeated. Events are kept for an hour.
	reminder = 30 * time.Minute
)

type reconciler struct {
	client client.Client
	events record.EventRecorder
	// interval is that of the kubelets' readings, and of new tries at a size that was refused.
	interval time.Duration
	kubelets *usage.Reader
	measured chan event.GenericEvent

	mu sync.Mutex
	// claims holds those that have a policy. Losing it costs only the wait for a new reading.
	claims map[types.NamespacedName]memory
}

type memory struct {
	uid types.UID
	// capacity is the claim's, first seen at since.
	capacity int64
	since    time.Time
	// polled is set for a claim whose kubelet must be asked.
	polled bool
	answer answer
	// warning was last given at warned.
	warning string
	warned  time.Time
}

// Setup adds the controller to the manager. Kubelets are asked at the interval.
func Setup(ctx context.Context, mgr manager.Manager, interval time.Duration) error {
	// Nodes that are slow to answer must not use up the other controllers' allowance of requests.
	unpaced := rest.CopyConfig(mgr.GetConfig())
	unpaced.WrapTransport = nil
	kubelets, err := usage.NewReader(unpaced)
	if err != nil {
		return err
	}
	r := &reconciler{
		client: mgr.GetClient(), events: events.Recorder(mgr, Name), interval: interval,
		kubelets: kubelets, measured: make(chan event.GenericEvent), claims: map[types.NamespacedName]memory{},
	}
	return errors.Join(
		index.Add(ctx, mgr, index.PodsByClaim),
		mgr.Add(manager.RunnableFunc(r.poll)),
		builder.ControllerManagedBy(mgr).Named(Name).
			For(&corev1.PersistentVolumeClaim{}).
			Watches(&corev1.PersistentVolume{}, handler.EnqueueRequestsFromMapFunc(claimOf)).
			Watches(&storagev1.StorageClass{}, handler.EnqueueRequestsFromMapFunc(r.claimsOf)).
			WatchesRawSource(source.Channel(r.measured, &handler.EnqueueRequestForObject{})).
			Complete(r),
	)
}

func claimOf(_ context.Context, volume client.Object) []reconcile.Request {
	if ref := volume.(*corev1.PersistentVolume).Spec.ClaimRef; ref != nil {
		return []reconcile.Request{{NamespacedName: client.ObjectKey{Namespace: ref.Namespace, Name: ref.Name}}}
	}
	return nil
}

func (r *reconciler) claimsOf(ctx context.Context, class client.Object) (requests []reconcile.Request) {
	var claims corev1.PersistentVolumeClaimList
	// A cache fails only when the process is stopping.
	_ = r.client.List(ctx, &claims, client.UnsafeDisableDeepCopy)
	for i := range claims.Items {
		if claim := &claims.Items[i]; storagehelpers.GetPersistentVolumeClaimClass(claim) == class.GetName() {
			requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(claim)})
		}
	}
	return requests
}

func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (result reconcile.Result, _ error) {
	key := request.NamespacedName
	facts, err := r.observe(ctx, key)
	if err != nil {
		return result, err
	}
	if facts == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.claims, key)
		return result, nil
	}
	plan := grow.Decide(*facts)
	if plan.Step == grow.Grow {
		// The write is guarded, so a claim that the cache has wrong does not grow.
		switch _, err := write.Object(ctx, r.client, facts.Claim, plan.Apply); {
		case err == nil:
			r.events.Event(facts.Claim, corev1.EventTypeNormal, string(plan.Step), plan.Reason)
			plan = grow.Plan{Step: grow.Watch}
		case apierrors.IsConflict(err), apierrors.IsNotFound(err):
			// The change that came first wakes the claim again.
			return result, nil
		case apierrors.IsForbidden(err), apierrors.IsInvalid(err), apierrors.IsBadRequest(err):
			plan, result.RequeueAfter = refused(plan, err), r.interval
		default:
			return result, fmt.Errorf("grow claim %s: %w", key, err)
		}
	}
	if r.warn(facts.Claim, plan) && result.IsZero() {
		result.RequeueAfter = reminder
	}
	return result, nil
}

func refused(plan grow.Plan, err error) grow.Plan {
	step := grow.Failed
	if strings.Contains(err.Error(), "exceeded quota") {
		step = grow.OverQuota
	}
	return grow.Plan{Step: step, Reason: fmt.Sprintf("The volume is filling up, and cannot grow to %s: %v", &plan.Size, err)}
}

// observe returns nil for a claim that is gone or has no policy.
func (r *reconciler) observe(ctx context.Context, key types.NamespacedName) (*grow.Facts, error) {
	claim, err := read.Namespaced[corev1.PersistentVolumeClaim](ctx, r.client, key.Namespace, key.Name)
	if claim == nil {
		return nil, err
	}
	class, err := read.Global[storagev1.StorageClass](ctx, r.client, storagehelpers.GetPersistentVolumeClaimClass(claim))
	policy, malformed := grow.PolicyOf(claim, class)
	if err != nil || policy == nil && malformed == nil {
		return nil, err
	}
	volume, err := read.Global[corev1.PersistentVolume](ctx, r.client, claim.Spec.VolumeName)

	r.mu.Lock()
	defer r.mu.Unlock()
	m := r.claims[key]
	if capacity := amount.Bytes(*claim.Status.Capacity.Storage()); m.uid != claim.UID || m.capacity != capacity {
		m = memory{uid: claim.UID, capacity: capacity, since: time.Now()}
	}
	m.polled = policy != nil && volume != nil && !grow.IsLocal(volume)
	r.claims[key] = m
	return &grow.Facts{
		Claim: claim, Volume: volume, Class: class,
		Since: m.since, Kubelet: m.answer.reading, Unread: m.answer.unread, UnreadFor: time.Since(m.answer.unreadSince),
		Forbidden: errors.Is(m.answer.unread, usage.ErrForbidden),
	}, err
}

// warn reports whether the plan is a warning. It records each once, and then at each reminder.
func (r *reconciler) warn(claim *corev1.PersistentVolumeClaim, plan grow.Plan) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	key := client.ObjectKeyFromObject(claim)
	m := r.claims[key]
	if plan.Reason != "" && (plan.Reason != m.warning || time.Since(m.warned) >= reminder) {
		r.events.Event(claim, corev1.EventTypeWarning, string(plan.Step), plan.Reason)
		m.warned = time.Now()
	}
	m.warning = plan.Reason
	r.claims[key] = m
	return plan.Reason != ""
}
