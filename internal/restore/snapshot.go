package restore

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/read"
	rules "github.com/stowage/stowage/internal/rules/restore"
)

const (
	// silence is how long a node may leave a restore unchanged. One that works on it writes every ten seconds.
	silence = 2 * time.Minute
	// farewell is how long a run that has to stop tries to abandon its restore.
	farewell = 1500 * time.Millisecond
)

// FromSnapshot rolls the claim back in place. If ctx ends first, it abandons the restore.
func (r *Restorer) FromSnapshot(ctx context.Context, snapshot string, restartPods bool) error {
	wanted, claim, err := r.draft(ctx, snapshot, restartPods)
	if err != nil {
		return err
	}
	restore, err := r.submit(ctx, wanted)
	if meta.IsNoMatchError(err) {
		return errors.New("the cluster does not serve VolumeRestore: install or upgrade Stowage's chart")
	} else if err != nil {
		return err
	}
	if err := r.follow(ctx, restore, claim); err != nil {
		return r.abandon(ctx, restore, err)
	}
	return r.outcome(restore)
}

// draft makes the checks that need only the namespace. The node makes them again, and the rest.
func (r *Restorer) draft(ctx context.Context, name string, restartPods bool) (*api.VolumeRestore, *corev1.PersistentVolumeClaim, error) {
	spec := api.RestoreSpec{Claim: api.Reference{Name: r.Claim.Name}, Snapshot: api.Reference{Name: name}}
	claim, err := r.claim(ctx)
	if err != nil {
		return nil, nil, err
	} else if claim != nil {
		spec.Claim.UID = claim.UID
	}
	if err := rules.CheckClaim(spec.Claim, claim); err != nil {
		return nil, nil, err
	}
	snapshot, err := read.Namespaced[snapshotv1.VolumeSnapshot](ctx, r.api, r.Claim.Namespace, name)
	if err != nil && !meta.IsNoMatchError(err) {
		return nil, nil, err
	} else if snapshot != nil {
		spec.Snapshot.UID = snapshot.UID
	}
	if err := rules.CheckSnapshot(spec.Snapshot, snapshot); err != nil {
		return nil, nil, err
	}
	if spec.NodeName, err = r.nodeOf(ctx, claim); err != nil {
		return nil, nil, err
	}
	if err := r.checkPods(ctx, claim, restartPods); err != nil {
		return nil, nil, err
	}
	if restartPods {
		spec.WaitForPodsSeconds = int32(math.Ceil(r.Timeout.Seconds()))
	}
	if source := ptr.Deref(snapshot.Spec.Source.PersistentVolumeClaimName, claim.Name); source != claim.Name {
		r.say("Snapshot %s was taken of another claim, %s", name, source)
	}
	owner := metav1.OwnerReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Name: claim.Name, UID: claim.UID}
	return &api.VolumeRestore{
		ObjectMeta: metav1.ObjectMeta{Namespace: claim.Namespace, Name: claim.Name, OwnerReferences: []metav1.OwnerReference{owner}},
		Spec:       spec,
	}, claim, nil
}

func (r *Restorer) nodeOf(ctx context.Context, claim *corev1.PersistentVolumeClaim) (string, error) {
	volume, err := read.Global[corev1.PersistentVolume](ctx, r.api, claim.Spec.VolumeName)
	switch selected := claim.Annotations[storagehelpers.AnnSelectedNode]; {
	// A namespace's editor may not read volumes.
	case apierrors.IsForbidden(err) && selected != "":
		if by, known := claim.Annotations[storagehelpers.AnnStorageProvisioner]; known && by != api.Driver {
			return "", fmt.Errorf("the volume of claim %s is not of the driver %s, which alone restores in place", claim.Name, api.Driver)
		}
		return selected, nil
	case err != nil:
		return "", fmt.Errorf("find the node of claim %s: %w", claim.Name, err)
	}
	return rules.CheckVolume(claim, volume)
}

func (r *Restorer) checkPods(ctx context.Context, claim *corev1.PersistentVolumeClaim, restartPods bool) error {
	pods, err := r.pods(ctx)
	switch users := rules.Users(pods, claim); {
	case err != nil || len(users) == 0:
		return err
	case !restartPods:
		return fmt.Errorf("pod %s uses claim %s: stop it, or add --restart-pods", users[0].Name, claim.Name)
	default:
		if err := rules.CheckRestart(users, claim); err != nil {
			return err
		}
		return r.mayEvict(ctx, users)
	}
}

