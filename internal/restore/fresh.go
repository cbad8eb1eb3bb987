package restore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/provisioning"
	rules "github.com/stowage/stowage/internal/rules/restore"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// Backup is what a repository says of one.
type Backup struct {
	ID    string
	Time  time.Time
	Claim types.NamespacedName
	Spec  control.ClaimSpec
	Size  int64
	Block bool
}

func (b Backup) claim() *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: b.Claim.Namespace, Name: b.Claim.Name, Labels: b.Spec.Labels},
	}
	claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(b.Size, resource.BinarySI)}
	claim.Spec.VolumeMode = new(corev1.PersistentVolumeFilesystem)
	if b.Block {
		claim.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	}
	if b.Spec.Class != "" {
		claim.Spec.StorageClassName = &b.Spec.Class
	}
	for _, mode := range b.Spec.AccessModes {
		claim.Spec.AccessModes = append(claim.Spec.AccessModes, corev1.PersistentVolumeAccessMode(mode))
	}
	return claim
}

func fill(claim *corev1.PersistentVolumeClaim, source string) {
	claim.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: new(snapshotv1.GroupName), Kind: "VolumeSnapshot", Name: source}
	if len(claim.Spec.AccessModes) == 0 {
		claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	}
}

// Into fills a new claim from a snapshot. The new claim is like the restorer's, or else like the backup, which may be nil.
// It gets no labels, by which a workload or a schedule would take it for its own.
func (r *Restorer) Into(ctx context.Context, name, from string, backup *Backup) error {
	source, err := read.Namespaced[snapshotv1.VolumeSnapshot](ctx, r.api, r.Claim.Namespace, from)
	if err != nil {
		return err
	}
	ref := api.Reference{Name: from}
	if source != nil {
		ref.UID = source.UID
	}
	if err := rules.CheckSnapshot(ref, source); err != nil {
		return err
	}
	claim, err := read.Namespaced[corev1.PersistentVolumeClaim](ctx, r.api, r.Claim.Namespace, name)
	switch {
	case err != nil:
		return err
	case claim == nil:
		if claim, err = r.draftClaim(ctx, name, source, backup); err != nil {
			return err
		}
		if err := r.api.Create(ctx, claim); err != nil {
			return err
		}
	case !provisioning.NeedsSource(claim, provisioning.Source{Kind: provisioning.FromSnapshot, Namespace: claim.Namespace, Name: from}):
		return fmt.Errorf("claim %s exists, and --as makes only new claims", name)
	}
	r.say("Restoring snapshot %s into the new claim %s", from, name)
	return r.awaitClaim(ctx, claim)
}

func (r *Restorer) draftClaim(
	ctx context.Context, name string, source *snapshotv1.VolumeSnapshot, backup *Backup,
) (*corev1.PersistentVolumeClaim, error) {
	model, err := r.claim(ctx)
	switch {
	case err != nil:
		return nil, err
	case model == nil && backup != nil:
		model = backup.claim()
	case model == nil:
		model = &corev1.PersistentVolumeClaim{}
		r.say("Claim %s does not exist, so the new one gets the default class", r.Claim.Name)
	}
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: r.Claim.Namespace, Name: name},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: model.Spec.AccessModes, StorageClassName: model.Spec.StorageClassName, VolumeMode: model.Spec.VolumeMode,
		},
	}
	size := *model.Spec.Resources.Requests.Storage()
	if needed := source.Status.RestoreSize; needed != nil && amount.Compare(*needed, size) > 0 {
		size = *needed
	}
	claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: size}
	// A namespace's editor may not read contents, and the provisioner checks the mode again.
	content, _ := read.Global[snapshotv1.VolumeSnapshotContent](ctx, r.api, snapshot.ContentName(source))
	if content != nil {
		claim.Spec.VolumeMode = cmp.Or(content.Spec.SourceVolumeMode, claim.Spec.VolumeMode)
	}
	fill(claim, source.Name)
	return claim, nil
}

// All recreates each claim that does not exist from its newest backup. One that fails does not stop the others.
func (r *Restorer) All(ctx context.Context, backups []Backup) error {
	newest := map[string]Backup{}
	for _, b := range backups {
		if b.Claim.Namespace == "" || b.Claim.Name == "" {
			r.say("Backup %s names no claim, and is left out", b.ID)
		} else if !b.Time.Before(newest[b.Claim.String()].Time) {
			newest[b.Claim.String()] = b
		}
	}
	if len(newest) == 0 {
		return errors.New("the repository has no backup to restore")
	}
	if _, err := r.repository(ctx); err != nil {
		return err
	}
	var failures []error
	var pending []*corev1.PersistentVolumeClaim
	for _, name := range slices.Sorted(maps.Keys(newest)) {
		switch claim, err := r.recreate(ctx, newest[name]); {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
			failures = append(failures, fmt.Errorf("claim %s: %w", name, err))
		case claim != nil:
			pending = append(pending, claim)
		}
	}
	for _, claim := range pending {
		failures = append(failures, r.awaitFilled(ctx, claim))
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return errors.Join(failures...)
}

// recreate returns the claim if it is still to be filled from the backup.
func (r *Restorer) recreate(ctx context.Context, b Backup) (*corev1.PersistentVolumeClaim, error) {
	switch existing, err := read.Namespaced[corev1.PersistentVolumeClaim](ctx, r.api, b.Claim.Namespace, b.Claim.Name); {
	case err != nil:
		return nil, err
	case existing != nil && existing.Annotations[handleAnnotation] == b.ID && existing.Spec.VolumeName == "":
		return existing, nil
	case existing != nil:
		r.say("Claim %s exists, and is left as it is", b.Claim)
		return nil, nil
	}
	if namespace, _ := read.Global[corev1.Namespace](ctx, r.api, b.Claim.Namespace); namespace == nil {
		err := r.api.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: b.Claim.Namespace}})
		if client.IgnoreAlreadyExists(err) != nil {
			return nil, err
		}
	}
	claim := b.claim()
	source, err := r.adopt(ctx, claim.Namespace, b.ID, claim.Spec.VolumeMode)
	if err != nil {
		return nil, err
	}
	fill(claim, source.Name)
	claim.Annotations = map[string]string{handleAnnotation: b.ID}
	if err := r.api.Create(ctx, claim); err != nil {
		return nil, err
	}
	r.say("Created claim %s from its backup of %s", b.Claim, b.Time.UTC().Format(time.RFC3339))
	return claim, nil
}

func (r *Restorer) awaitFilled(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	from, _ := provisioning.SourceOf(claim)
	var source snapshotv1.VolumeSnapshot
	err := r.api.Get(ctx, client.ObjectKey{Namespace: claim.Namespace, Name: from.Name}, &source)
	if err == nil {
		err = r.awaitSnapshot(ctx, &source)
	}
	if err != nil {
		return fmt.Errorf("claim %s/%s stays Pending, since the nodes cannot read its backup: %w", claim.Namespace, claim.Name, err)
	}
	return r.awaitClaim(ctx, claim)
}
