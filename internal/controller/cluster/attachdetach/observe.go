package attachdetach

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/component-helpers/storage/ephemeral"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// observation is all that bears on one disk.
type observation struct {
	disk   attachment.Disk
	policy attachment.Policy
	places []attachment.Place
	// uses and attachments are by node.
	uses        map[string][]use
	attachments map[string]*storagev1.VolumeAttachment
}

// use is a pod's need for the disk.
type use struct {
	pod    *corev1.Pod
	volume string
	source storagev1.VolumeAttachmentSource
}

func (r *reconciler) observe(ctx context.Context, disk attachment.Disk) (*observation, error) {
	seen := &observation{
		disk: disk, policy: attachment.Policy{NeverTimeOut: r.DisableForceDetach},
		uses: map[string][]use{}, attachments: map[string]*storagev1.VolumeAttachment{},
	}
	// The cache is read in several steps. What it shows of an expectation is settled before the
	// first, so that no attachment falls between the two.
	expected, err := r.unseen(ctx, disk)
	if err != nil {
		return nil, err
	}
	if err := r.observeVolumes(ctx, seen); err != nil {
		return nil, err
	}
	if err := r.observeInline(ctx, seen); err != nil {
		return nil, err
	}
	var driver storagev1.CSIDriver
	err = r.cache.Get(ctx, client.ObjectKey{Name: disk.Driver}, &driver, client.UnsafeDisableDeepCopy)
	if client.IgnoreNotFound(err) != nil {
		return nil, err
	}
	if !ptr.Deref(driver.Spec.AttachRequired, true) {
		clear(seen.uses)
	}
	var listing corev1.NodeList
	if err := r.cache.List(ctx, &listing, nodesByDisk.Is(disk.String()), client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}

	names := sets.KeySet(seen.uses).Union(sets.KeySet(seen.attachments)).Union(expected)
	for i := range listing.Items {
		names.Insert(listing.Items[i].Name)
	}
	for _, name := range sets.List(names) {
		var reader client.Reader = r.cache
		if expected.Has(name) {
			reader = r.live
		}
		place, err := readPlace(ctx, reader, disk, name)
		if err != nil {
			return nil, err
		}
		if place.Attachment == nil && !expected.Has(name) {
			place.Attachment = seen.attachments[name]
		}
		place.Wanted = place.Node != nil && len(seen.uses[name]) > 0
		seen.places = append(seen.places, place)
	}
	r.memory.timeUnwanted(disk, seen.places, time.Now())
	return seen, nil
}

// unseen returns the nodes to which the disk was given without the cache showing it.
func (r *reconciler) unseen(ctx context.Context, disk attachment.Disk) (sets.Set[string], error) {
	nodes := sets.New[string]()
	for node, since := range r.memory.expectations(disk) {
		// The cache could be showing an earlier attachment of the same name, so both are read.
		current, err := readPlace(ctx, r.live, disk, node)
		if err != nil {
			return nil, err
		}
		cached, err := readPlace(ctx, r.cache, disk, node)
		if err != nil {
			return nil, err
		}
		switch a := current.Attachment; {
		case a != nil && cached.Attachment != nil && a.UID == cached.Attachment.UID,
			a == nil && attachment.Listed(current.Node, disk) && cached.Node != nil &&
				cached.Node.ResourceVersion == current.Node.ResourceVersion,
			a == nil && !attachment.Listed(current.Node, disk) && time.Since(since) > writeLifetime:
			r.memory.settle(disk, node)
		default:
			nodes.Insert(node)
		}
	}
	return nodes, nil
}

