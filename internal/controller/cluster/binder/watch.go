package binder

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/protection"
)

// sources are the informers that feed the binder. They are asked for during
// set-up, so that a standby keeps them full too.
type sources []cache.Informer

func newSources(ctx context.Context, informers cache.Informers) (sources, error) {
	var all sources
	for _, kind := range []client.Object{
		&storagev1.StorageClass{}, &corev1.PersistentVolume{}, &corev1.PersistentVolumeClaim{}, &corev1.Pod{},
	} {
		informer, err := informers.GetInformer(ctx, kind)
		if err != nil {
			return nil, fmt.Errorf("watch %T: %w", kind, err)
		}
		all = append(all, informer)
	}
	return all, nil
}

// watch returns once the state holds everything that exists, or ctx has ended. No
// worker may run before that: a claim would settle for the first volume to arrive.
func (b *binder) watch(ctx context.Context) error {
	var handlers []toolscache.DoneChecker
	for _, informer := range b.sources {
		handler, err := informer.AddEventHandlerWithResyncPeriod(b, 0)
		if err != nil {
			return fmt.Errorf("watch the cluster: %w", err)
		}
		handlers = append(handlers, handler.HasSyncedChecker())
	}
	toolscache.WaitFor(ctx, "", handlers...)
	return nil
}

// OnAdd implements toolscache.ResourceEventHandler.
func (b *binder) OnAdd(object any, atStart bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if pod, ok := object.(*corev1.Pod); ok {
		b.wakeForPod(pod, true)
		return
	}
	wake := b.put(object.(client.Object))
	// Nearly all that exists at the start is settled. The first resync finds the rest.
	if !atStart {
		b.arrivals.add()
		b.wake(wake...)
	}
}

// OnUpdate implements toolscache.ResourceEventHandler.
func (b *binder) OnUpdate(before, after any) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if pod, ok := after.(*corev1.Pod); ok {
		b.wakeForPod(pod, true)
		return
	}
	old, object := before.(client.Object), after.(client.Object)
	// An informer that lists again shows a replacement as an update, and goes back
	// in time if etcd was restored from a backup.
	if old.GetUID() != object.GetUID() || binding.Older(object, old) {
		b.wake(b.remove(old)...)
	}
	b.noticeRival(object)
	b.wake(b.put(object)...)
}

// OnDelete implements toolscache.ResourceEventHandler.
func (b *binder) OnDelete(object any) {
	if missed, ok := object.(toolscache.DeletedFinalStateUnknown); ok {
		object = missed.Obj
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if pod, ok := object.(*corev1.Pod); ok {
		b.wakeForPod(pod, false)
		return
	}
	b.wake(b.remove(object.(client.Object))...)
}

func (b *binder) put(object client.Object) []binding.Key {
	switch object := object.(type) {
	case *corev1.PersistentVolumeClaim:
		b.noteClaim(object)
		return b.state.PutClaim(object)
	case *corev1.PersistentVolume:
		return b.state.PutVolume(object)
	case *storagev1.StorageClass:
		return b.state.PutClass(object)
	}
	return nil
}

func (b *binder) remove(object client.Object) []binding.Key {
	switch key := binding.KeyOf(object); object.(type) {
	case *corev1.PersistentVolumeClaim:
		delete(b.notes, key)
		return b.state.DeleteClaim(key)
	case *corev1.PersistentVolume:
		b.finishOperation(key)
		delete(b.notes, key)
		return b.state.DeleteVolume(key.Name)
	}
	return b.state.DeleteClass(object.GetName())
}

// held returns the version of a claim or volume that the state has, or nil.
func (b *binder) held(key binding.Key) client.Object {
	if claim := b.state.Claim(key); claim != nil {
		return claim
	}
	if volume := b.state.Volume(key.Name); volume != nil && isVolume(key) {
		return volume
	}
	return nil
}

func (b *binder) wakeForPod(pod *corev1.Pod, exists bool) {
	b.noteRecycler(pod, exists)
	for _, name := range protection.ClaimsOf(pod) {
		key := binding.Key{Namespace: pod.Namespace, Name: name}
		if claim := b.state.Claim(key); claim != nil && claim.Spec.VolumeName == "" {
			b.wake(key)
		}
	}
}
