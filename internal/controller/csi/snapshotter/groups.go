package snapshotter

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/rules/attachment"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

type groupContent = rules.GroupContent

type groupReconciler struct {
	*driven.Scope
	books[groupContent, *groupContent]
	volumes client.Reader
}

func (g *groupReconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	var c *groupContent
	var step rules.ContentStep
	for _, from := range []client.Reader{g.client, g.live} {
		c = &groupContent{}
		if err := from.Get(ctx, request.NamespacedName, c); err != nil || !g.mayServe(c) {
			return reconcile.Result{}, client.IgnoreNotFound(err)
		}
		step, _ = rules.DecideGroupContent(c)
		if needsNode(c, g.Home, step) {
			return reconcile.Result{}, g.adopt(ctx, c, g.Home, g.isHere)
		}
		if step == rules.Rest {
			return reconcile.Result{}, nil
		}
	}
	return g.perform(ctx, step, c, g)
}

func (g *groupReconciler) mayServe(c *groupContent) bool {
	node := c.Labels[rules.NodeLabel]
	return c.Spec.Driver == g.Driver.Name && (g.Home == nil || node == "" || node == rules.NodeLabelValue(g.Home.Name))
}

// isHere gives a new group to the node of its first volume, whose driver then says so if another volume is elsewhere.
func (g *groupReconciler) isHere(ctx context.Context, c *groupContent) (bool, error) {
	if c.Spec.Source.GroupSnapshotHandles != nil || rules.GroupHandle(c) != "" {
		_, err := g.ask(ctx, c)
		if status.Code(err) == codes.NotFound {
			return false, nil
		}
		return err == nil, err
	}
	if len(c.Spec.Source.VolumeHandles) == 0 {
		return false, nil
	}
	var volumes corev1.PersistentVolumeList
	first := attachment.Disk{Driver: c.Spec.Driver, Handle: c.Spec.Source.VolumeHandles[0]}
	err := g.volumes.List(ctx, &volumes, index.VolumesByDisk.Is(first.String()), client.UnsafeDisableDeepCopy)
	return slices.ContainsFunc(volumes.Items, func(volume corev1.PersistentVolume) bool { return g.Home.Has(&volume) }), err
}

func (g *groupReconciler) take(ctx context.Context, c *groupContent) error {
	request, err := g.createRequest(ctx, c)
	if err != nil {
		return g.failed(ctx, c, "CreationFailed", err)
	}
	return g.create(ctx, c, rules.GroupHandle(c), func() (string, func(*groupContent), error) {
		response, err := g.Driver.CreateVolumeGroupSnapshot(ctx, request)
		return response.GetGroupSnapshot().GetGroupSnapshotId(), groupTaken(response.GetGroupSnapshot()), err
	})
}

func (g *groupReconciler) createRequest(ctx context.Context, c *groupContent) (*csi.CreateVolumeGroupSnapshotRequest, error) {
	if c.Spec.VolumeGroupSnapshotClassName == nil {
		return nil, errors.New("the content names no VolumeGroupSnapshotClass")
	}
	class, err := g.classOf(ctx, c)
	if err != nil {
		return nil, err
	}
	parameters, err := rules.GroupParameters(class, c, g.ExtraCreateMetadata)
	if err != nil {
		return nil, fmt.Errorf("VolumeGroupSnapshotClass %s: %w", class.Name, err)
	}
	secrets, err := g.Secret(ctx, rules.GroupSecret(c))
	return &csi.CreateVolumeGroupSnapshotRequest{
		Name: g.GroupNames.Group(c), SourceVolumeIds: c.Spec.Source.VolumeHandles, Parameters: parameters, Secrets: secrets,
	}, err
}

// classOf returns an empty class for a content that names none.
func (g *groupReconciler) classOf(ctx context.Context, c *groupContent) (class *rules.GroupClass, err error) {
	class = &rules.GroupClass{}
	if name := c.Spec.VolumeGroupSnapshotClassName; name != nil {
		err = g.live.Get(ctx, client.ObjectKey{Name: *name}, class)
	}
	return class, err
}

func (g *groupReconciler) inquire(ctx context.Context, c *groupContent) error {
	found, err := g.ask(ctx, c)
	if err != nil {
		return g.failed(ctx, c, "ContentCheckandUpdateFailed", err)
	}
	return g.save(ctx, c, write.Status, groupTaken(found))
}

func (g *groupReconciler) ask(ctx context.Context, c *groupContent) (*csi.VolumeGroupSnapshot, error) {
	// A content can outlive its class, and most drivers answer without the class's secret.
	class, err := g.classOf(ctx, c)
	if client.IgnoreNotFound(err) != nil {
		return nil, err
	}
	ref, err := rules.GetGroupSecret(class, c)
	if err != nil {
		return nil, fmt.Errorf("VolumeGroupSnapshotClass %s: %w", class.Name, err)
	}
	request := &csi.GetVolumeGroupSnapshotRequest{GroupSnapshotId: rules.GroupHandle(c), SnapshotIds: rules.MemberHandles(c)}
	if imported := c.Spec.Source.GroupSnapshotHandles; imported != nil {
		request.GroupSnapshotId = imported.VolumeGroupSnapshotHandle
	}
	if request.Secrets, err = g.Secret(ctx, ref); err != nil {
		return nil, err
	}
	response, err := g.Driver.GetVolumeGroupSnapshot(ctx, request)
	if id := response.GetGroupSnapshot().GetGroupSnapshotId(); err == nil && id != request.GetGroupSnapshotId() {
		err = fmt.Errorf("the driver was asked for the group %q, and answered with %q", request.GetGroupSnapshotId(), id)
	}
	return response.GetGroupSnapshot(), err
}

func (g *groupReconciler) destroy(ctx context.Context, c *groupContent) error {
	secrets, err := g.Secret(ctx, rules.GroupSecret(c))
	if err == nil {
		_, err = g.Driver.DeleteVolumeGroupSnapshot(ctx, &csi.DeleteVolumeGroupSnapshotRequest{
			GroupSnapshotId: rules.GroupHandle(c), SnapshotIds: rules.MemberHandles(c), Secrets: secrets,
		})
	}
	if err != nil {
		return g.failed(ctx, c, "DeleteError", err)
	}
	return client.IgnoreNotFound(g.save(ctx, c, write.Object, g.letGo))
}

// groupTaken is taken for a group.
func groupTaken(group *csi.VolumeGroupSnapshot) func(*groupContent) {
	var members []groupv1.VolumeSnapshotInfo
	for _, snapshot := range group.GetSnapshots() {
		member := groupv1.VolumeSnapshotInfo{
			VolumeHandle: snapshot.GetSourceVolumeId(), SnapshotHandle: snapshot.GetSnapshotId(), ReadyToUse: new(snapshot.GetReadyToUse()),
		}
		if at := snapshot.GetCreationTime(); at != nil {
			member.CreationTime = new(at.AsTime().UnixNano())
		}
		if size := snapshot.GetSizeBytes(); size > 0 {
			member.RestoreSize = &size
		}
		members = append(members, member)
	}
	account := rules.Taken{Handle: group.GetGroupSnapshotId(), Time: orNow(group.GetCreationTime()), Ready: group.GetReadyToUse()}
	return func(c *groupContent) { rules.MarkGroupTaken(c, account, members) }
}

func faultlessGroup(c *groupContent) {
	if c.Status != nil {
		c.Status.Error = nil
	}
}