// submit creates the restore in place of one that has ended, or joins the same restore if it is under way.
func (r *Restorer) submit(ctx context.Context, wanted *api.VolumeRestore) (*api.VolumeRestore, error) {
	for deadline := time.Now().Add(r.Timeout); ; {
		earlier, err := read.Namespaced[api.VolumeRestore](ctx, r.api, wanted.Namespace, wanted.Name)
		switch {
		case err != nil:
		case earlier == nil:
			if err = r.api.Create(ctx, wanted); err == nil {
				r.say("Restoring claim %s from snapshot %s, on node %s", wanted.Name, wanted.Spec.Snapshot.Name, wanted.Spec.NodeName)
				return wanted, nil
			}
		case earlier.DeletionTimestamp != nil && time.Now().After(deadline):
			return nil, fmt.Errorf("node %s has not let go of the claim's last restore: is its driver running?", earlier.Spec.NodeName)
		case earlier.DeletionTimestamp != nil:
		case earlier.Status.Phase.Ended() || earlier.Spec.Claim != wanted.Spec.Claim:
			err = r.api.Delete(ctx, earlier, client.Preconditions{UID: &earlier.UID})
		case earlier.Spec.Snapshot == wanted.Spec.Snapshot && (earlier.Spec.WaitForPodsSeconds > 0) == (wanted.Spec.WaitForPodsSeconds > 0):
			r.say("Joining the restore of claim %s that is under way", wanted.Name)
			return earlier, nil
		default:
			return nil, fmt.Errorf("another restore of claim %s, from snapshot %s, is under way: wait for it, or abandon it with\n  %s",
				wanted.Name, earlier.Spec.Snapshot.Name, r.deletion())
		}
		if err != nil && !apierrors.IsAlreadyExists(err) && !apierrors.IsConflict(err) && (earlier == nil || !apierrors.IsNotFound(err)) {
			return nil, err
		}
		if err := pause(ctx); err != nil {
			return nil, err
		}
	}
}

func (r *Restorer) deletion() string {
	return r.command("kubectl", "delete", "volumerestore", r.Claim.Name, "-n", r.Claim.Namespace)
}

// follow keeps restore up to date until it ends, and evicts the claim's pods when new ones are kept out.
func (r *Restorer) follow(ctx context.Context, restore *api.VolumeRestore, claim *corev1.PersistentVolumeClaim) error {
	// The pods are listed once, since those that replace them wait for the restored volume.
	var users []corev1.Pod
	listed, heard := false, time.Now()
	for !restore.Status.Phase.Ended() {
		status := restore.Status
		r.Reporter.Progress(status.DoneBytes, status.TotalBytes)
		switch {
		case time.Since(heard) > silence:
			return fmt.Errorf("node %s has not answered for %s", restore.Spec.NodeName, silence)
		case status.Phase != api.RestoreWaitingForPods && status.Message != "":
			r.say("Waiting: %s", status.Message)
		case status.Phase != api.RestoreWaitingForPods || restore.Spec.WaitForPodsSeconds == 0 || restore.DeletionTimestamp != nil:
		case !listed:
			r.say("The copy is whole, and new pods are kept from the volume")
			pods, err := r.pods(ctx)
			if err != nil {
				return err
			}
			users, listed = rules.Users(pods, claim), true
			if err := rules.CheckRestart(users, claim); len(users) > 0 && err != nil {
				return err
			}
		default:
			if err := r.evictAll(ctx, users); err != nil {
				return err
			}
		}
		if err := pause(ctx); err != nil {
			return err
		}
		switch changed, err := r.refresh(ctx, restore); {
		case errors.Is(err, errGone) || ctx.Err() != nil:
			return err
		case err != nil:
			// The work is the cluster's, and goes on through an API server's restart.
			r.say("Waiting: %v", err)
		case changed:
			heard = time.Now()
		}
	}
	return nil
}

var errGone = errors.New("the VolumeRestore was deleted")

func (r *Restorer) refresh(ctx context.Context, restore *api.VolumeRestore) (changed bool, _ error) {
	next, err := read.Namespaced[api.VolumeRestore](ctx, r.api, restore.Namespace, restore.Name)
	if err != nil {
		return false, err
	}
	if next == nil || next.UID != restore.UID {
		return false, errGone
	}
	changed = next.ResourceVersion != restore.ResourceVersion
	*restore = *next
	return changed, nil
}

// abandon cannot promise that the data is as it was: the swap may have come first. The claim's events tell.
func (r *Restorer) abandon(ctx context.Context, restore *api.VolumeRestore, cause error) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), farewell)
	defer cancel()
	err := r.api.Delete(ctx, restore, client.Preconditions{UID: &restore.UID})
	if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) {
		return fmt.Errorf("%w, and the restore could not be abandoned (%w): do that with\n  %s", cause, err, r.deletion())
	}
	return fmt.Errorf("%w: the restore is abandoned, unless it had just succeeded; this says which:\n  %s",
		cause, r.command("kubectl", "events", "--for", "pvc/"+r.Claim.Name, "-n", r.Claim.Namespace))
}

func (r *Restorer) outcome(restore *api.VolumeRestore) error {
	if restore.Status.Phase == api.RestoreFailed {
		return fmt.Errorf("claim %s keeps its present data: %s", restore.Name, restore.Status.Message)
	}
	r.Reporter.Progress(restore.Status.DoneBytes, restore.Status.TotalBytes)
	r.say("Claim %s now holds the data of snapshot %s", restore.Name, restore.Spec.Snapshot.Name)
	return nil
}
