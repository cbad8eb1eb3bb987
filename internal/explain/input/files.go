package input

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/manifest"
)

const NotInInput = "the input has none"

type apiObject interface {
	runtime.Object
	metav1.Object
}

// FromFiles takes in a dump of a cluster, manifests that are yet to be applied, or
// a mix. Manifests with no namespace get the query's.
func FromFiles(documents []manifest.Object, query Query) (*Objects, error) {
	if len(documents) == 0 {
		return nil, errors.New("the input has no objects")
	}
	in := New(query)
	in.Offline = true
	for _, kind := range Kinds {
		in.Unseen[kind.Name] = NotInInput
	}
	decoded, err := decodeAll(documents, query.Namespace)
	if err != nil {
		return nil, err
	}
	for _, object := range decoded {
		delete(in.Unseen, RefOf(object).Kind)
		in.Add(object)
	}
	for _, object := range decoded {
		if Draft(object) {
			in.addChildren(object)
		}
	}
	if len(in.Claims)+len(in.Volumes)+len(in.Pods)+len(in.Snapshots)+len(in.Groups)+len(in.Sets)+len(in.Workloads) == 0 {
		found := map[string]bool{}
		for _, object := range documents {
			found[strconv.Quote(object.GVK.Kind)] = true
		}
		return nil, fmt.Errorf("the input has no claim, volume, snapshot or pod with volumes; its kinds are %v",
			slices.Sorted(maps.Keys(found)))
	}
	if query.Target.Kind != "" && query.AllNamespaces {
		// With no namespace asked for, a target is where the input has it.
		for _, object := range decoded {
			if ref := RefOf(object); ref.Kind == query.Target.Kind && ref.Name == query.Target.Name {
				in.Query.Namespace = ref.Namespace
				if ref.Namespace == query.Namespace {
					break
				}
			}
		}
	}
	return in, nil
}

// markDraft gives an object what the API server would. The rules already read an
// absent volumeMode, volumeBindingMode or attachRequired as its default, and
// settle assigns the default class.
func markDraft[T apiObject](object T) T {
	object.SetUID(types.UID(draftPrefix + object.GetNamespace() + "/" + RefOf(object).String()))
	// It will be newer than anything in a dump.
	object.SetCreationTimestamp(metav1.Unix(1<<40, 0))
	switch o := apiObject(object).(type) {
	case *corev1.PersistentVolumeClaim:
		o.Status.Phase = corev1.ClaimPending
	case *corev1.PersistentVolume:
		o.Status.Phase = corev1.VolumeAvailable
		o.Spec.PersistentVolumeReclaimPolicy = cmp.Or(o.Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimRetain)
	case *corev1.Pod:
		o.Status.Phase = corev1.PodPending
	}
	return object
}
