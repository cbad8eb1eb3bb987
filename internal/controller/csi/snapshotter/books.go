package snapshotter

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/locality"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

// books keeps the record of a driver's calls in one kind of content: a snapshot's, or a group's.
type books[T any, C read.Pointer[T]] struct {
	client client.Client
	live   client.Reader
	events record.EventRecorder
	driver string
	// noun begins the reasons of events.
	noun, finalizer, beingCreated string
	decide                        func(C) (rules.ContentStep, string)
	markFailed                    func(c C, message string, now time.Time)
	faultless                     func(C)
}

// calls are the steps that need the driver.
type calls[C any] interface {
	take(context.Context, C) error
	inquire(context.Context, C) error
	destroy(context.Context, C) error
}

func (b books[T, C]) perform(ctx context.Context, step rules.ContentStep, c C, driver calls[C]) (_ reconcile.Result, err error) {
	switch step {
	case rules.Take:
		err = driver.take(ctx, c)
	case rules.Inquire:
		err = driver.inquire(ctx, c)
	case rules.Settle:
		err = b.save(ctx, c, write.Object, b.answered)
	case rules.Destroy:
		err = driver.destroy(ctx, c)
	case rules.Forget:
		// No retry on a conflict: the policy may be what has changed.
		_, err = write.Object(ctx, b.client, c, b.letGo)
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	if err != nil {
		return reconcile.Result{}, fmt.Errorf("%s for content %s: %w", step, c.GetName(), err)
	}
	switch next, _ := b.decide(c); next {
	case rules.Rest:
		return reconcile.Result{}, nil
	case rules.Take, rules.Inquire:
		// The pause grows with the snapshot's age, since an upload can take hours.
		age := time.Since(c.GetCreationTimestamp().Time)
		return reconcile.Result{RequeueAfter: min(max(age/10, 200*time.Millisecond), 30*time.Second)}, nil
	}
	return reconcile.Result{RequeueAfter: time.Millisecond}, nil
}

func (b books[T, C]) answered(c C) { delete(c.GetAnnotations(), b.beingCreated) }

func (b books[T, C]) letGo(c C) { controllerutil.RemoveFinalizer(c, b.finalizer) }

// create makes a call that takes a snapshot. The call returns the snapshot's ID, which must be the known one if there is any,
// and the change of status that records it.
func (b books[T, C]) create(ctx context.Context, c C, known string, call func() (id string, taken func(C), _ error)) error {
	_, inDoubt := c.GetAnnotations()[b.beingCreated]
	if known == "" {
		// This is on record before the call, so the content cannot go while a snapshot may exist that it does not name.
		marked, err := write.Object(ctx, b.client, c, func(c C) {
			c.SetAnnotations(labels.Merge(c.GetAnnotations(), labels.Set{b.beingCreated: "yes"}))
			if c.GetDeletionTimestamp() == nil {
				controllerutil.AddFinalizer(c, b.finalizer)
			}
		})
		if err != nil {
			return err
		}
		*c = *marked
	}

	id, taken, err := call()
	switch {
	case b.stillCopying(err):
		return b.save(ctx, c, write.Status, b.faultless)
	case err != nil && provesAbsence(err, inDoubt):
		err = errors.Join(err, b.save(ctx, c, write.Object, b.answered))
	case err == nil && id == "":
		err = errors.New("the driver answered with no snapshot ID")
	case err == nil && known != "" && id != known:
		err = fmt.Errorf("the driver answered with snapshot %s, and before with %s", id, known)
	}
	if err != nil {
		return b.failed(ctx, c, "CreationFailed", err)
	}
	if err := b.save(ctx, c, write.Status, taken); err != nil {
		return err
	}
	return b.save(ctx, c, write.Object, b.answered)
}

// stillCopying is true if Stowage's driver has outlasted a call. It cannot answer "not ready" sooner: that answer lets a
// frozen application go on, and the instant that a copy shows is at its end. Backup tools take an error in the status for a failure.
func (b books[T, C]) stillCopying(err error) bool {
	return b.driver == locality.LocalDriver && status.Code(err) == codes.DeadlineExceeded
}

// provesAbsence reports whether an error of a call to take a snapshot shows that there is
// none. If an earlier call is in doubt, only a verdict on the request itself
// does: a driver that is failing or refusing callers may never have looked.
func provesAbsence(err error, inDoubt bool) bool {
	switch csiclient.Classify(err) {
	case csiclient.Infeasible:
		return true
	case csiclient.Final:
		code := status.Code(err)
		return !inDoubt || code == codes.ResourceExhausted || code == codes.FailedPrecondition || code == codes.AlreadyExists
	}
	return false
}

// adopt labels a content that names no node, if its data is on this one. Without
// the label no node may act: the wrong one would answer that there is nothing to
// delete, and the snapshot would leak. The label wakes the content again.
func (b books[T, C]) adopt(ctx context.Context, c C, home *locality.Node, isHere func(context.Context, C) (bool, error)) error {
	here, err := isHere(ctx, c)
	if !here {
		return err
	}
	_, err = write.Object(ctx, b.client, c, func(c C) {
		c.SetLabels(labels.Merge(c.GetLabels(), labels.Set{rules.NodeLabel: rules.NodeLabelValue(home.Name)}))
	})
	return err
}

func (b books[T, C]) failed(ctx context.Context, c C, reason string, cause error) error {
	b.events.Event(c, corev1.EventTypeWarning, b.noun+reason, cause.Error())
	return errors.Join(cause, b.save(ctx, c, write.Status, func(c C) { b.markFailed(c, cause.Error(), time.Now()) }))
}

// save records what the driver has said, which holds whatever else has changed in the content meanwhile.
func (b books[T, C]) save(ctx context.Context, c C, how func(context.Context, client.Client, C, func(C)) (C, error), change func(C)) error {
	seen := c
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		if seen == nil {
			seen = new(T)
			if err := b.live.Get(ctx, client.ObjectKeyFromObject(c), seen); err != nil {
				return err
			}
			if seen.GetUID() != c.GetUID() {
				return errors.New("the content has been replaced")
			}
		}
		saved, err := how(ctx, b.client, seen, change)
		seen = nil
		if err == nil {
			*c = *saved
		}
		return err
	})
}
