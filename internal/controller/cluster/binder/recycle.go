package binder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/rules/binding"
)

// DefaultRecyclerImage scrubs volumes unless Options names another.
const DefaultRecyclerImage = "busybox:1.37"

const usersRecheck = 2 * time.Second

// recycle takes a released volume one step through its scrubbing. Changes of the
// pod wake the volume again, so no worker waits for it.
func (b *binder) recycle(ctx context.Context, t task) error {
	volume := t.Volume
	key := binding.RecyclerKey(volume.Name)
	pod, err := read.Namespaced[corev1.Pod](ctx, b.live, key.Namespace, key.Name)
	if err != nil {
		return err
	}
	switch binding.ForScrub(volume, pod, time.Now()) {
	case binding.StartPod:
		return b.startRecycler(ctx, t)
	case binding.DeletePod:
		return b.deletePod(ctx, pod)
	case binding.Scrubbed:
		free := binding.Step{Action: binding.SaveVolume, Cause: binding.Recycling, Volume: binding.Freed(volume)}
		if err := b.saveVolume(ctx, volume, free); err != nil {
			return err
		}
		b.events.Event(volume, corev1.EventTypeNormal, "VolumeRecycled", "the volume has been scrubbed and is free")
		b.wake(t.key)
		return b.deletePod(ctx, pod)
	case binding.ScrubFailed:
		b.wake(t.key)
		return b.saveVolume(ctx, volume, binding.Failed(volume, binding.CannotRecycle, binding.ScrubFailure(pod)))
	case binding.AwaitRetry:
		b.volumes.AddAfter(t.key, binding.ScrubRetry)
	}
	return nil
}

func (b *binder) startRecycler(ctx context.Context, t task) error {
	volume := t.Volume
	// The cache answers first, so that a long wait for a pod lists nothing.
	for _, pods := range []client.Reader{b.client, b.live} {
		users, err := usersOf(ctx, pods, volume)
		if err != nil {
			return err
		}
		if len(users) > 0 {
			if message := "the volume is still used by pod " + strings.Join(users, ", "); b.isNews(t.key, message) {
				b.events.Event(volume, corev1.EventTypeNormal, "VolumeFailedRecycle", message)
			}
			b.volumes.AddAfter(t.key, usersRecheck)
			return nil
		}
	}
	if err := b.proveReclaim(ctx, volume); err != nil {
		return err
	}
	recycler := binding.RecyclerPod(volume, cmp.Or(b.options.RecyclerImage, DefaultRecyclerImage))
	if err := client.IgnoreAlreadyExists(b.client.Create(ctx, recycler)); err != nil {
		err = fmt.Errorf("create the pod that scrubs volume %s: %w", volume.Name, err)
		return errors.Join(err, b.saveVolume(ctx, volume, binding.Failed(volume, binding.CannotRecycle, err.Error())))
	}
	return nil
}

func usersOf(ctx context.Context, reader client.Reader, volume *corev1.PersistentVolume) ([]string, error) {
	successor, err := read.ClaimOf(ctx, reader, volume)
	if err != nil {
		return nil, err
	}
	var pods corev1.PodList
	if err := reader.List(ctx, &pods, client.InNamespace(volume.Spec.ClaimRef.Namespace)); err != nil {
		return nil, fmt.Errorf("find the pods that use volume %s: %w", volume.Name, err)
	}
	return binding.UsersOfReleased(volume, pods.Items, successor), nil
}

// stopRecycler deletes the pod of a volume that is no longer to be scrubbed, as
// when its policy was changed to Retain.
func (b *binder) stopRecycler(ctx context.Context, key binding.Key) error {
	b.mu.Lock()
	pod := b.recyclers[key]
	b.mu.Unlock()
	if pod == nil || pod.DeletionTimestamp != nil {
		return nil
	}
	return b.deletePod(ctx, pod)
}

func (b *binder) deletePod(ctx context.Context, pod *corev1.Pod) error {
	return client.IgnoreNotFound(b.client.Delete(ctx, pod, client.Preconditions{UID: &pod.UID}))
}

// noteRecycler wakes the volume that a pod is named after. It keeps the pod in mind
// only if we made it.
func (b *binder) noteRecycler(pod *corev1.Pod, exists bool) {
	name, ok := binding.RecycledBy(pod)
	if !ok {
		return
	}
	key := binding.Key{Name: name}
	delete(b.recyclers, key)
	if owner := metav1.GetControllerOfNoCopy(pod); exists && owner != nil && owner.Kind == "PersistentVolume" {
		b.recyclers[key] = pod
	}
	b.wake(key)
}
