package restore

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// await shows an object's copy until it is done, has a lasting trouble, or has stood still for the timeout.
func (r *Restorer) await(ctx context.Context, object client.Object, look func() (done bool, trouble string)) error {
	uid, moved := object.GetUID(), time.Now()
	var copied, total int64
	for {
		err := r.api.Get(ctx, client.ObjectKeyFromObject(object), object)
		done, trouble := false, ""
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case apierrors.IsNotFound(err), err == nil && (object.GetUID() != uid || object.GetDeletionTimestamp() != nil):
			return errors.New("it was deleted")
		case err != nil:
			// The work is the cluster's, and goes on through an API server's restart.
			r.say("Waiting: %v", err)
		default:
			done, trouble = look()
		}
		if now, of := r.progress(ctx, object); now != copied && of > 0 {
			copied, total, moved = now, of, time.Now()
			r.Reporter.Progress(copied, total)
		}
		switch {
		case done:
			r.Reporter.Progress(total, total)
			return nil
		case snapshot.Lasting(trouble):
			return errors.New(trouble)
		case time.Since(moved) > r.Timeout:
			return errors.New(strings.TrimSuffix(fmt.Sprintf("nothing has moved for %s: %s", r.Timeout, trouble), ": "))
		case trouble != "":
			r.say("Waiting: %s", trouble)
		}
		if err := pause(ctx); err != nil {
			return err
		}
	}
}

// progress is zero where it is not known.
func (r *Restorer) progress(ctx context.Context, object client.Object) (done, total int64) {
	event, _ := read.Namespaced[corev1.Event](ctx, r.api, object.GetNamespace(), api.ProgressEvent(object.GetUID()))
	if event != nil {
		done, _ = strconv.ParseInt(event.Annotations[api.DoneAnnotation], 10, 64)
		total, _ = strconv.ParseInt(event.Annotations[api.TotalAnnotation], 10, 64)
	}
	return done, total
}

func (r *Restorer) awaitSnapshot(ctx context.Context, s *snapshotv1.VolumeSnapshot) error {
	return r.await(ctx, s, func() (bool, string) { return snapshot.Ready(s), snapshot.Trouble(s) })
}

// awaitClaim does not wait for a claim that waits for a pod.
func (r *Restorer) awaitClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	name, className := client.ObjectKeyFromObject(claim), storagehelpers.GetPersistentVolumeClaimClass(claim)
	class, err := read.Global[storagev1.StorageClass](ctx, r.api, className)
	switch {
	case className == "":
		return fmt.Errorf("claim %s stays Pending: it has no StorageClass, and there is no default one", name)
	case class == nil && err == nil:
		return fmt.Errorf("claim %s stays Pending until you create its StorageClass, %s", name, className)
	case class == nil:
		// A namespace's editor may not read classes, and then learns it from the claim's events.
	case inspect.WaitsForConsumer(class) && claim.Annotations[storagehelpers.AnnSelectedNode] == "":
		r.say("Claim %s is filled when a pod first uses it", name)
		return nil
	}
	since, waitsForPod := time.Now().Truncate(time.Second), false
	err = r.await(ctx, claim, func() (bool, string) {
		event := r.lastWord(ctx, claim)
		waitsForPod = event.Reason == "WaitForFirstConsumer" && class == nil
		done := waitsForPod || claim.Status.Phase == corev1.ClaimBound
		switch {
		case event.Type != corev1.EventTypeWarning, snapshot.Outlasted(event.Message), event.LastTimestamp.Time.Before(since):
		case strings.Contains(event.Message, "CreateVolume"):
			return done, event.Message
		default:
			// One node's lack of room, say, is not the last word.
			r.say("Waiting: %s", event.Message)
		}
		return done, ""
	})
	switch {
	case err != nil:
		return fmt.Errorf("claim %s is not restored: %w\nwhile it exists it stays Pending, and the cluster keeps trying", name, err)
	case waitsForPod:
		r.say("Claim %s is filled when a pod first uses it", name)
	default:
		r.say("Claim %s is restored", name)
	}
	return nil
}

// lastWord returns the newest event that says why a claim has no volume, or an empty one.
func (r *Restorer) lastWord(ctx context.Context, claim *corev1.PersistentVolumeClaim) (last corev1.Event) {
	var events corev1.EventList
	// Without events, the timeout still ends the wait.
	_ = r.api.List(ctx, &events, client.InNamespace(claim.Namespace), client.MatchingFields{"involvedObject.uid": string(claim.UID)})
	for _, e := range events.Items {
		if (e.Reason == "ProvisioningFailed" || e.Reason == "WaitForFirstConsumer") && !e.LastTimestamp.Before(&last.LastTimestamp) {
			last = e
		}
	}
	return last
}