func (r *reconciler) observeVolumes(ctx context.Context, seen *observation) error {
	var volumes corev1.PersistentVolumeList
	if err := r.cache.List(ctx, &volumes, index.VolumesByDisk.Is(seen.disk.String()), client.UnsafeDisableDeepCopy); err != nil {
		return err
	}
	for i := range volumes.Items {
		volume := &volumes.Items[i]
		if _, ok := attachment.DiskOf(volume, r.Migration); !ok {
			continue
		}
		seen.policy.SingleNode = seen.policy.SingleNode || attachment.SingleNode(&volume.Spec)
		if err := r.observeAttachments(ctx, seen, index.AttachmentsByVolume.Is(volume.Name)); err != nil {
			return err
		}
		pods, err := r.podsOf(ctx, volume)
		if err != nil {
			return err
		}
		for _, pod := range pods {
			seen.add(use{pod, volume.Name, storagev1.VolumeAttachmentSource{PersistentVolumeName: ptr.To(volume.Name)}})
		}
	}
	return nil
}

// podsOf returns the pods that use the claim to which a volume is bound.
func (r *reconciler) podsOf(ctx context.Context, volume *corev1.PersistentVolume) ([]*corev1.Pod, error) {
	ref := volume.Spec.ClaimRef
	if ref == nil {
		return nil, nil
	}
	var claim corev1.PersistentVolumeClaim
	err := r.cache.Get(ctx, client.ObjectKey{Namespace: ref.Namespace, Name: ref.Name}, &claim, client.UnsafeDisableDeepCopy)
	if err != nil || !inspect.Bound(&claim, volume) {
		return nil, client.IgnoreNotFound(err)
	}
	var list corev1.PodList
	if err := r.cache.List(ctx, &list, client.InNamespace(ref.Namespace), index.PodsByClaim.Is(ref.Name)); err != nil {
		return nil, err
	}
	var pods []*corev1.Pod
	for i := range list.Items {
		pod := &list.Items[i]
		named := slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
			return v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ClaimName == claim.Name
		})
		if named || ephemeral.VolumeIsForPod(pod, &claim) == nil {
			pods = append(pods, pod)
		}
	}
	return pods, nil
}

func (r *reconciler) observeInline(ctx context.Context, seen *observation) error {
	var pods corev1.PodList
	if err := r.cache.List(ctx, &pods, podsByInlineDisk.Is(seen.disk.String())); err != nil {
		return err
	}
	for i := range pods.Items {
		pod := &pods.Items[i]
		for j := range pod.Spec.Volumes {
			if disk, spec, ok := attachment.InlineDisk(&pod.Spec.Volumes[j], pod.Namespace, r.Migration); ok && disk == seen.disk {
				seen.policy.SingleNode = seen.policy.SingleNode || spec != nil && attachment.SingleNode(spec)
				seen.add(use{pod, pod.Spec.Volumes[j].Name, storagev1.VolumeAttachmentSource{InlineVolumeSpec: spec}})
			}
		}
	}
	return r.observeAttachments(ctx, seen, attachmentsByInlineDisk.Is(seen.disk.String()))
}

func (r *reconciler) observeAttachments(ctx context.Context, seen *observation, selector client.MatchingFields) error {
	var list storagev1.VolumeAttachmentList
	err := r.cache.List(ctx, &list, selector)
	for i := range list.Items {
		if a := &list.Items[i]; a.Spec.Attacher == seen.disk.Driver {
			seen.attachments[a.Spec.NodeName] = a
		}
	}
	return err
}

func (o *observation) add(u use) {
	if attachment.NeedsDisks(u.pod) {
		o.uses[u.pod.Spec.NodeName] = append(o.uses[u.pod.Spec.NodeName], u)
	}
}

func readPlace(ctx context.Context, reader client.Reader, disk attachment.Disk, node string) (place attachment.Place, err error) {
	place.NodeName = node
	place.Node, err = read.Global[corev1.Node](ctx, reader, node)
	if err == nil {
		place.Attachment, err = findAttachment(ctx, reader, disk, node)
	}
	return place, err
}

func findAttachment(ctx context.Context, reader client.Reader, disk attachment.Disk, node string) (*storagev1.VolumeAttachment, error) {
	if disk.Direct() {
		return nil, nil
	}
	return read.Global[storagev1.VolumeAttachment](ctx, reader, disk.AttachmentName(node))
}
