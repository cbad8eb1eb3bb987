package provisioner

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// claims reconciles claims and their orders.
type claims struct {
	*provisioner
	// watchSnapshots is called once a snapshot is known to be a served kind.
	watchSnapshots func() error
	// contention is the number of races for claims that this node has lately lost.
	contention atomic.Int32

	mu       sync.Mutex
	attempts map[types.UID]attempt
}

// attempt is what this process remembers of a claim. Losing it costs calls, but no disk.
type attempt struct {
	// placed says that this process wrote the open order, and so has seen all of its history.
	placed  bool
	history provisioning.History
	// delivered covers the time until the new volume reaches the cache.
	delivered   bool
	volunteerAt time.Time
	// selectedAt is when the claim began to wait for a copy. sentBackFrom is the version of the
	// claim that was then sent back to the scheduler.
	selectedAt   time.Time
	sentBack     bool
	sentBackFrom string
}

func (r *claims) update(claim types.UID, change func(*attempt)) attempt {
	r.mu.Lock()
	defer r.mu.Unlock()
	a := r.attempts[claim]
	change(&a)
	r.attempts[claim] = a
	if a == (attempt{}) {
		delete(r.attempts, claim)
	}
	return a
}

func (r *claims) attempt(claim types.UID) attempt { return r.update(claim, func(*attempt) {}) }
func (r *claims) forget(claim types.UID)          { r.update(claim, func(a *attempt) { *a = attempt{} }) }

// Reconcile brings a claim's open order to an end, or places one.
func (r *claims) Reconcile(ctx context.Context, key claimKey) (result reconcile.Result, err error) {
	claim, err := read.Namespaced[corev1.PersistentVolumeClaim](ctx, r.cache, key.Namespace, key.Name)
	if err != nil {
		return result, err
	}
	if claim != nil && claim.UID != key.UID {
		claim = nil
	}
	order, err := r.journal.get(key.UID)
	switch {
	case err != nil:
	case order != nil:
		err = r.resume(ctx, claim, order)
	case claim != nil:
		result.RequeueAfter, err = r.serve(ctx, claim)
	default:
		r.forget(key.UID)
	}
	if err == nil || ctx.Err() != nil {
		return result, nil
	}
	if claim != nil && errors.As(err, new(sourceAway)) {
		r.events.Event(claim, corev1.EventTypeNormal, "WaitingForSourceNode", err.Error())
		return reconcile.Result{RequeueAfter: sourceRecheck}, nil
	}
	if claim != nil && !apierrors.IsConflict(err) {
		r.events.Event(claim, corev1.EventTypeWarning, "ProvisioningFailed", err.Error())
	}
	if errors.As(err, new(unfitSource)) {
		return reconcile.Result{RequeueAfter: sourceRecheck}, nil
	}
	var failed elsewhere
	if errors.As(err, &failed) && claim != nil && failed.node != "" && failed.node == claim.Annotations[storagehelpers.AnnSelectedNode] {
		return reconcile.Result{}, r.reschedule(ctx, claim)
	}
	return reconcile.Result{}, fmt.Errorf("provision claim %s/%s: %w", key.Namespace, key.Name, err)
}

func (r *claims) serve(ctx context.Context, claim *corev1.PersistentVolumeClaim) (again time.Duration, _ error) {
	class, err := r.classOf(ctx, claim)
	if err != nil {
		return 0, err
	}
	switch step, reason := r.rules.ForClaim(claim, class); step {
	case provisioning.Refuse:
		r.events.Event(claim, corev1.EventTypeWarning, "ProvisioningFailed", reason)
		return 0, nil
	case provisioning.Volunteer:
		return r.volunteer(ctx, claim, class)
	case provisioning.TakeOver:
		r.forget(claim.UID)
		return r.takeOver(ctx, claim, class)
	case provisioning.Provision:
		volume, err := read.Global[corev1.PersistentVolume](ctx, r.cache, r.rules.VolumeName(claim.UID))
		if volume != nil && r.Names.UIDLength > 0 && volume.Spec.ClaimRef != nil && volume.Spec.ClaimRef.UID != claim.UID {
			return 0, fmt.Errorf("the shortened name %s is that of another claim's volume: create the claim again", volume.Name)
		}
		if err != nil || volume != nil || r.attempt(claim.UID).delivered {
			return 0, err
		}
		if r.Node != nil && inspect.WaitsForConsumer(class) && claim.Spec.DataSource == nil {
			held, again, err := r.yieldToCopies(ctx, claim)
			if held || err != nil {
				return again, err
			}
		}
		return 0, r.place(ctx, claim, class, false)
	default:
		// A claim that was sent back is remembered until the scheduler has answered.
		awaited := claim.Spec.VolumeName == "" && claim.Annotations[storagehelpers.AnnSelectedNode] == ""
		r.update(claim.UID, func(a *attempt) { *a = attempt{sentBack: a.sentBack && awaited} })
		return 0, nil
	}
}

