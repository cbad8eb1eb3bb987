package snapshotbinder

import (
	"context"
	"time"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/groupapi"
	"github.com/stowage/stowage/internal/controller/kit/write"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

type groupReconciler struct {
	*reconciler
	api groupapi.API
}

// Reconcile takes one step for a group, as the reconciler of snapshots does.
func (g *groupReconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	o, err := g.observe(ctx, g.api.GetClient(), g.client, request.NamespacedName)
	if err != nil {
		return reconcile.Result{}, err
	}
	plan := rules.DecideGroup(o)
	cached := plan.Step
	if needsFreshEvidence(cached) {
		if o, err = g.observe(ctx, g.api.GetAPIReader(), g.live, request.NamespacedName); err != nil {
			return reconcile.Result{}, err
		}
		plan = rules.DecideGroup(o)
	}
	return outcome(plan.Step, cached, "group snapshot "+request.String(), g.apply(ctx, o, plan))
}

func (g *groupReconciler) apply(ctx context.Context, o rules.GroupObserved, plan rules.GroupPlan) (err error) {
	groups := g.api.GetClient()
	switch plan.Step {
	case rules.Fail:
		var saved *rules.Group
		saved, err = write.Status(ctx, groups, o.Group, func(s *rules.Group) { rules.MarkGroupFailed(s, plan.Reason, time.Now()) })
		if saved != o.Group {
			g.events.Event(o.Group, corev1.EventTypeWarning, plan.Cause.GroupEvent(), plan.Reason)
		}
	case rules.Protect:
		_, err = write.Object(ctx, groups, o.Group, func(s *rules.Group) { controllerutil.AddFinalizer(s, rules.GroupFinalizer) })
	case rules.SetClass:
		_, err = write.Object(ctx, groups, o.Group, func(s *rules.Group) { s.Spec.VolumeGroupSnapshotClassName = &plan.Class })
	case rules.CreateContent:
		if err = groups.Create(ctx, plan.Content); err == nil {
			g.events.Event(o.Group, corev1.EventTypeNormal, "CreatingGroupSnapshot", plan.Reason)
		}
	case rules.BindContent:
		_, err = write.Object(ctx, groups, o.Content, func(c *rules.GroupContent) { rules.MarkGroupBound(c, o.Group) })
	case rules.Report:
		err = g.report(ctx, o, plan.Status)
	case rules.WaitForRestore:
		g.events.Event(o.Group, corev1.EventTypeWarning, "SnapshotDeletePending", plan.Reason)
	case rules.ReleaseContent:
		_, err = write.Object(ctx, groups, o.Content, func(c *rules.GroupContent) {
			metav1.SetMetaDataAnnotation(&c.ObjectMeta, rules.GroupBeingDeletedAnnotation, "yes")
		})
	case rules.DeleteContent:
		err = deleteAsSeen(ctx, groups, o.Content)
	case rules.Release:
		_, err = write.Object(ctx, groups, o.Group, func(s *rules.Group) { controllerutil.RemoveFinalizer(s, rules.GroupFinalizer) })
	default:
		for i := 0; i < len(plan.Members) && err == nil; i++ {
			err = g.applyToMember(ctx, o, plan.Step, plan.Members[i])
		}
	}
	return err
}

func (g *groupReconciler) applyToMember(ctx context.Context, o rules.GroupObserved, step rules.Step, m rules.Member) (err error) {
	switch step {
	case rules.CreateMemberContents:
		err = g.client.Create(ctx, m.Content)
	case rules.ReportMembers:
		_, err = write.Status(ctx, g.client, m.Content, func(c *snapshotContent) { rules.MarkMemberTaken(c, m, o.Content) })
	case rules.CreateMembers:
		err = g.client.Create(ctx, m.Snapshot)
	case rules.AdoptMembers:
		_, err = write.Object(ctx, g.client, m.Snapshot, func(s *snapshot) { rules.MarkMember(s, o) })
	case rules.DeleteMembers:
		m.Snapshot, err = write.Object(ctx, g.client, m.Snapshot, func(s *snapshot) {
			controllerutil.RemoveFinalizer(s, rules.MemberFinalizer)
		})
		if err == nil && m.Snapshot.DeletionTimestamp == nil {
			err = deleteAsSeen(ctx, g.client, m.Snapshot)
		}
	case rules.DeleteMemberContents:
		if m.Content, err = write.Object(ctx, g.client, m.Content, release); err == nil {
			err = deleteAsSeen(ctx, g.client, m.Content)
		}
	}
	return err
}

func (g *groupReconciler) report(ctx context.Context, o rules.GroupObserved, status *groupv1.VolumeGroupSnapshotStatus) error {
	saved, err := write.Status(ctx, g.api.GetClient(), o.Group, func(s *rules.Group) { s.Status = status })
	if err != nil {
		return err
	}
	if status.CreationTime != nil && (o.Group.Status == nil || o.Group.Status.CreationTime == nil) {
		g.events.Eventf(o.Group, corev1.EventTypeNormal, "GroupSnapshotCreated", "Driver %s has taken the group", o.Content.Spec.Driver)
	}
	if rules.GroupReady(saved) && !rules.GroupReady(o.Group) {
		g.events.Event(o.Group, corev1.EventTypeNormal, "GroupSnapshotReady", "The group's snapshots can be restored")
	}
	return nil
}
