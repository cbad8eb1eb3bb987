package provisioner

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// slowCall is when a claim is told that its driver is at work. A quick one is spared the event.
const slowCall = time.Second

// create asks for the disk of an order that is in the journal, and gives it a volume. It does so
// even if the claim is gone: the volume is then released, and its reclaim policy has the last word.
func (r *claims) create(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, order *provisioning.Order, request *csi.CreateVolumeRequest,
) error {
	ref := order.Volume.Spec.ClaimRef
	notice := time.AfterFunc(slowCall, func() {
		if claim != nil {
			r.events.Eventf(claim, corev1.EventTypeNormal, "Provisioning",
				"The driver %s is creating the volume %s", r.driver.Name, request.GetName())
		}
	})
	response, err := r.driver.CreateVolume(ctx, request)
	notice.Stop()
	if err != nil {
		return r.failed(ctx, order, err)
	}

	disk := r.diskOf(response.GetVolume())
	volume, err := order.Fulfil(disk)
	if err == nil && volume.Annotations[storagehelpers.AnnDynamicallyProvisioned] != r.driver.Name {
		volume, err = migration.InTree(volume)
	}
	if err != nil {
		return errors.Join(err, r.discard(ctx, order, disk.Handle, request.GetSecrets()))
	}
	if claim == nil && order.Stale(time.Now()) {
		slog.Warn("keeping the disk of a very old order for somebody to look at", "volume", volume.Name)
		volume.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	}

	// Set first, so that the deletion of this very volume is sure to clear it.
	r.update(ref.UID, func(a *attempt) { a.delivered = claim != nil })
	_, err = r.clientset.CoreV1().PersistentVolumes().Create(ctx, volume, metav1.CreateOptions{})
	if err != nil {
		r.update(ref.UID, func(a *attempt) { a.delivered = false })
		switch {
		case apierrors.IsAlreadyExists(err):
			return r.discard(ctx, order, disk.Handle, request.GetSecrets())
		case claim == nil && (apierrors.IsInvalid(err) || apierrors.IsForbidden(err)):
			return errors.Join(err, r.discard(ctx, order, disk.Handle, request.GetSecrets()))
		default:
			return fmt.Errorf("create volume %s: %w", volume.Name, err)
		}
	}
	r.journal.drop(ref.UID)
	r.update(ref.UID, func(a *attempt) { *a = attempt{delivered: a.delivered} })
	provisionSeconds.WithLabelValues(r.driver.Name).Observe(time.Since(order.Placed).Seconds())
	if claim != nil {
		r.events.Eventf(claim, corev1.EventTypeNormal, "ProvisioningSucceeded", "Successfully provisioned volume %s", volume.Name)
	}
	return nil
}

// failed keeps the order if the disk may exist, and otherwise closes it.
func (r *claims) failed(ctx context.Context, order *provisioning.Order, cause error) error {
	exhausted := status.Code(cause) == codes.ResourceExhausted
	failure := provisioning.Vague
	switch outcome := csiclient.Classify(cause); {
	case outcome == csiclient.MayHaveHappened:
		failure = provisioning.Unanswered
	case outcome == csiclient.Infeasible || exhausted:
		failure = provisioning.Rejected
	}
	var repeat bool
	a := r.update(order.Volume.Spec.ClaimRef.UID, func(a *attempt) {
		a.history.Unanswered = a.history.Unanswered || !a.placed
		a.history, repeat = a.history.After(failure, order, time.Now())
	})
	switch {
	case repeat:
		return cause
	case failure == provisioning.Vague && a.history.Unanswered:
		return errors.Join(cause, r.giveUp(ctx, order, cause))
	}
	if err := r.close(ctx, order); err != nil || !exhausted {
		return errors.Join(cause, err)
	}
	if r.Exhausted != nil {
		r.Exhausted(order.Segments)
	}
	if r.Node != nil && order.Source.Copied() && !r.fromBackup(order) {
		// No other node can make the copy, so the claim waits here for room.
		return unfitSource{cause}
	}
	return elsewhere{cause, order.SelectedNode}
}

func (r *claims) fromBackup(order *provisioning.Order) bool {
	_, _, is := control.ParseBackupHandle(order.SourceHandle)
	return is && r.driver.Name == locality.LocalDriver
}

// discard closes an order whose disk cannot have its volume, and deletes the disk unless it turns
// out to be in use.
func (r *claims) discard(ctx context.Context, order *provisioning.Order, handle string, secrets map[string]string) error {
	users, err := r.volumesOf(ctx, handle)
	if err != nil {
		return err
	}
	namesake, err := read.Global[corev1.PersistentVolume](ctx, r.live, order.Volume.Name)
	if err != nil {
		return err
	}
	switch {
	case !r.rules.Spare(handle, users, namesake):
	case order.Stale(time.Now()):
		return r.giveUp(ctx, order, errors.New("the order is too old to delete a disk by"))
	default:
		if _, err := r.driver.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: handle, Secrets: secrets}); err != nil {
			return err
		}
	}
	return r.close(ctx, order)
}
