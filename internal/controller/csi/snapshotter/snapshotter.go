package snapshotter

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/protobuf/types/known/timestamppb"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/kit/write"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

type content = snapshotv1.VolumeSnapshotContent

type reconciler struct {
	*driven.Scope
	books[content, *content]
}

func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	var c *content
	var step rules.ContentStep
	// The cache only spares a read when there is nothing to do. No call rests on it.
	for _, from := range []client.Reader{r.client, r.live} {
		c = &content{}
		if err := from.Get(ctx, request.NamespacedName, c); err != nil || !r.mayServe(c) {
			return reconcile.Result{}, client.IgnoreNotFound(err)
		}
		step, _ = rules.DecideContent(c)
		if needsNode(c, r.Home, step) && !anyNodeServes(c) {
			return reconcile.Result{}, r.adopt(ctx, c, r.Home, r.isHere)
		}
		if step == rules.Rest {
			return reconcile.Result{}, nil
		}
		if wait := r.untilTurn(c); wait > 0 {
			return reconcile.Result{RequeueAfter: wait}, nil
		}
	}
	return r.perform(ctx, step, c, r)
}

func (r *reconciler) take(ctx context.Context, c *content) error {
	request, err := r.createRequest(ctx, c)
	if err != nil {
		return r.failed(ctx, c, "CreationFailed", err)
	}
	return r.create(ctx, c, rules.Handle(c), func() (string, func(*content), error) {
		response, err := r.Driver.CreateSnapshot(ctx, request)
		return response.GetSnapshot().GetSnapshotId(), taken(response.GetSnapshot()), err
	})
}

func (r *reconciler) createRequest(ctx context.Context, c *content) (*csi.CreateSnapshotRequest, error) {
	if c.Spec.VolumeSnapshotClassName == nil {
		return nil, errors.New("the content names no VolumeSnapshotClass")
	}
	var class snapshotv1.VolumeSnapshotClass
	if err := r.live.Get(ctx, client.ObjectKey{Name: *c.Spec.VolumeSnapshotClassName}, &class); err != nil {
		return nil, err
	}
	parameters, err := rules.Parameters(&class, c, r.ExtraCreateMetadata)
	if err != nil {
		return nil, fmt.Errorf("VolumeSnapshotClass %s: %w", class.Name, err)
	}
	if err := r.describeClaim(ctx, c, parameters); err != nil {
		return nil, err
	}
	secrets, err := r.Secret(ctx, rules.Secret(c))
	return &csi.CreateSnapshotRequest{
		Name: r.SnapshotNames.Snapshot(c), SourceVolumeId: *c.Spec.Source.VolumeHandle, Parameters: parameters, Secrets: secrets,
	}, err
}

func (r *reconciler) inquire(ctx context.Context, c *content) error {
	handle := *c.Spec.Source.SnapshotHandle
	if !r.canAsk() {
		// The administrator's word is all there is.
		return r.save(ctx, c, write.Status, taken(&csi.Snapshot{SnapshotId: handle, ReadyToUse: true}))
	}
	found, err := r.ask(ctx, c, handle)
	if err == nil && found == nil {
		err = fmt.Errorf("the driver has no snapshot %q", handle)
	}
	if err != nil {
		return r.failed(ctx, c, "ContentCheckandUpdateFailed", err)
	}
	return r.save(ctx, c, write.Status, taken(found))
}

func (r *reconciler) canAsk() bool {
	return r.Driver.ControllerCan(csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS)
}

// ask returns the driver's account of a snapshot, or nil if it has none.
func (r *reconciler) ask(ctx context.Context, c *content, handle string) (*csi.Snapshot, error) {
	var class snapshotv1.VolumeSnapshotClass
	if name := c.Spec.VolumeSnapshotClassName; name != nil {
		if err := r.live.Get(ctx, client.ObjectKey{Name: *name}, &class); err != nil {
			return nil, err
		}
	}
	ref, err := rules.ListSecret(&class, c)
	if err != nil {
		return nil, fmt.Errorf("VolumeSnapshotClass %s: %w", class.Name, err)
	}
	secrets, err := r.Secret(ctx, ref)
	if err != nil {
		return nil, err
	}
	return r.list(ctx, handle, secrets)
}

func (r *reconciler) list(ctx context.Context, handle string, secrets map[string]string) (*csi.Snapshot, error) {
	response, err := r.Driver.ListSnapshots(ctx, &csi.ListSnapshotsRequest{SnapshotId: handle, Secrets: secrets})
	for _, entry := range response.GetEntries() {
		// An empty handle lists everything, and must not pick up someone else's snapshot.
		if entry.GetSnapshot().GetSnapshotId() == handle {
			return entry.GetSnapshot(), nil
		}
	}
	return nil, err
}

func (r *reconciler) destroy(ctx context.Context, c *content) error {
	secrets, err := r.Secret(ctx, rules.Secret(c))
	if err == nil {
		_, err = r.Driver.DeleteSnapshot(ctx, &csi.DeleteSnapshotRequest{SnapshotId: rules.Handle(c), Secrets: secrets})
	}
	if err != nil {
		return r.failed(ctx, c, "DeleteError", err)
	}
	return client.IgnoreNotFound(r.save(ctx, c, write.Object, r.letGo))
}

// taken returns the change of status that records a driver's account of a snapshot.
func taken(snapshot *csi.Snapshot) func(*content) {
	return func(c *content) {
		rules.MarkTaken(c, rules.Taken{
			Handle: snapshot.GetSnapshotId(), Group: snapshot.GetGroupSnapshotId(), Time: orNow(snapshot.GetCreationTime()),
			Bytes: snapshot.GetSizeBytes(), Ready: snapshot.GetReadyToUse(),
		})
	}
}

func orNow(at *timestamppb.Timestamp) time.Time {
	if at == nil {
		return time.Now()
	}
	return at.AsTime()
}

func faultless(c *content) {
	if c.Status != nil {
		c.Status.Error = nil
	}
}
