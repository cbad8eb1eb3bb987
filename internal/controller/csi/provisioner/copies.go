package provisioner

import (
	"context"
	"fmt"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// companionPoll is how often a claim that waits for a copy looks again.
const companionPoll = 100 * time.Millisecond

var copiesByNamespace = index.New("copy-in", &corev1.PersistentVolumeClaim{}, func(claim *corev1.PersistentVolumeClaim) []string {
	if from, _ := provisioning.SourceOf(claim); from.Copied() {
		return []string{claim.Namespace}
	}
	return nil
})

// sourceAway is no failure either: the source's node takes the claim over.
type sourceAway struct{ source provisioning.Source }

func (e sourceAway) Error() string {
	return fmt.Sprintf("Waiting for the node that has the %s %s to take the claim: only that node can copy it",
		e.source.Kind, e.source.Name)
}

// findSource reads only the cache, since every node asks about every copy. The volume is that of a
// source that is a claim. The cache lacks other nodes' claims and volumes, so one that is missing is away.
func (r *claims) findSource(ctx context.Context, from provisioning.Source) (provisioning.Whereabouts, *corev1.PersistentVolume, error) {
	if from.Kind == provisioning.FromSnapshot {
		content, err := r.cachedContent(ctx, from)
		return r.rules.FindContent(content), nil, err
	}
	source, err := read.Namespaced[corev1.PersistentVolumeClaim](ctx, r.cache, from.Namespace, from.Name)
	if source == nil {
		return provisioning.Away, nil, err
	}
	volume, err := read.Global[corev1.PersistentVolume](ctx, r.cache, source.Spec.VolumeName)
	if volume == nil && source.Spec.VolumeName != "" {
		return provisioning.Away, nil, err
	}
	if !inspect.Bound(source, volume) {
		return provisioning.Unplaced, nil, err
	}
	return r.rules.FindVolume(volume), volume, nil
}

func (r *claims) cachedContent(ctx context.Context, from provisioning.Source) (*snapshotv1.VolumeSnapshotContent, error) {
	if !r.driver.ControllerCan(csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT) {
		return nil, nil
	}
	snapshot, err := read.Namespaced[snapshotv1.VolumeSnapshot](ctx, r.cache, from.Namespace, from.Name)
	if meta.IsNoMatchError(err) {
		return nil, nil
	}
	if err == nil {
		err = r.watchSnapshots()
	}
	if err != nil || snapshot == nil || snapshot.Status == nil || snapshot.Status.BoundVolumeSnapshotContentName == nil {
		return nil, err
	}
	return read.Global[snapshotv1.VolumeSnapshotContent](ctx, r.cache, *snapshot.Status.BoundVolumeSnapshotContentName)
}

// takeOver selects this node, in place of another, for a copy whose source is here. The scheduler
// then gives up its choice, and tries the pod on this node alone.
func (r *claims) takeOver(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (time.Duration, error) {
	from, err := provisioning.SourceOf(claim)
	if err != nil {
		return 0, err
	}
	where, volume, err := r.findSource(ctx, from)
	if err != nil || where != provisioning.Here {
		return sourceRecheck, err
	}
	selected := claim.Annotations[storagehelpers.AnnSelectedNode]
	if volume != nil {
		// Two nodes in one segment would take the claim from each other for ever.
		other, err := read.Global[corev1.Node](ctx, r.live, selected)
		if err != nil || other != nil && locality.Reaches(other.Labels, volume) {
			return 0, err
		}
	}
	if !provisioning.Allows(class.AllowedTopologies, r.Node.Topology) {
		return 0, unfitSource{fmt.Errorf("the source %s is on node %s, which the storage class %s does not allow",
			from.Name, r.Node.Name, class.Name)}
	}
	if err := r.selectThisNode(ctx, claim); err != nil {
		return 0, err
	}
	r.events.Eventf(claim, corev1.EventTypeNormal, "FollowsSource",
		"The volume is made on node %[1]s, which has the %[2]s %[3]s, and not on %[4]s. A pod that cannot run on %[1]s will stay Pending",
		r.Node.Name, from.Kind, from.Name, selected)
	return 0, nil
}

// yieldToCopies holds back an empty claim whose pod a copy may draw to another node.
func (r *claims) yieldToCopies(ctx context.Context, claim *corev1.PersistentVolumeClaim) (held bool, again time.Duration, _ error) {
	if r.attempt(claim.UID).sentBackFrom == claim.ResourceVersion {
		// The cache still shows the selection that was taken back.
		return true, 0, nil
	}
	copies, err := r.copiesAway(ctx, claim.Namespace)
	if err != nil || len(copies) == 0 {
		return false, 0, err
	}
	a := r.update(claim.UID, func(a *attempt) {
		if a.selectedAt.IsZero() {
			a.selectedAt = time.Now()
		}
	})
	switch r.rules.ForCompanion(claim, copies, time.Since(a.selectedAt), a.sentBack) {
	case provisioning.AwaitCopy:
		return true, companionPoll, nil
	case provisioning.SendBack:
		if err := r.reschedule(ctx, claim); err != nil {
			return true, 0, err
		}
		r.update(claim.UID, func(a *attempt) { a.sentBack, a.sentBackFrom = true, claim.ResourceVersion })
		r.events.Event(claim, corev1.EventTypeNormal, "Rescheduling",
			"The scheduler is asked to choose a node again, in case the claim's pod also uses a clone or restore on another node")
		return true, 0, nil
	default:
		return false, 0, nil
	}
}

func (r *claims) copiesAway(ctx context.Context, namespace string) ([]*corev1.PersistentVolumeClaim, error) {
	var list corev1.PersistentVolumeClaimList
	if err := r.cache.List(ctx, &list, copiesByNamespace.Is(namespace), client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}
	var away []*corev1.PersistentVolumeClaim
	for i := range list.Items {
		other := &list.Items[i]
		class, err := r.classOf(ctx, other)
		if err != nil {
			return nil, err
		}
		if !inspect.WaitsForConsumer(class) || !r.rules.Serves(class.Provisioner) {
			continue
		}
		from, _ := provisioning.SourceOf(other)
		where, _, err := r.findSource(ctx, from)
		if err != nil {
			return nil, err
		}
		if where == provisioning.Away {
			away = append(away, other)
		}
	}
	return away, nil
}
