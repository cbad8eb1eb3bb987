// Package mover is the central part of moves, imports and standbys. It performs the steps of package rules/move,
// one claim at a time. The nodes' part is package csi/transfers.
package mover

import (
	"context"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/evict"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/rules/move"
)

// Pods and PVs are not watched, so that a cluster with no move pays nothing for them.
const (
	atOnce = time.Millisecond
	// whileSwitching is the pause while a claim waits for its binder or its pods.
	whileSwitching = 250 * time.Millisecond
	whileMoving    = 2 * time.Second
	whileStanding  = time.Minute
)

type mover struct {
	Observer
	client client.Client
	core   rest.Interface
	events record.EventRecorder
}

// Reconcile takes the name of a claim.
func (m *mover) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	w, err := m.Observe(ctx, request.NamespacedName, false)
	if err != nil {
		return reconcile.Result{}, fmt.Errorf("move claim %s: %w", request, err)
	}
	pass := &pass{mover: m, world: w, claim: request.NamespacedName}
	asked, obstacle := w.Moves[request.Name], ""
	for _, t := range w.TransfersOf(request.Name) {
		pass.lookAgain(pauseFor(t))
		problem := pass.perform(ctx, func() move.Step { return w.Next(t) })
		if asked != nil && t.Spec.Move == asked.UID {
			obstacle = problem
		}
	}
	if asked != nil {
		if !asked.Status.Phase.Ended() {
			pass.lookAgain(whileMoving)
		}
		pass.perform(ctx, func() move.Step { return w.ForMove(asked, obstacle) })
	}
	// A transfer that was just made or changed is not in the world yet.
	if pass.pause != atOnce {
		pass.keepStandby(ctx)
	}
	return reconcile.Result{RequeueAfter: pass.pause}, nil
}

func pauseFor(t *api.VolumeTransfer) time.Duration {
	switch stage := t.Spec.Stage; {
	case slices.Contains([]api.Stage{api.Switching, api.Stopping, api.HandingOver, api.Promoting, api.Rebinding}, stage):
		return whileSwitching
	case slices.Contains([]api.Stage{api.Refreshing, api.Retiring, api.Retired, api.Dropping, api.Finishing}, stage):
		return whileStanding
	}
	return whileMoving
}

// pass is one look at one claim.
type pass struct {
	*mover
	world *move.World
	claim client.ObjectKey
	// pause is zero if only an event is awaited.
	pause time.Duration
}

func (p *pass) lookAgain(after time.Duration) {
	if p.pause == 0 || after < p.pause {
		p.pause = after
	}
}

func (p *pass) keepStandby(ctx context.Context) {
	step, err := p.world.ForStandby(p.claim.Name)
	if err != nil {
		p.events.Eventf(p.world.Claims[p.claim.Name], corev1.EventTypeWarning, "NoStandby", "The claim has no standby: %v", err)
		p.lookAgain(whileStanding)
	}
	p.perform(ctx, func() move.Step { return step })
}

// perform returns what kept the step from being made, if the user should know.
func (p *pass) perform(ctx context.Context, decide func() move.Step) (obstacle string) {
	step := decide()
	for _, w := range step.Writes {
		switch err := p.write(ctx, w); {
		case err == nil:
			p.announce(ctx, w, step.Reason)
		case apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) && !p.world.NamespaceEnds:
			p.world.NamespaceEnds = true
			return p.perform(ctx, decide)
		case apierrors.IsConflict(err), apierrors.IsAlreadyExists(err), apierrors.IsNotFound(err) && w.Verb != move.Create,
			ctx.Err() != nil:
			p.lookAgain(10 * atOnce)
			return ""
		default:
			if !apierrors.IsTooManyRequests(err) {
				slog.WarnContext(ctx, "cannot take a move's next step",
					"claim", p.claim.String(), "step", step.Reason, "error", err)
			}
			p.pause = whileMoving
			return err.Error()
		}
	}
	// A report changes nothing that a rule reads, unless it is the last, and that wakes the claim by itself.
	if len(step.Writes) > 0 && step.Writes[0].Verb != move.UpdateStatus {
		p.lookAgain(atOnce)
	}
	return ""
}

func (m *mover) write(ctx context.Context, w move.Write) (err error) {
	switch w.Verb {
	case move.Create:
		err = m.create(ctx, w)
	case move.TryCreate:
		err = client.IgnoreAlreadyExists(m.create(ctx, w, client.DryRunAll))
	case move.Update:
		err = write.Save(ctx, m.client, w.Seen, w.Object)
	case move.UpdateStatus:
		err = write.SaveStatus(ctx, m.client, w.Seen, w.Object)
	case move.Delete:
		seen := client.Preconditions{UID: new(w.Object.GetUID()), ResourceVersion: new(w.Object.GetResourceVersion())}
		err = m.client.Delete(ctx, w.Object, seen)
	default:
		var options metav1.DeleteOptions
		switch w.Verb {
		case move.TryEvict:
			options.DryRun = []string{metav1.DryRunAll}
		case move.EvictAtOnce:
			options.GracePeriodSeconds = new(int64(0))
		}
		_, err = evict.Pod(ctx, m.core, w.Object, options)
		return err
	}
	if err != nil {
		return fmt.Errorf("%s %s %s: %w", w.Verb, reflect.TypeOf(w.Object).Elem().Name(), w.Object.GetName(), err)
	}
	return nil
}

// announce logs each new stage, and tells the claim how its move has ended.
func (p *pass) announce(ctx context.Context, w move.Write, reason string) {
	switch object := w.Object.(type) {
	case *api.VolumeTransfer:
		if seen, _ := w.Seen.(*api.VolumeTransfer); w.Verb == move.Create || seen != nil && seen.Spec.Stage != object.Spec.Stage {
			slog.InfoContext(ctx, "a transfer has a new stage",
				"claim", p.claim.String(), "transfer", object.Name, "stage", object.Spec.Stage, "reason", reason)
		}
	case *api.VolumeMove:
		switch claim, status := p.world.Claims[p.claim.Name], object.Status; {
		case claim == nil || w.Verb != move.UpdateStatus:
		case status.Phase == api.MoveSucceeded:
			p.events.Eventf(claim, corev1.EventTypeNormal, "Moved", "The volume is on node %s, and %s", status.ToNode, status.Message)
		case status.Phase == api.MoveFailed:
			p.events.Eventf(claim, corev1.EventTypeWarning, "MoveFailed", "The volume stays where it was: %s", status.Message)
		}
	}
}
