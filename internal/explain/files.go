package explain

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

const notInInput = "the input has none"

type apiObject interface {
	runtime.Object
	metav1.Object
}

// Files explains a dump of a cluster, manifests that are yet to be applied, or
// a mix. Manifests with no namespace get the query's.
func Files(objects []manifest.Object, query Query) (*Report, error) {
	if len(objects) == 0 {
		return nil, errors.New("the input has no objects")
	}
	w := newWorld(query)
	w.offline = true
	for _, kind := range kinds {
		w.unseen[kind.name] = notInInput
	}
	decoded, err := decodeAll(objects, query.Namespace)
	if err != nil {
		return nil, err
	}
	for _, object := range decoded {
		delete(w.unseen, refOf(object).Kind)
		w.add(object)
	}
	for _, object := range decoded {
		if draft(object) {
			w.addChildren(object)
		}
	}
	if len(w.claims)+len(w.volumes)+len(w.pods)+len(w.snapshots)+len(w.sets) == 0 {
		found := map[string]bool{}
		for _, object := range objects {
			found[strconv.Quote(object.GVK.Kind)] = true
		}
		return nil, fmt.Errorf("the input has no claim, volume, snapshot or pod with volumes; its kinds are %v",
			slices.Sorted(maps.Keys(found)))
	}
	if query.Target.Kind != "" && query.AllNamespaces {
		// With no namespace asked for, a target is where the input has it.
		for _, object := range decoded {
			if ref := refOf(object); ref.Kind == query.Target.Kind && ref.Name == query.Target.Name {
				w.query.Namespace = ref.Namespace
				if ref.Namespace == query.Namespace {
					break
				}
			}
		}
	}
	return w.explain()
}

// markDraft gives an object what the API server would. The rules already read an
// absent volumeMode, volumeBindingMode or attachRequired as its default, and
// settle assigns the default class.
func markDraft[T apiObject](object T) T {
	object.SetUID(types.UID(draftPrefix + object.GetNamespace() + "/" + refOf(object).String()))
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
