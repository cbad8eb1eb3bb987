// Package scrape lets a metric be worked out from the cache at each scrape.
package scrape

import (
	"context"
	"sync/atomic"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Cache is the running manager's, if there is one. Collectors are registered once, and outlive managers.
type Cache struct{ reader atomic.Pointer[client.Reader] }

// Follow reads from reader until ctx ends.
func (c *Cache) Follow(ctx context.Context, reader client.Reader) {
	c.reader.Store(&reader)
	context.AfterFunc(ctx, func() { c.reader.CompareAndSwap(&reader, nil) })
}

// List reports whether it could fill the list, whose items must not be changed.
func (c *Cache) List(into client.ObjectList) bool {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	reader := c.reader.Load()
	return reader != nil && (*reader).List(ctx, into, client.UnsafeDisableDeepCopy) == nil
}
