package attacher

import (
	"cmp"
	"context"
	"log/slog"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	csitranslation "k8s.io/csi-translation-lib"

	"github.com/stowage/stowage/internal/controller/kit/contain"
	"github.com/stowage/stowage/internal/rules/attachment"
)

// keepAuditing attaches again the disks that were detached behind Kubernetes' back, as happens
// when a cloud restarts a machine.
func (r *attacher) keepAuditing(ctx context.Context, q queue) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		err := contain.Panic(func() error { return r.audit(ctx, q) })
		if err != nil && ctx.Err() == nil {
			slog.Warn("cannot compare attachments with the driver's list", "driver", r.driver.Name, "error", err)
		}
	}, cmp.Or(r.AuditPeriod, DefaultAuditPeriod))
}

func (r *attacher) audit(ctx context.Context, q queue) error {
	// Attachments come first, so that each one counted as attached was so before the driver's list.
	var attachments storagev1.VolumeAttachmentList
	if err := r.cache.List(ctx, &attachments); err != nil {
		return err
	}
	nodes := map[string][]string{}
	for request := (&csi.ListVolumesRequest{MaxEntries: r.AuditPage}); ; {
		page, err := r.driver.ListVolumes(ctx, request)
		if err != nil {
			return err
		}
		for _, entry := range page.GetEntries() {
			nodes[entry.GetVolume().GetVolumeId()] = entry.GetStatus().GetPublishedNodeIds()
		}
		request.StartingToken = page.GetNextToken()
		if request.StartingToken == "" {
			break
		}
	}

	for i := range attachments.Items {
		a := &attachments.Items[i]
		if !r.serves(a) || !a.Status.Attached || a.DeletionTimestamp != nil {
			continue
		}
		volume, spec, err := r.volumeOf(ctx, a)
		if err != nil {
			continue
		}
		handle, nodeID := spec.CSI.VolumeHandle, a.Annotations[attachment.NodeIDAnnotation]
		if volume == nil || volume.Spec.CSI == nil {
			// A translated handle can lack the project and zone that the driver's list has.
			if whole, err := csitranslation.New().RepairVolumeHandle(r.driver.Name, handle, nodeID); err == nil {
				handle = whole
			}
		}
		if !slices.Contains(nodes[handle], nodeID) {
			slog.Info("the driver does not list an attachment, so it is made again", "attachment", a.Name, "node", a.Spec.NodeName)
			r.lost.Store(a.Name, true)
			q.Add(named(a.Name))
		}
	}
	return nil
}
