package apiclient

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/strategicpatch"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// ReadSecret returns the data of a driver's secret, which is not cached, or nil for no reference.
func (c *Client) ReadSecret(ctx context.Context, ref *corev1.SecretReference) (data map[string]string, err error) {
	if ref == nil {
		return nil, nil
	}
	err = request(ctx, c.reads, func(ctx context.Context) (err error) {
		data, err = csiclient.ReadSecret(ctx, c.api.CoreV1(), ref)
		return err
	})
	return data, err
}

// Expand does the node's half of an expansion, in which grow calls the driver.
func (c *Client) Expand(ctx context.Context, want *podvolumes.Want, grow func(bytes int64) error) error {
	claim, claimErr := c.claims.get(want.Namespace, want.Claim)
	volume, volumeErr := c.volumes.get("", want.PersistentVolume)
	if err := errors.Join(claimErr, volumeErr); err != nil {
		return err
	}
	if claim == nil || volume == nil || claim.UID != want.ClaimUID {
		return podvolumes.Waiting("claim " + want.Claim + " has just changed")
	}
	plan := expansion.DecideNode(claim, volume, time.Now())
	switch plan.Step {
	case expansion.None:
		return nil
	case expansion.Expand:
	default:
		return podvolumes.Waiting(plan.Reason)
	}

	claim, err := c.patchClaim(ctx, claim, expansion.MarkNodeStarted)
	if err != nil {
		return err
	}
	failure := grow(amount.Bytes(plan.Size))
	if failure == nil {
		_, err := c.patchClaim(ctx, claim, func(next *corev1.PersistentVolumeClaim) { expansion.MarkFinished(next, plan.Size) })
		if err == nil {
			c.events.Eventf(claim, corev1.EventTypeNormal, "FileSystemResizeSuccessful", "node %s grew the volume to %s",
				c.node.Name, &plan.Size)
		}
		return err
	}
	outcome := csiclient.Classify(failure)
	if outcome == csiclient.MayHaveHappened {
		return failure
	}
	_, err = c.patchClaim(ctx, claim, func(next *corev1.PersistentVolumeClaim) {
		expansion.MarkNodeFailed(next, failure.Error(), outcome == csiclient.Infeasible, time.Now())
	})
	if err == nil && status.Code(failure) == codes.FailedPrecondition {
		// Asking again is of no use while the volume stays mounted.
		c.events.Eventf(claim, corev1.EventTypeWarning, "FileSystemResizeFailed", "the volume will grow at its next mount: %v", failure)
		return nil
	}
	return errors.Join(failure, err)
}

// patchClaim changes a claim's status, provided that the claim is still as seen.
func (c *Client) patchClaim(
	ctx context.Context, seen *corev1.PersistentVolumeClaim, change func(*corev1.PersistentVolumeClaim),
) (saved *corev1.PersistentVolumeClaim, err error) {
	next := seen.DeepCopy()
	change(next)
	patch, err := diff(
		corev1.PersistentVolumeClaim{Status: seen.Status},
		corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{ResourceVersion: seen.ResourceVersion}, Status: next.Status})
	if err != nil {
		return nil, err
	}
	err = request(ctx, c.reads, func(ctx context.Context) (err error) {
		claims := c.api.CoreV1().PersistentVolumeClaims(seen.Namespace)
		saved, err = claims.Patch(ctx, seen.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "status")
		return err
	})
	switch {
	case apierrors.IsConflict(err):
		return nil, podvolumes.Waiting("claim " + seen.Name + " has just changed")
	case err != nil:
		return nil, fmt.Errorf("update the status of claim %s: %w", seen.Name, err)
	}
	return saved, nil
}

// diff returns a strategic merge patch, which leaves alone the fields that this program does not know.
func diff[T corev1.PersistentVolumeClaim | corev1.Node](before, after T) ([]byte, error) {
	old, oldErr := json.Marshal(before)
	next, nextErr := json.Marshal(after)
	if err := errors.Join(oldErr, nextErr); err != nil {
		return nil, err
	}
	return strategicpatch.CreateTwoWayMergePatch(old, next, before)
}
