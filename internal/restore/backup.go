package restore

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

const (
	// idPrefix and its VolumeSnapshot's UID make a backup's ID.
	idPrefix = "snapshot-"
	// handleAnnotation is on a VolumeSnapshot that was made to stand for a backup in the repository.
	handleAnnotation = api.Driver + "/backup"
)

// BackUp takes a backup of the claim, and returns once it is whole. The name may be empty.
func (r *Restorer) BackUp(ctx context.Context, name string) error {
	switch claim, err := r.claim(ctx); {
	case err != nil:
		return err
	case claim == nil:
		return fmt.Errorf("claim %s does not exist in namespace %s", r.Claim.Name, r.Claim.Namespace)
	case claim.Status.Phase != corev1.ClaimBound:
		return fmt.Errorf("claim %s is not bound, so it has no data to back up", claim.Name)
	}
	// A namespace's editor may not read classes.
	if _, err := r.repository(ctx); err != nil && !apierrors.IsForbidden(err) {
		return err
	}
	if name == "" {
		stem := strings.TrimRight(r.Claim.Name[:min(len(r.Claim.Name), 40)], ".-")
		name = stem + time.Now().UTC().Format("-20060102-150405-") + rand.String(4)
	}
	s := &snapshotv1.VolumeSnapshot{ObjectMeta: metav1.ObjectMeta{Namespace: r.Claim.Namespace, Name: name}}
	s.Spec.VolumeSnapshotClassName, s.Spec.Source.PersistentVolumeClaimName = new(r.BackupClass), new(r.Claim.Name)
	if err := r.api.Create(ctx, s); err != nil {
		return fmt.Errorf("back up claim %s: %w", r.Claim.Name, err)
	}
	r.say("Backing up claim %s as snapshot/%s", r.Claim.Name, name)
	if err := r.awaitSnapshot(ctx, s); err != nil {
		return fmt.Errorf("the backup is not whole: %w\nthe cluster keeps trying, and this shows how it goes:\n  %s",
			err, r.command("kubectl", "describe", "volumesnapshot", name, "-n", s.Namespace))
	}
	r.say("The backup is whole. Its ID is %s%s", idPrefix, s.UID)
	return nil
}

// repository returns the drivers' name for the repository of the backup class.
func (r *Restorer) repository(ctx context.Context) (string, error) {
	switch class, err := read.Global[snapshotv1.VolumeSnapshotClass](ctx, r.api, r.BackupClass); {
	case err != nil && !meta.IsNoMatchError(err):
		return "", err
	case class == nil:
		return "", fmt.Errorf("there is no VolumeSnapshotClass %s: set the chart's backup.repository, "+
			"or run stowage up --backup-repository", r.BackupClass)
	case class.Driver != api.Driver || class.Parameters[control.RepositoryParameter] == "":
		return "", fmt.Errorf("VolumeSnapshotClass %s names no repository of %s, so its snapshots are no backups", class.Name, api.Driver)
	default:
		return class.Parameters[control.RepositoryParameter], nil
	}
}

// Find returns the name of the VolumeSnapshot that a word stands for: its own name, or the ID of its backup.
// It makes one for a backup that has none.
func (r *Restorer) Find(ctx context.Context, word string) (string, error) {
	var all snapshotv1.VolumeSnapshotList
	if err := r.api.List(ctx, &all, client.InNamespace(r.Claim.Namespace)); err != nil {
		return "", fmt.Errorf("find the backup %s: %w", word, err)
	}
	for _, s := range all.Items {
		if s.Name == word || idPrefix+string(s.UID) == word && s.DeletionTimestamp == nil {
			return s.Name, nil
		}
	}
	s, err := r.adopt(ctx, r.Claim.Namespace, word, nil)
	if err == nil {
		err = r.awaitAdopted(ctx, s)
	}
	if err != nil {
		return "", fmt.Errorf("namespace %s has no snapshot %s, and as a backup's ID: %w", r.Claim.Namespace, word, err)
	}
	return s.Name, nil
}

// adopt returns a VolumeSnapshot for a backup in the repository. Deleting it never deletes the backup.
func (r *Restorer) adopt(ctx context.Context, namespace, id string, mode *corev1.PersistentVolumeMode) (*snapshotv1.VolumeSnapshot, error) {
	repository, err := r.repository(ctx)
	if err != nil {
		return nil, err
	}
	handle := control.BackupHandle(repository, id)
	name := fmt.Sprintf("backup-%.8x", sha256.Sum256([]byte(handle)))
	switch s, err := read.Namespaced[snapshotv1.VolumeSnapshot](ctx, r.api, namespace, name); {
	case err != nil:
		return nil, err
	case s != nil && (s.Annotations[handleAnnotation] != handle || s.DeletionTimestamp != nil):
		return nil, fmt.Errorf("snapshot %s/%s is being deleted, or stands for something else", namespace, name)
	case s != nil:
		return s, nil
	}
	// The content's name is new each time, since a retained one of a deleted namespace cannot be bound again.
	content := &snapshotv1.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{GenerateName: name + "-"},
		Spec: snapshotv1.VolumeSnapshotContentSpec{
			Driver: api.Driver, DeletionPolicy: snapshotv1.VolumeSnapshotContentRetain, SourceVolumeMode: mode,
			Source:            snapshotv1.VolumeSnapshotContentSource{SnapshotHandle: &handle},
			VolumeSnapshotRef: corev1.ObjectReference{Namespace: namespace, Name: name},
		},
	}
	if err := r.api.Create(ctx, content); err != nil {
		return nil, err
	}
	s := &snapshotv1.VolumeSnapshot{ObjectMeta: metav1.ObjectMeta{
		Namespace: namespace, Name: name, Annotations: map[string]string{handleAnnotation: handle},
	}}
	s.Spec.Source.VolumeSnapshotContentName = &content.Name
	if err := r.api.Create(ctx, s); err != nil {
		return nil, errors.Join(err, r.api.Delete(ctx, content))
	}
	return s, nil
}

// awaitAdopted leaves nothing behind for an ID that the repository lacks.
func (r *Restorer) awaitAdopted(ctx context.Context, s *snapshotv1.VolumeSnapshot) error {
	err := r.awaitSnapshot(ctx, s)
	if err == nil || !strings.Contains(snapshot.Trouble(s), "the driver has no snapshot") {
		return err
	}
	content := &snapshotv1.VolumeSnapshotContent{ObjectMeta: metav1.ObjectMeta{Name: snapshot.ContentName(s)}}
	return errors.Join(errors.New("the cluster's repository has no such backup"), r.api.Delete(ctx, s), r.api.Delete(ctx, content))
}
