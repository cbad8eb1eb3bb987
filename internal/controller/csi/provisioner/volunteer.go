package provisioner

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

const (
	// A node waits a random part of volunteerWindow, doubled for each race that it has lately
	// lost. So claims spread over the nodes, a lone node hardly waits, and a thousand do not all
	// write at once.
	volunteerWindow = 100 * time.Millisecond
	maxContention   = 8
	noRoomDelay     = 10 * time.Second
)

// volunteer selects this node for a claim with immediate binding. Of several nodes, the first to
// write wins.
func (r *claims) volunteer(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (time.Duration, error) {
	a := r.update(claim.UID, func(a *attempt) {
		if a.volunteerAt.IsZero() {
			a.volunteerAt = time.Now().Add(rand.N(volunteerWindow << r.contention.Load()))
		}
	})
	if wait := time.Until(a.volunteerAt); wait > 0 {
		return wait, nil
	}

	order, err := r.draft(ctx, claim, class)
	if errors.As(err, new(sourceAway)) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	if r.driver.ControllerCan(csi.ControllerServiceCapability_RPC_GET_CAPACITY) {
		request, err := r.request(ctx, order)
		if err != nil {
			return 0, err
		}
		room, err := r.driver.GetCapacity(ctx, &csi.GetCapacityRequest{
			VolumeCapabilities: request.GetVolumeCapabilities(), Parameters: request.GetParameters(),
			AccessibleTopology: first(request.GetAccessibilityRequirements().GetPreferred()),
		})
		if err != nil {
			return 0, err
		}
		if largestVolume(room) < request.GetCapacityRange().GetRequiredBytes() {
			r.events.Eventf(claim, corev1.EventTypeWarning, "ProvisioningFailed",
				"Node %s has no room for %s", r.Node.Name, claim.Spec.Resources.Requests.Storage())
			return noRoomDelay, nil
		}
	}

	err = r.selectThisNode(ctx, claim)
	if apierrors.IsConflict(err) {
		r.contention.Store(min(r.contention.Load()+1, maxContention))
		return 0, nil
	}
	r.contention.Store(max(r.contention.Load()-1, 0))
	return 0, err
}

// largestVolume is the limit that the scheduler applies too. A thin volume can exceed the free space.
func largestVolume(room *csi.GetCapacityResponse) int64 {
	if largest := room.GetMaximumVolumeSize(); largest != nil {
		return largest.GetValue()
	}
	return room.GetAvailableCapacity()
}

func first(topologies []*csi.Topology) *csi.Topology {
	if len(topologies) == 0 {
		return nil
	}
	return topologies[0]
}
