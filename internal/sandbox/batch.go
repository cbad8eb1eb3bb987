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
type Batch struct {
	items   []item
	options BatchOptions
	// notes tell the user what was left out or added.
	notes []string
}

// BatchOptions say how to take manifests that were written for another cluster.
type BatchOptions struct {
	// Namespace is that of the objects that name none.
	Namespace        string
	CreateNamespace  bool
	SkipUnknownKinds bool
}

type item struct {
	manifest.Object
	body *unstructured.Unstructured
	// create is set for an object that up adds by itself.
	create bool
}

func (i item) copy() item { return item{i.Object, i.body.DeepCopy(), i.create} }

// NewBatch checks what can be checked with no cluster, and reports every fault.
func NewBatch(objects []manifest.Object, options BatchOptions) (Batch, error) {
	type identity struct{ group, kind, namespace, name string }
	seen := map[identity]item{}
	batch := Batch{options: options}
	var faults []error
	for _, object := range objects {
		item, err := itemOf(object)
		if err != nil {
			faults = append(faults, err)
			continue
		}
		if batch.omits(item, whyOmitted(item)) {
			continue
		}
		item.body.SetNamespace(cmp.Or(object.Namespace, options.Namespace))
		id := identity{object.GVK.Group, object.GVK.Kind, item.body.GetNamespace(), object.Name}
		switch first, repeated := seen[id]; {
		case !repeated || object.Name == "":
			seen[id] = item
			batch.items = append(batch.items, item)
		case !reflect.DeepEqual(first.body, item.body):
			faults = append(faults, object.Errorf("it is defined differently in %s too", first.Source))
		}
	}
	batch.sort()
	return batch, errors.Join(faults...)
}

func (b *Batch) sort() {
	slices.SortStableFunc(b.items, func(a, b item) int { return cmp.Compare(rank(a), rank(b)) })
}

// omits reports whether there is a reason to leave an item out, and notes it.
func (b *Batch) omits(i item, reason string) bool {
	if reason != "" {
		b.notes = append(b.notes, "Left out "+i.String()+": "+reason+".")
	}
	return reason != ""
}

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
	return item{Object: object, body: body}, nil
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
	case "StorageClass", "VolumeAttributesClass", "VolumeSnapshotClass", "VolumeGroupSnapshotClass",
		"PriorityClass", "RuntimeClass", "CSIDriver":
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
