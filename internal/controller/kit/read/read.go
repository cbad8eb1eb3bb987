// Package read looks up the API objects that other objects name.
package read

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Pointer is a pointer to the API type T.
type Pointer[T any] interface {
	*T
	client.Object
}

// Global returns an object of a kind that has no namespace, or nil if there is none.
func Global[T any, P Pointer[T]](ctx context.Context, from client.Reader, name string) (P, error) {
	return get[T, P](ctx, from, client.ObjectKey{Name: name})
}

// Namespaced returns an object in a namespace, or nil if there is none.
func Namespaced[T any, P Pointer[T]](ctx context.Context, from client.Reader, namespace, name string) (P, error) {
	if !possible(namespace) {
		return nil, nil
	}
	return get[T, P](ctx, from, client.ObjectKey{Namespace: namespace, Name: name})
}

// ClaimOf returns the claim that has the name in a volume's claimRef, whatever its UID, or nil.
func ClaimOf(ctx context.Context, from client.Reader, volume *corev1.PersistentVolume) (*corev1.PersistentVolumeClaim, error) {
	ref := volume.Spec.ClaimRef
	if ref == nil {
		return nil, nil
	}
	return Namespaced[corev1.PersistentVolumeClaim](ctx, from, ref.Namespace, ref.Name)
}

func get[T any, P Pointer[T]](ctx context.Context, from client.Reader, key client.ObjectKey) (P, error) {
	if !possible(key.Name) {
		return nil, nil
	}
	object := P(new(T))
	if err := from.Get(ctx, key, object); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	return object, nil
}

// possible reports whether an object can have a name. The API server validates
// few references, such as a claimRef, and a client refuses to ask for a name like
// "a/b" with an error that no retry mends.
func possible(name string) bool {
	return name != "" && len(rest.IsValidPathSegmentName(name)) == 0
}
