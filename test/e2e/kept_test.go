//go:build linux

package e2e

import (
	"testing"
	"time"
)

func init() { onThreeNodes("status shows a kept volume", keptVolume) }

func keptVolume(t *testing.T, b *box) {
	b.up(t, class("shown", "keepDeleted: 1h")+claim("shown", "storageClassName: shown")+podOn("stowage-3", "shown", "shown"))
	volume := b.mounted(t, "shown", "data").PersistentVolume
	b.kubectl(t, "delete", "pod/shown", "pvc/shown")
	b.awaitField(t, "pv/"+volume, ".status.phase", "Released")

	contains(t, b.stowage(t, "status"), "DELETED CLAIM", volume, "--from deleted")
	var got boxKept
	for _, kept := range b.status(t).Kept {
		if kept.PersistentVolume == volume {
			got = kept
		}
	}
	want := boxKept{"default", "shown", volume, "32Mi", "stowage-3", got.Until}
	if left := time.Until(got.Until); got != want || left < 30*time.Minute || left > time.Hour {
		t.Errorf("the kept volume is %+v, want %+v for an hour", got, want)
	}
}
