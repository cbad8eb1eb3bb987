//go:build linux

package soak

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/testenv"
)

// until is testenv.Eventually for a goroutine other than the test's.
func until(ctx context.Context, what string, attempt func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, testenv.Patience)
	defer cancel()
	var last error
	for pause := 20 * time.Millisecond; ctx.Err() == nil; pause = min(2*pause, 250*time.Millisecond) {
		err := attempt(ctx)
		if err == nil {
			return nil
		}
		if ctx.Err() == nil {
			last = err
		}
		sleep(ctx, pause)
	}
	return fmt.Errorf("gave up waiting for %s: %w", what, errors.Join(last, ctx.Err()))
}

func nameOf(object client.Object) string {
	return reflect.TypeOf(object).Elem().Name() + " " + object.GetName()
}

// A tenant's requests are repeated, since the API server may be down.

func (t *tenant) create(ctx context.Context, object client.Object) error {
	return until(ctx, "the creation of "+nameOf(object), func(ctx context.Context) error {
		err := t.Client.Create(ctx, object)
		if apierrors.IsAlreadyExists(err) {
			return t.Client.Get(ctx, client.ObjectKeyFromObject(object), object)
		}
		return err
	})
}

func (t *tenant) patch(ctx context.Context, object client.Object, patch []byte) error {
	return until(ctx, "the patch of "+nameOf(object), func(ctx context.Context) error {
		return t.Client.Patch(ctx, object, client.RawPatch(types.MergePatchType, patch))
	})
}

func (t *tenant) delete(ctx context.Context, object client.Object) error {
	return until(ctx, "the deletion of "+nameOf(object), func(ctx context.Context) error {
		return client.IgnoreNotFound(t.Client.Delete(ctx, object, client.Preconditions{UID: ptr.To(object.GetUID())}))
	})
}

// remove deletes the objects in order, and waits until all are gone.
func (t *tenant) remove(ctx context.Context, objects ...client.Object) error {
	for _, object := range objects {
		if err := t.delete(ctx, object); err != nil {
			return err
		}
	}
	for _, object := range objects {
		err := until(ctx, nameOf(object)+" to go", func(ctx context.Context) error {
			if err := t.Client.Get(ctx, client.ObjectKeyFromObject(object), object); err != nil {
				return client.IgnoreNotFound(err)
			}
			return unmet{object}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// await reads object again until done holds.
func (t *tenant) await(ctx context.Context, object client.Object, what string, done func() bool) error {
	return until(ctx, nameOf(object)+" to "+what, func(ctx context.Context) error {
		if err := t.Client.Get(ctx, client.ObjectKeyFromObject(object), object); err != nil || done() {
			return err
		}
		return unmet{object}
	})
}

type unmet struct{ object client.Object }

func (u unmet) Error() string {
	u.object.SetManagedFields(nil)
	encoded, _ := json.Marshal(u.object)
	return "it is " + string(encoded)
}

// awaitBinding returns the node of the claim's volume, which no other claim may ever have had.
func (t *tenant) awaitBinding(ctx context.Context, claim *corev1.PersistentVolumeClaim) (*node, error) {
	if err := t.await(ctx, claim, "be bound", func() bool { return claim.Status.Phase == corev1.ClaimBound }); err != nil {
		return nil, err
	}
	bound := &corev1.PersistentVolume{}
	bound.Name = claim.Spec.VolumeName
	if err := t.await(ctx, bound, "be read", func() bool { return true }); err != nil {
		return nil, err
	}
	owner, _ := t.owners.LoadOrStore(bound.Spec.CSI.VolumeHandle, claim.UID)
	if owner != claim.UID || bound.Spec.ClaimRef.UID != claim.UID {
		return nil, fmt.Errorf("volume %s of claim %s is shared with %s or %s", bound.Name, claim.UID, owner, bound.Spec.ClaimRef.UID)
	}
	return t.nodes[bound.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values[0]], nil
}
