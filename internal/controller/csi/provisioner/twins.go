package provisioner

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/rules/migration"
)

const (
	listPage = 500
	// After a listing the next waits listRest times as long as it took, and at least minListRest.
	// The deletions that gather meanwhile share it. A lone deletion does not wait.
	listRest    = 3
	minListRest = 100 * time.Millisecond
	maxListRest = 10 * time.Second
)

// listing is the last list of volumes that was read from the API server, which cannot select them
// by disk.
type listing struct {
	begun, callers atomic.Int64

	mu        sync.Mutex
	number    int64
	byHandle  map[string][]*corev1.PersistentVolume
	restUntil time.Time
}

// volumesOf returns the volumes that may name a disk of this driver, from a list that the API
// server made after the call began. The caller must not change them.
func (p *provisioner) volumesOf(ctx context.Context, handle string) ([]*corev1.PersistentVolume, error) {
	l := &p.listing
	tooOld := l.begun.Load()
	l.callers.Add(1)
	l.mu.Lock()
	defer l.mu.Unlock()
	defer func() {
		if l.callers.Add(-1) == 0 {
			l.number, l.byHandle = 0, nil
		}
	}()
	if l.number > tooOld {
		return l.byHandle[handle], nil
	}

	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(time.Until(l.restUntil)):
	}
	number, start := l.begun.Add(1), time.Now()
	byHandle, err := p.listVolumes(ctx)
	l.restUntil = time.Now().Add(min(max(listRest*time.Since(start), minListRest), maxListRest))
	if err != nil {
		return nil, fmt.Errorf("look for other volumes of the disk: %w", err)
	}
	l.number, l.byHandle = number, byHandle
	return byHandle[handle], nil
}

func (p *provisioner) listVolumes(ctx context.Context) (map[string][]*corev1.PersistentVolume, error) {
	byHandle := map[string][]*corev1.PersistentVolume{}
	for next := ""; ; {
		var page corev1.PersistentVolumeList
		if err := p.live.List(ctx, &page, client.Limit(listPage), client.Continue(next)); err != nil {
			return nil, err
		}
		for _, volume := range page.Items {
			disk, ok := attachment.DiskOf(&volume, migration.Plugins{})
			if ok && disk.Driver == p.driver.Name && p.Home.MayHave(&volume) {
				byHandle[disk.Handle] = append(byHandle[disk.Handle], &volume)
			}
		}
		next = page.Continue
		if next == "" {
			return byHandle, nil
		}
	}
}

// cachedVolumesOf is volumesOf from the cache: enough to keep a disk, never to delete one.
func (p *provisioner) cachedVolumesOf(ctx context.Context, handle string) ([]*corev1.PersistentVolume, error) {
	var list corev1.PersistentVolumeList
	err := p.cache.List(ctx, &list, index.VolumesByDisk.Is(attachment.Disk{Driver: p.driver.Name, Handle: handle}.String()))
	var volumes []*corev1.PersistentVolume
	for i := range list.Items {
		if p.Home.MayHave(&list.Items[i]) {
			volumes = append(volumes, &list.Items[i])
		}
	}
	return volumes, err
}

// besides returns the volumes but the one of that name.
func besides(volumes []*corev1.PersistentVolume, name string) (others []*corev1.PersistentVolume) {
	for _, volume := range volumes {
		if volume.Name != name {
			others = append(others, volume)
		}
	}
	return others
}
