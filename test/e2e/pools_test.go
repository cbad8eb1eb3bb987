//go:build linux

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
)

// addedPool needs two nodes, and ends with a purge.
func addedPool(t *testing.T, b *box) {
	disk := filepath.Join(b.home, "fast disk")
	b.run(t, "", "mkdir", disk)
	b.write(t, filepath.Join(disk, "mine.txt"), "the user's")
	manifest := class("fast", "pool: fast") + claim("fast", "storageClassName: fast") + podOn("stowage-2", "fast", "fast")
	b.run(t, manifest, "stowage", "up", "--nodes=2", "--pool=fast=fast disk", "-f", "-")
	data := b.fill(t, "fast")
	handle := b.field(t, "pv/"+b.mounted(t, "fast", "data").PersistentVolume, ".spec.csi.volumeHandle")
	found, err := filepath.Glob(filepath.Join(disk, "stowage-sandbox-*", "stowage-2", "volumes", handle))
	if err != nil || len(found) != 1 {
		t.Errorf("the node's part of the pool has %v (error %v), want the volume", found, err)
	}

	// The pool is remembered, and its devices are released.
	b.cutPower(t, "stowage-2")
	b.up(t, manifest)
	b.assertData(t, "fast", data)

	b.stowage(t, "down", "--purge")
	b.assertNothingLeft(t)
	left, err := os.ReadDir(disk)
	must.Do(t, err)
	if len(left) != 1 || left[0].Name() != "mine.txt" {
		t.Errorf("after the purge the pool's directory holds %v, want only the user's file", left)
	}
}