// place orders a disk for a claim, in place of its open order if replace is set.
func (r *claims) place(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, replace bool) error {
	order, err := r.draft(ctx, claim, class)
	if err != nil {
		return err
	}
	request, err := r.request(ctx, order)
	if err != nil {
		return err
	}
	if err := r.holdSource(ctx, order.Source); err != nil {
		return err
	}
	if err := r.journal.add(ctx, order, replace); err != nil {
		return err
	}
	r.update(claim.UID, func(a *attempt) {
		*a = attempt{placed: true, history: provisioning.History{Unanswered: replace && a.history.Unanswered}}
	})
	return r.create(ctx, claim, order, request)
}

// resume repeats an open order. The claim is nil if it is gone.
func (r *claims) resume(ctx context.Context, claim *corev1.PersistentVolumeClaim, order *provisioning.Order) error {
	uid := order.Volume.Spec.ClaimRef.UID
	volume, err := read.Global[corev1.PersistentVolume](ctx, r.live, order.Volume.Name)
	if err != nil {
		return err
	}
	delivered := volume != nil && r.Home.MayHave(volume)
	deliveredAndDeleted := volume == nil && claim != nil && claim.Spec.VolumeName == order.Volume.Name
	if delivered || deliveredAndDeleted {
		r.journal.drop(uid)
		r.forget(uid)
		return nil
	}

	// A class that was put right must get its chance. The disk's name stays the same, so the new
	// order finds whatever the old one made.
	if claim != nil && r.attempt(uid).history.Vague > 0 {
		class, err := r.classOf(ctx, claim)
		step, _ := r.rules.ForClaim(claim, class)
		if err == nil && step == provisioning.Provision && class.UID != order.Class {
			return r.place(ctx, claim, class, true)
		}
	}
	request, err := r.request(ctx, order)
	if claim == nil && apierrors.IsNotFound(err) && order.Stale(time.Now()) {
		return r.giveUp(ctx, order, err)
	}
	if err != nil {
		return err
	}
	return r.create(ctx, claim, order, request)
}

// giveUp closes an order without knowing whether its disk exists.
func (r *claims) giveUp(ctx context.Context, order *provisioning.Order, cause error) error {
	slog.Warn("giving up an order: if the driver has a disk of this name and it gets no volume, delete the disk by hand",
		"driver", r.driver.Name, "name", order.Volume.Name, "error", cause)
	return r.close(ctx, order)
}

func (r *claims) close(ctx context.Context, order *provisioning.Order) error {
	defer r.forget(order.Volume.Spec.ClaimRef.UID)
	return r.journal.remove(ctx, order.Volume.Spec.ClaimRef.UID)
}

func (r *claims) classOf(ctx context.Context, claim *corev1.PersistentVolumeClaim) (*storagev1.StorageClass, error) {
	return read.Global[storagev1.StorageClass](ctx, r.cache, storagehelpers.GetPersistentVolumeClaimClass(claim))
}

// elsewhere is a failure that another node might not have.
type elsewhere struct {
	error
	node string
}

func (e elsewhere) Unwrap() error { return e.error }

func (r *claims) selectThisNode(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	_, err := write.Object(ctx, r.cache, claim, func(next *corev1.PersistentVolumeClaim) {
		next.Annotations[storagehelpers.AnnSelectedNode] = r.Node.Name
	})
	return err
}

// reschedule takes back the choice of node, so that the scheduler or the nodes choose again.
func (r *claims) reschedule(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if _, err := write.Object(ctx, r.cache, claim, func(next *corev1.PersistentVolumeClaim) {
		delete(next.Annotations, storagehelpers.AnnSelectedNode)
	}); err != nil {
		return err
	}
	r.update(claim.UID, func(a *attempt) { a.volunteerAt = time.Now().Add(noRoomDelay) })
	return nil
}
