//go:build linux

package sandbox

import (
	"cmp"
	"errors"
	"reflect"
	"slices"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/manifest"
)

const definitionKind = "CustomResourceDefinition"

// Batch is the objects of one up, in the order in which they are applied.
type Batch struct{ items []item }

type item struct {
	manifest.Object
	body *unstructured.Unstructured
}

func (i item) copy() item { return item{i.Object, i.body.DeepCopy()} }

// NewBatch checks what can be checked with no cluster, and reports every fault.
func NewBatch(objects []manifest.Object) (Batch, error) {
	type identity struct{ group, kind, namespace, name string }
	seen := map[identity]item{}
	var batch Batch
	var faults []error
	for _, object := range objects {
		item, err := itemOf(object)
		if err != nil {
			faults = append(faults, err)
			continue
		}
		id := identity{object.GVK.Group, object.GVK.Kind, cmp.Or(object.Namespace, "default"), object.Name}
		switch first, repeated := seen[id]; {
		case !repeated || object.Name == "":
			seen[id] = item
			batch.items = append(batch.items, item)
		case !reflect.DeepEqual(first.body, item.body):
			faults = append(faults, object.Errorf("it is defined differently in %s too", first.Source))
		}
	}
	slices.SortStableFunc(batch.items, func(a, b item) int { return cmp.Compare(rank(a), rank(b)) })
	return batch, errors.Join(faults...)
}

// Len returns the number of objects.
func (b Batch) Len() int { return len(b.items) }

func itemOf(object manifest.Object) (item, error) {
	typed, err := kube.Scheme.New(object.GVK)
	switch {
	case err == nil:
		if err := object.Decode(typed); err != nil {
			return item{}, err
		}
	case kube.Scheme.IsGroupRegistered(object.GVK.Group):
		return item{}, unknownKind(object)
	}

	body := new(unstructured.Unstructured)
	if err := object.Decode(&body.Object); err != nil {
		return item{}, err
	}
	body.SetGroupVersionKind(object.GVK)
	if body.GetName() == "" && body.GetGenerateName() == "" {
		return item{}, object.Errorf(`the field "metadata.name" is missing`)
	}
	// An object saved from another cluster carries these, and they mean nothing here.
	for _, field := range []string{"uid", "resourceVersion", "managedFields", "creationTimestamp"} {
		unstructured.RemoveNestedField(body.Object, "metadata", field)
	}
	return item{object, body}, nil
}

func unknownKind(object manifest.Object) error {
	version, kind := object.GVK.ToAPIVersionAndKind()
	return object.Errorf(`fields "apiVersion" and "kind": the cluster has no kind %q in %q`, kind, version)
}

// rank puts an object after those that admission looks up for it, and volumes
// before claims, which would otherwise get new volumes first.
func rank(i item) int {
	switch i.GVK.Kind {
	case definitionKind, "Namespace":
		return 0
	case "StorageClass", "VolumeAttributesClass", "VolumeSnapshotClass", "PriorityClass", "RuntimeClass", "CSIDriver":
		return 1
	case "PersistentVolume":
		return 2
	case "Pod":
		return 4
	default:
		return 3
	}
}

func (b Batch) has(kind, name string) bool {
	return slices.ContainsFunc(b.items, func(i item) bool { return i.GVK.Kind == kind && i.Name == name })
}

// bringsClassOf reports whether the batch holds a class without which a pod is
// not admitted.
func (b Batch) bringsClassOf(pod item) bool {
	priority, _, _ := unstructured.NestedString(pod.body.Object, "spec", "priorityClassName")
	runtime, _, _ := unstructured.NestedString(pod.body.Object, "spec", "runtimeClassName")
	return b.has("PriorityClass", priority) || b.has("RuntimeClass", runtime)
}
