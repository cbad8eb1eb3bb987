//go:build linux || darwin

package directory

import "github.com/stowage/stowage/internal/driver/store"

// Tree implements backend.Trees.
func (*Backend) Tree(v *store.Entry) string { return v.Tree() }
