// Package snapshotcrd installs the custom resource definitions that the chart ships: the snapshot API's, and Stowage's own.
//
// The snapshot API's are Stowage's rendering of the standard ones. The external-snapshotter module has those only as
// files, with no package that embeds them, and go:embed cannot reach into another module. A test holds the two equal.
package snapshotcrd

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"slices"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	crdclient "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset/typed/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/retry"

	"github.com/stowage/stowage/deploy"
	"github.com/stowage/stowage/internal/manifest"
)

const (
	managedByLabel = "app.kubernetes.io/managed-by"
	managedByUs    = "stowage"
)

// Definition is a CustomResourceDefinition.
type Definition = apiextensionsv1.CustomResourceDefinition

// Shipped returns the chart's definitions, with the label that lets a later Install update them.
func Shipped() ([]*Definition, error) {
	definitions, err := Read(deploy.Files, "stowage/files/definitions/*.yaml")
	for _, definition := range definitions {
		metav1.SetMetaDataLabel(&definition.ObjectMeta, managedByLabel, managedByUs)
	}
	return definitions, err
}

// Read returns the definitions in the files that match a pattern.
func Read(files fs.FS, pattern string) (definitions []*Definition, _ error) {
	names, err := fs.Glob(files, pattern)
	if err != nil {
		return nil, err
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("no file of definitions matches %s", pattern)
	}
	for _, name := range names {
		text, err := fs.ReadFile(files, name)
		if err != nil {
			return nil, err
		}
		objects, err := manifest.Parse(name, bytes.NewReader(text))
		if err != nil {
			return nil, err
		}
		for _, object := range objects {
			definition := &Definition{}
			if err := object.Decode(definition); err != nil {
				return nil, err
			}
			definitions = append(definitions, definition)
		}
	}
	return definitions, nil
}

// Install is Apply for the chart's definitions.
func Install(ctx context.Context, config *rest.Config) error {
	definitions, err := Shipped()
	if err != nil {
		return err
	}
	return Apply(ctx, config, definitions)
}

// Apply creates definitions, or updates those that Install made before, and waits until the API server serves them.
// A definition that someone else installed is left as it is: it may serve versions that ours does not.
func Apply(ctx context.Context, config *rest.Config, definitions []*Definition) error {
	client, err := crdclient.NewForConfig(config)
	if err != nil {
		return fmt.Errorf("install definitions: %w", err)
	}
	for _, definition := range definitions {
		if err := apply(ctx, client.CustomResourceDefinitions(), definition); err != nil {
			return fmt.Errorf("install %s: %w", definition.Name, err)
		}
	}
	for _, definition := range definitions {
		err := wait.PollUntilContextTimeout(ctx, 25*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
			return served(ctx, client.RESTClient(), definition)
		})
		if err != nil {
			return fmt.Errorf("wait for %s to be served: %w", definition.Name, err)
		}
	}
	return nil
}

func apply(ctx context.Context, client crdclient.CustomResourceDefinitionInterface, want *Definition) error {
	if _, err := client.Create(ctx, want, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		have, err := client.Get(ctx, want.Name, metav1.GetOptions{})
		if err != nil || have.Labels[managedByLabel] != managedByUs {
			return err
		}
		have.Spec = want.Spec
		_, err = client.Update(ctx, have, metav1.UpdateOptions{})
		return err
	})
}

// served reports whether discovery lists the resource in the definition's first version.
func served(ctx context.Context, client rest.Interface, definition *Definition) (bool, error) {
	var list metav1.APIResourceList
	err := client.Get().AbsPath("/apis", definition.Spec.Group, definition.Spec.Versions[0].Name).Do(ctx).Into(&list)
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return slices.ContainsFunc(list.APIResources, func(r metav1.APIResource) bool { return r.Name == definition.Spec.Names.Plural }), err
}
