// Package chart makes the objects that the Helm chart installs, from the chart's
// own data files and with no Helm. A test holds them to what Helm renders.
package chart

import (
	"bytes"
	_ "embed"
	"errors"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/manifest"
)

const (
	// Namespace is the release's namespace.
	Namespace = metav1.NamespaceSystem
	// DriverAccount is the service account that the controllers of all nodes share.
	DriverAccount = "stowage-driver"
	// ControllerAccount is the service account of the central controller.
	ControllerAccount = "stowage-controller"

	// DefaultClass, WaitClass and ThinClass are the sandbox's StorageClasses.
	DefaultClass, WaitClass, ThinClass = "stowage", "stowage-wait", "stowage-thin"

	filesDir = "stowage/files/"
)

var (
	//go:embed driver.yaml
	driverYAML []byte
	//go:embed classes.yaml
	classesYAML []byte
)

// User returns the name by which the API server knows one of the accounts.
func User(account string) string { return "system:serviceaccount:" + Namespace + ":" + account }

// Objects returns the CSIDriver, the accounts, their roles and the admission policies.
func Objects() ([]*unstructured.Unstructured, error) {
	objects, driverErr := parse("the CSIDriver", driverYAML)
	granted, grantErr := permissions()
	confined, policyErr := policies()
	if err := errors.Join(driverErr, grantErr, policyErr); err != nil {
		return nil, err
	}
	for _, typed := range slices.Concat(granted, confined) {
		kind, err := apiutil.GVKForObject(typed, kube.Scheme)
		if err != nil {
			return nil, err
		}
		fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(typed)
		if err != nil {
			return nil, err
		}
		object := &unstructured.Unstructured{Object: fields}
		object.SetGroupVersionKind(kind)
		objects = append(objects, object)
	}
	return objects, nil
}

// Classes returns the sandbox's classes. The chart's StorageClass is stowage-wait here.
func Classes() ([]*unstructured.Unstructured, error) { return parse("the classes", classesYAML) }

func parse(source string, text []byte) ([]*unstructured.Unstructured, error) {
	parsed, err := manifest.Parse(source, bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	objects := make([]*unstructured.Unstructured, len(parsed))
	for i, object := range parsed {
		objects[i] = new(unstructured.Unstructured)
		if err := object.Decode(&objects[i].Object); err != nil {
			return nil, err
		}
	}
	return objects, nil
}
