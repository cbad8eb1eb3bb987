package snapshot

import (
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/inspect"
)

// decideNew handles a snapshot of a claim that has no content yet.
func decideNew(o Observed) Plan {
	snapshot, claim, volume := o.Snapshot, o.Claim, o.Volume
	switch {
	case claim == nil:
		return fail(ClaimMissing, "claim %s does not exist", *snapshot.Spec.Source.PersistentVolumeClaimName)
	case !inspect.Bound(claim, volume):
		return fail(ClaimNotBound, "claim %s is not bound to a volume", claim.Name)
	case claim.DeletionTimestamp != nil && lacks(claim, ClaimFinalizer):
		return fail(ClaimDeleted, "claim %s is being deleted", claim.Name)
	case volume.Spec.CSI == nil:
		return fail(NotCSI, "volume %s is not a CSI volume", volume.Name)
	case snapshot.Spec.VolumeSnapshotClassName == nil:
		var defaults []string
		for _, class := range o.Classes {
			if class.Driver == volume.Spec.CSI.Driver && class.Annotations[DefaultClassAnnotation] == "true" {
				defaults = append(defaults, class.Name)
			}
		}
		return defaultClass("VolumeSnapshotClass", defaults, volume.Spec.CSI.Driver)
	}

	name := *snapshot.Spec.VolumeSnapshotClassName
	i := slices.IndexFunc(o.Classes, func(class snapshotv1.VolumeSnapshotClass) bool { return class.Name == name })
	if i < 0 {
		return fail(ClassMissing, "VolumeSnapshotClass %s does not exist", name)
	}
	class := &o.Classes[i]
	if class.Driver != volume.Spec.CSI.Driver {
		return fail(WrongDriver, "VolumeSnapshotClass %s is for driver %s, and the volume belongs to %s",
			name, class.Driver, volume.Spec.CSI.Driver)
	}
	content, err := newContent(snapshot, class, volume)
	finalizers := finalizersFor(class.DeletionPolicy)
	switch {
	case err != nil:
		return fail(BadParameters, "VolumeSnapshotClass %s: %v", name, err)
	case lacks(claim, ClaimFinalizer):
		return Plan{Step: ProtectClaim, Reason: "the claim must outlast the taking of its snapshot"}
	case lacks(snapshot, finalizers...):
		return Plan{Step: Protect, Finalizers: finalizers, Reason: "the snapshot must outlast its content"}
	}
	return Plan{Step: CreateContent, Content: content, Reason: "waiting for driver " + class.Driver + " to take the snapshot"}
}

// defaultClass chooses among the names of a driver's default classes.
func defaultClass(kind string, names []string, driver string) Plan {
	slices.Sort(names)
	switch len(names) {
	case 0:
		return fail(NoDefaultClass, "the snapshot names no class, and driver %s has no default %s", driver, kind)
	case 1:
		return Plan{Step: SetClass, Class: names[0], Reason: "it is the default class of driver " + driver}
	}
	return fail(SeveralDefaults, "the snapshot names no class, and driver %s has several defaults: %s", driver, strings.Join(names, ", "))
}

func newContent(
	snapshot *snapshotv1.VolumeSnapshot, class *snapshotv1.VolumeSnapshotClass, volume *corev1.PersistentVolume,
) (*snapshotv1.VolumeSnapshotContent, error) {
	content := &snapshotv1.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{Name: ContentName(snapshot), Finalizers: []string{ContentFinalizer}},
		Spec: snapshotv1.VolumeSnapshotContentSpec{
			VolumeSnapshotRef: corev1.ObjectReference{
				APIVersion: snapshotv1.SchemeGroupVersion.String(), Kind: "VolumeSnapshot",
				Namespace: snapshot.Namespace, Name: snapshot.Name, UID: snapshot.UID,
			},
			DeletionPolicy:          class.DeletionPolicy,
			Driver:                  class.Driver,
			VolumeSnapshotClassName: new(class.Name),
			Source:                  snapshotv1.VolumeSnapshotContentSource{VolumeHandle: new(volume.Spec.CSI.VolumeHandle)},
			SourceVolumeMode:        volume.Spec.VolumeMode,
		},
	}
	if _, err := Parameters(class, content, false); err != nil {
		return nil, err
	}
	secret, err := classSecret(class.Parameters, takeSecret, "volumesnapshot", content.Name, content.Spec.VolumeSnapshotRef)
	if secret != nil {
		// The class may be gone by the time the snapshot is deleted.
		content.Annotations = map[string]string{secretNameAnnotation: secret.Name, secretNamespaceAnnotation: secret.Namespace}
	}
	return content, err
}
