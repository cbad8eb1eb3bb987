package snapshotter

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/csiclient"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

type content = snapshotv1.VolumeSnapshotContent

type reconciler struct {
	*driven.Scope
	client client.Client
	live   client.Reader
	events record.EventRecorder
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
		if r.Home != nil && c.Labels[rules.NodeLabel] == "" && !anyNodeServes(c) {
			return reconcile.Result{}, r.adopt(ctx, c)
		}
		step, _ = rules.DecideContent(c)
		if step == rules.Rest {
			return reconcile.Result{}, nil
		}
		if wait := r.untilTurn(c); wait > 0 {
			return reconcile.Result{RequeueAfter: wait}, nil
		}
	}

	var err error
	switch step {
	case rules.Take:
		err = r.take(ctx, c)
	case rules.Inquire:
		err = r.inquire(ctx, c)
	case rules.Settle:
		err = r.save(ctx, c, write.Object, answered)
	case rules.Destroy:
		err = r.destroy(ctx, c)
	case rules.Forget:
		// No retry on a conflict: the policy may be what has changed.
		_, err = write.Object(ctx, r.client, c, letGo)
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	if err != nil {
		return reconcile.Result{}, fmt.Errorf("%s for content %s: %w", step, c.Name, err)
	}
	if next, _ := rules.DecideContent(c); next == rules.Rest {
		return reconcile.Result{}, nil
	}
	return reconcile.Result{RequeueAfter: pause(c)}, nil
}

// pause is how long to wait before asking again after a snapshot that is not
// ready. It grows with the snapshot's age, since an upload can take hours.
func pause(c *content) time.Duration {
	if c.DeletionTimestamp != nil && metav1.HasAnnotation(c.ObjectMeta, rules.BeingDeletedAnnotation) {
		return time.Millisecond
	}
	return min(max(time.Since(c.CreationTimestamp.Time)/10, 200*time.Millisecond), 30*time.Second)
}

func answered(c *content) { delete(c.Annotations, rules.BeingCreatedAnnotation) }

func letGo(c *content) { controllerutil.RemoveFinalizer(c, rules.ContentFinalizer) }

func (r *reconciler) take(ctx context.Context, c *content) error {
	request, err := r.createRequest(ctx, c)
	if err != nil {
		return r.failed(ctx, c, "SnapshotCreationFailed", err)
	}
	inDoubt, known := metav1.HasAnnotation(c.ObjectMeta, rules.BeingCreatedAnnotation), rules.Handle(c)
	if known == "" {
		// This is on record before the call, so the content cannot go while a snapshot may exist that it does not name.
		marked, err := write.Object(ctx, r.client, c, func(c *content) {
			metav1.SetMetaDataAnnotation(&c.ObjectMeta, rules.BeingCreatedAnnotation, "yes")
			if c.DeletionTimestamp == nil {
				controllerutil.AddFinalizer(c, rules.ContentFinalizer)
			}
		})
		if err != nil {
			return err
		}
		*c = *marked
	}

	response, err := r.Driver.CreateSnapshot(ctx, request)
	id := response.GetSnapshot().GetSnapshotId()
	switch {
	case r.stillCopying(err):
		return r.save(ctx, c, write.Status, faultless)
	case err != nil && provesAbsence(err, inDoubt):
		err = errors.Join(err, r.save(ctx, c, write.Object, answered))
	case err == nil && id == "":
		err = errors.New("the driver answered with no snapshot ID")
	case err == nil && known != "" && id != known:
		err = fmt.Errorf("the driver answered with snapshot %s, and before with %s", id, known)
	}
	if err != nil {
		return r.failed(ctx, c, "SnapshotCreationFailed", err)
	}
	if err := r.record(ctx, c, response.GetSnapshot()); err != nil {
		return err
	}
	return r.save(ctx, c, write.Object, answered)
}

// provesAbsence reports whether an error of CreateSnapshot shows that there is no
// snapshot. If an earlier call is in doubt, only a verdict on the request itself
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
		return r.record(ctx, c, &csi.Snapshot{SnapshotId: handle, ReadyToUse: true})
	}
	found, err := r.ask(ctx, c, handle)
	if err == nil && found == nil {
		err = fmt.Errorf("the driver has no snapshot %q", handle)
	}
	if err != nil {
		return r.failed(ctx, c, "SnapshotContentCheckandUpdateFailed", err)
	}
	return r.record(ctx, c, found)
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
		return r.failed(ctx, c, "SnapshotDeleteError", err)
	}
	return client.IgnoreNotFound(r.save(ctx, c, write.Object, letGo))
}

func (r *reconciler) record(ctx context.Context, c *content, snapshot *csi.Snapshot) error {
	taken := rules.Taken{
		Handle: snapshot.GetSnapshotId(), Time: time.Now(), Bytes: snapshot.GetSizeBytes(), Ready: snapshot.GetReadyToUse(),
	}
	if at := snapshot.GetCreationTime(); at != nil {
		taken.Time = at.AsTime()
	}
	return r.save(ctx, c, write.Status, func(c *content) { rules.MarkTaken(c, taken) })
}

func (r *reconciler) failed(ctx context.Context, c *content, reason string, cause error) error {
	r.events.Event(c, corev1.EventTypeWarning, reason, cause.Error())
	return errors.Join(cause, r.save(ctx, c, write.Status, func(c *content) { rules.MarkContentFailed(c, cause.Error(), time.Now()) }))
}

// save records what the driver has said, which holds whatever else has changed in the content meanwhile.
func (r *reconciler) save(
	ctx context.Context, c *content, how func(context.Context, client.Client, *content, func(*content)) (*content, error),
	change func(*content),
) error {
	seen := c
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		if seen == nil {
			seen = &content{}
			if err := r.live.Get(ctx, client.ObjectKeyFromObject(c), seen); err != nil {
				return err
			}
			if seen.UID != c.UID {
				return errors.New("the content has been replaced")
			}
		}
		saved, err := how(ctx, r.client, seen, change)
		seen = nil
		if err == nil {
			*c = *saved
		}
		return err
	})
}
