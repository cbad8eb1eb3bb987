// Package write changes API objects in the one way that is safe for a
// controller: only if the object is still the version on which the decision was
// made, and without dropping fields that this program does not know or cache.
package write

import (
	"context"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/rules/amount"
)

// Object applies change to a copy of seen and saves its metadata and spec. It
// returns the saved object, or seen itself when change changed nothing. It fails
// with a Conflict if the object has been written since it was seen.
func Object[T client.Object](ctx context.Context, c client.Client, seen T, change func(T)) (T, error) {
	return changed(seen, change, func(next T) error { return Save(ctx, c, seen, next) })
}

// Status is Object for the status subresource.
func Status[T client.Object](ctx context.Context, c client.Client, seen T, change func(T)) (T, error) {
	return changed(seen, change, func(next T) error { return SaveStatus(ctx, c, seen, next) })
}

// Save writes next, an edited copy of seen, and fills it with the server's answer.
func Save(ctx context.Context, c client.Client, seen, next client.Object) error {
	if replaceable(c, next) {
		return c.Update(ctx, next)
	}
	return c.Patch(ctx, next, guarded(seen))
}

// SaveStatus is Save for the status subresource.
func SaveStatus(ctx context.Context, c client.Client, seen, next client.Object) error {
	if replaceable(c, next) {
		return c.Status().Update(ctx, next)
	}
	return c.Status().Patch(ctx, next, guarded(seen))
}

func guarded(seen client.Object) client.Patch {
	return client.MergeFromWithOptions(seen, client.MergeFromWithOptimisticLock{})
}

func changed[T client.Object](seen T, change func(T), save func(T) error) (T, error) {
	next := seen.DeepCopyObject().(T)
	change(next)
	if amount.Semantic.DeepEqual(seen, next) {
		return seen, nil
	}
	if err := save(next); err != nil {
		return seen, err
	}
	return next, nil
}
