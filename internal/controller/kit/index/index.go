// Package index holds the cache indexes through which a change finds the objects
// that it can affect.
package index

import (
	"context"
	"fmt"
	"sync"

	corev1 "k8s.io/api/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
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
		if err := index.add(ctx, mgr); err != nil {
			return fmt.Errorf("index %T by %s: %w", index.kind, index.name, err)
		}
	}
	return nil
}

// adding is for reconcilers that are set up at the same moment, as those are that wait for an API.
var adding sync.Mutex

func (i Index) add(ctx context.Context, mgr manager.Manager) error {
	informer, err := mgr.GetCache().GetInformer(ctx, i.kind)
	if err != nil {
		return err
	}
	adding.Lock()
	defer adding.Unlock()
	if shared, ok := informer.(toolscache.SharedIndexInformer); ok && shared.GetIndexer().GetIndexers()["field:"+i.name] != nil {
		return nil
	}
	return mgr.GetFieldIndexer().IndexField(ctx, i.kind, i.name, i.values)
}
