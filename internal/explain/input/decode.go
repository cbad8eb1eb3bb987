package input

import (
	"cmp"
	"slices"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/manifest"
)

// decodeAll keeps one version of each object: the last, unless that is a
// manifest for an object that the dump shows to exist.
func decodeAll(objects []manifest.Object, namespace string) (decoded []apiObject, _ error) {
	position := map[Ref]int{}
	for _, object := range objects {
		typed, err := decode(object, namespace)
		if err != nil {
			return nil, err
		}
		if typed == nil {
			continue
		}
		if i, repeated := position[RefOf(typed)]; !repeated {
			position[RefOf(typed)] = len(decoded)
			decoded = append(decoded, typed)
		} else if !Draft(typed) || Draft(decoded[i]) {
			decoded[i] = typed
		}
	}
	return decoded, nil
}

// decode returns nil for a kind that has no bearing on volumes.
func decode(object manifest.Object, namespace string) (apiObject, error) {
	if object.GVK.Group == groupv1.GroupName {
		object.GVK.Version = groupv1.SchemeGroupVersion.Version // A group has the same fields in each version.
	}
	i := slices.IndexFunc(Kinds, func(k kind) bool { return k.Name == object.GVK.Kind && k.version.Group == object.GVK.Group })
	switch {
	case i < 0 && !slices.Contains(workloadKinds, object.GVK):
		return nil, misspeltKind(object)
	case object.GVK.Kind == KindAttributesClass && i >= 0:
		object.GVK.Version = Kinds[i].version.Version // Clusters before 1.34 serve the same fields as v1beta1.
	case i >= 0 && Kinds[i].version != object.GVK.GroupVersion():
		return nil, object.Errorf("apiVersion: want %s", Kinds[i].version)
	}
	blank, err := kube.Scheme.New(object.GVK)
	if err != nil {
		return nil, err
	}
	typed := blank.(apiObject)
	if err := object.DecodeKnown(typed); err != nil {
		return nil, err
	}
	if i < 0 || Kinds[i].local {
		typed.SetNamespace(cmp.Or(typed.GetNamespace(), namespace))
	} else {
		typed.SetNamespace("") // As kubectl apply does.
	}
	typed.SetName(cmp.Or(typed.GetName(), typed.GetGenerateName()))
	if typed.GetName() == "" {
		return nil, object.Errorf("metadata.name is missing")
	}
	if typed.GetUID() != "" || typed.GetResourceVersion() != "" || hasPhase(typed) || object.GVK.Kind == KindEvent {
		return typed, nil
	}

	// A misspelt field is a common reason for a stuck claim, and kubectl would refuse it.
	if err := object.Decode(typed.DeepCopyObject()); err != nil {
		return nil, err
	}
	if field := missingField(typed); field != "" {
		return nil, object.Errorf("%s is missing", field)
	}
	return markDraft(typed), nil
}

// misspeltKind refuses a slip that would otherwise hide an object, such as a
// StorageClass with apiVersion v1. Other groups may have kinds of any name, and
// so may the dump of a newer cluster.
func misspeltKind(object manifest.Object) error {
	known, read := kube.Scheme.Recognizes(object.GVK), slices.Clone(workloadKinds)
	for _, kind := range Kinds {
		read = append(read, kind.version.WithKind(kind.Name))
	}
	if !slices.ContainsFunc(read, func(k schema.GroupVersionKind) bool { return k.Group == object.GVK.Group }) {
		return nil
	}
	for _, meant := range read {
		outdated := meant.GroupKind() == object.GVK.GroupKind()
		if outdated || !known && (meant.Kind == object.GVK.Kind || prose.Closest(object.GVK.Kind, []string{meant.Kind}) != "") {
			return object.Errorf("%s has no such kind; did you mean apiVersion %s, kind %s?",
				object.GVK.GroupVersion(), meant.GroupVersion(), meant.Kind)
		}
	}
	var header metav1.PartialObjectMetadata
	if known || object.DecodeKnown(&header) == nil && header.UID != "" {
		return nil
	}
	return object.Errorf("%s has no such kind", object.GVK.GroupVersion())
}

func hasPhase(object apiObject) bool {
	switch o := object.(type) {
	case *corev1.PersistentVolumeClaim:
		return o.Status.Phase != ""
	case *corev1.PersistentVolume:
		return o.Status.Phase != ""
	case *corev1.Pod:
		return o.Status.Phase != ""
	}
	return false
}

func missingField(object apiObject) string {
	switch o := object.(type) {
	case *corev1.PersistentVolumeClaim:
		if len(o.Spec.AccessModes) == 0 {
			return "spec.accessModes"
		} else if o.Spec.Resources.Requests.Storage().Sign() <= 0 {
			return "a positive spec.resources.requests.storage"
		}
	case *corev1.PersistentVolume:
		if len(o.Spec.AccessModes) == 0 {
			return "spec.accessModes"
		} else if o.Spec.Capacity.Storage().Sign() <= 0 {
			return "a positive spec.capacity.storage"
		}
	}
	return ""
}
