//go:build linux

package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/terminal"
)

// Apply has the API server try every object of the batch, and only then
// applies them. It returns their UIDs.
func (s *Sandbox) Apply(ctx context.Context, batch Batch, progress io.Writer) (sets.Set[types.UID], error) {
	config, err := s.Config()
	if err != nil {
		return nil, err
	}
	// Each object is sent twice.
	config.WarningHandler = rest.NewWarningWriter(progress, rest.WarningWriterOptions{Deduplicate: true})
	api, err := newClient(config)
	if err != nil {
		return nil, err
	}
	// A custom resource cannot be tried without its definition, so new
	// definitions go in first, and out again if anything is refused.
	defined, err := define(ctx, api, batch)
	if err == nil {
		err = s.complete(ctx, api, &batch)
	}
	if err == nil {
		err = try(ctx, api, batch)
	}
	if err != nil {
		for _, definition := range defined {
			err = errors.Join(err, api.Delete(context.WithoutCancel(ctx), definition))
		}
		return nil, fmt.Errorf("%w\nnothing was applied", err)
	}

	for _, note := range batch.notes {
		_, _ = fmt.Fprintln(progress, terminal.Safe(note))
	}
	applied := sets.New[types.UID]()
	for i, item := range batch.items {
		if err := item.send(ctx, api, false); err != nil {
			return nil, item.Errorf("%w (%d of %d objects were applied before it)", err, i, len(batch.items))
		}
		if !item.create {
			applied.Insert(item.body.GetUID())
		}
	}
	if len(batch.items) > 0 {
		_, _ = fmt.Fprintf(progress, "Objects applied: %d\n", len(batch.items))
	}
	return applied, nil
}

func define(ctx context.Context, api client.Client, batch Batch) (defined []client.Object, err error) {
	for _, item := range batch.items {
		if item.GVK.Kind != definitionKind {
			continue
		}
		var definition apiextensionsv1.CustomResourceDefinition
		if err := api.Get(ctx, client.ObjectKey{Name: item.Name}, &definition); !apierrors.IsNotFound(err) {
			continue
		}
		created := item.copy()
		if err := created.send(ctx, api, false); err != nil {
			return defined, item.Errorf("%w", err)
		}
		defined = append(defined, created.body)
		if err := item.DecodeKnown(&definition); err != nil {
			return defined, err
		}
		for _, user := range batch.items {
			if serves(&definition, user.GVK) {
				if err := awaitKind(ctx, api, user.GVK); err != nil {
					return defined, user.Errorf("%w", err)
				}
			}
		}
	}
	return defined, nil
}

func serves(definition *apiextensionsv1.CustomResourceDefinition, kind schema.GroupVersionKind) bool {
	return kind.Group == definition.Spec.Group && kind.Kind == definition.Spec.Names.Kind &&
		slices.ContainsFunc(definition.Spec.Versions, func(v apiextensionsv1.CustomResourceDefinitionVersion) bool {
			return v.Name == kind.Version && v.Served
		})
}

func awaitKind(ctx context.Context, api client.Client, kind schema.GroupVersionKind) error {
	err := wait.PollUntilContextCancel(ctx, pace, true, func(context.Context) (bool, error) {
		_, err := api.RESTMapper().RESTMapping(kind.GroupKind(), kind.Version)
		return err == nil, nil
	})
	if err != nil {
		return fmt.Errorf("wait for the cluster to serve its kind: %w", context.Cause(ctx))
	}
	return nil
}

// try returns all that the API server would refuse, and changes nothing.
func try(ctx context.Context, api client.Client, batch Batch) error {
	var refused []error
	for _, item := range batch.items {
		switch err := tryItem(ctx, api, batch, item.copy()); {
		case meta.IsNoMatchError(err) && isUndefined(api, item):
			refused = append(refused, fmt.Errorf("%w; apply its definition too, or give --skip-unknown-kinds", unknownKind(item.Object)))
		case meta.IsNoMatchError(err):
			refused = append(refused, unknownKind(item.Object))
		case lacksNamespace(err):
			refused = append(refused, item.Errorf("%w; --create-namespace makes it", err))
		case err != nil:
			refused = append(refused, item.Errorf("%w", err))
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return errors.Join(refused...)
}

func lacksNamespace(err error) bool {
	refusal, ok := errors.AsType[*apierrors.StatusError](err)
	return ok && apierrors.IsNotFound(err) && refusal.ErrStatus.Details != nil && refusal.ErrStatus.Details.Kind == "namespaces"
}

func tryItem(ctx context.Context, api client.Client, batch Batch, item item) error {
	err := item.copy().send(ctx, api, true)
	if apierrors.IsNotFound(err) && batch.has("Namespace", item.body.GetNamespace()) {
		// Its namespace is yet to come, so it is tried as a new object of another.
		item.body.SetNamespace(metav1.NamespaceDefault)
		err = client.IgnoreAlreadyExists(api.Create(ctx, item.body, client.DryRunAll))
	}
	if apierrors.IsForbidden(err) && batch.bringsClassOf(item) {
		return nil
	}
	return err
}

// send applies the item on the server, which fills in its body.
func (i item) send(ctx context.Context, api client.Client, dryRun bool) error {
	namespaced, err := api.IsObjectNamespaced(i.body)
	if err != nil {
		return err
	}
	if !namespaced {
		i.body.SetNamespace("")
	}
	if dryRun {
		api = client.NewDryRunClient(api)
	}
	switch {
	case i.create:
		return client.IgnoreAlreadyExists(api.Create(ctx, i.body))
	case i.body.GetName() == "":
		return api.Create(ctx, i.body)
	}
	body, err := manifest.ApplyBody(i.body.Object)
	if err != nil {
		return err
	}
	return api.Patch(ctx, i.body, client.RawPatch(types.ApplyYAMLPatchType, body), client.ForceOwnership)
}
