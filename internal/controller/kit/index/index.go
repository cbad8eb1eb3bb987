// Package index holds the cache indexes through which a change finds the objects
// that it can affect.
package index

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stowage/stowage/internal/rules/protection"
)

// Index finds cached objects of one kind by a value computed from each.
type Index struct {
	name   string
	kind   client.Object
	values client.IndexerFunc
}

// New describes an index over the objects of the given kind.
func New[T client.Object](name string, kind T, values func(T) []string) Index {
	return Index{name, kind, func(object client.Object) []string { return values(object.(T)) }}
}

// PodsByClaim finds pods by the name of a claim that they use, ephemeral claims
// included. List with client.InNamespace.
var PodsByClaim = New("claim", &corev1.Pod{}, protection.ClaimsOf)

// Is selects, in a List from the cache, the objects that have the value.
func (i Index) Is(value string) client.MatchingFields {
	return client.MatchingFields{i.name: value}
}

// Add builds the indexes in the manager's cache. Several reconcilers may ask for
// the same one, and none is built unless a running reconciler needs it.
func Add(ctx context.Context, mgr manager.Manager, indexes ...Index) error {
	for _, index := range indexes {
		err := mgr.GetFieldIndexer().IndexField(ctx, index.kind, index.name, index.values)
		// Only the informer can tell, under its own lock, that it has the index already. Its error has no type.
		if err != nil && !strings.Contains(err.Error(), "indexer conflict") {
			return fmt.Errorf("index %T by %s: %w", index.kind, index.name, err)
		}
	}
	return nil
}
