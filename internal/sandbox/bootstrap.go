//go:build linux

package sandbox

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/sandbox/chart"
	"github.com/stowage/stowage/internal/snapshotcrd"
)

// bootstrap installs what the chart would. A class that exists is left as the
// user has it.
func bootstrap(ctx context.Context, config *rest.Config, api client.Client) error {
	objects, objectsErr := chart.Objects()
	classes, classesErr := chart.Classes()
	if err := errors.Join(objectsErr, classesErr); err != nil {
		return err
	}
	var both errgroup.Group
	both.Go(func() error { return snapshotcrd.Install(ctx, config) })
	both.Go(func() error {
		return forAll(ctx, objects, func(ctx context.Context, object *unstructured.Unstructured) error {
			return api.Apply(ctx, client.ApplyConfigurationFromUnstructured(object), client.ForceOwnership)
		})
	})
	if err := both.Wait(); err != nil {
		return err
	}
	return forAll(ctx, classes, func(ctx context.Context, class *unstructured.Unstructured) error {
		if err := awaitKind(ctx, api, class.GroupVersionKind()); err != nil {
			return err
		}
		return client.IgnoreAlreadyExists(api.Create(ctx, class))
	})
}

// forAll takes the objects at once, so that their writes share etcd's flushes.
func forAll(ctx context.Context, objects []*unstructured.Unstructured, do func(context.Context, *unstructured.Unstructured) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, object := range objects {
		group.Go(func() error {
			if err := do(ctx, object); err != nil {
				return fmt.Errorf("install %s %s: %w", object.GetKind(), object.GetName(), err)
			}
			return nil
		})
	}
	return group.Wait()
}
