//go:build linux

package sandbox

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/sandbox/chart"
)

// bootstrap installs what the chart would. A class that exists is left as the
// user has it.
func bootstrap(ctx context.Context, api client.Client) error {
	definitions, definitionsErr := chart.Definitions()
	objects, objectsErr := chart.Objects()
	classes, classesErr := chart.Classes()
	if err := errors.Join(definitionsErr, objectsErr, classesErr); err != nil {
		return err
	}
	err := forAll(ctx, append(definitions, objects...), func(ctx context.Context, object *unstructured.Unstructured) error {
		return api.Apply(ctx, client.ApplyConfigurationFromUnstructured(object), client.ForceOwnership)
	})
	if err != nil {
		return err
	}
	err = forAll(ctx, definitions, func(ctx context.Context, object *unstructured.Unstructured) error {
		var d apiextensionsv1.CustomResourceDefinition
		if err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &d); err != nil {
			return err
		}
		version := d.Status.StoredVersions[0]
		return awaitKind(ctx, api, schema.GroupVersionKind{Group: d.Spec.Group, Version: version, Kind: d.Spec.Names.Kind})
	})
	if err != nil {
		return err
	}
	return forAll(ctx, classes, func(ctx context.Context, class *unstructured.Unstructured) error {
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
