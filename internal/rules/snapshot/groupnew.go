package snapshot

import (
	"cmp"
	"slices"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/locality"
)

// Source is a claim that a group selects.
type Source struct {
	Claim  *corev1.PersistentVolumeClaim
	Volume *corev1.PersistentVolume
	// Node is the one node that can reach the volume, if there is just one.
	Node string
}

// decideNewGroup handles a group of claims that has no content yet.
func decideNewGroup(o GroupObserved) GroupPlan {
	group := o.Group
	selector, err := metav1.LabelSelectorAsSelector(group.Spec.Source.Selector)
	if err != nil {
		return failGroup(BadSelector, "spec.source.selector: %v", err)
	}
	if len(o.Sources) == 0 {
		return failGroup(ClaimMissing, "no claim matches the selector %q", selector)
	}
	sources := slices.SortedFunc(slices.Values(o.Sources), func(a, b Source) int { return cmp.Compare(a.Claim.Name, b.Claim.Name) })
	first := sources[0]
	for _, s := range sources {
		switch {
		case !inspect.Bound(s.Claim, s.Volume):
			return failGroup(ClaimNotBound, "claim %s is not bound to a volume", s.Claim.Name)
		case s.Volume.Spec.CSI == nil:
			return failGroup(NotCSI, "volume %s of claim %s is not a CSI volume", s.Volume.Name, s.Claim.Name)
		case s.Volume.Spec.CSI.Driver != first.Volume.Spec.CSI.Driver:
			return failGroup(WrongDriver, "claim %s belongs to driver %s and claim %s to %s, but a group has one driver",
				first.Claim.Name, first.Volume.Spec.CSI.Driver, s.Claim.Name, s.Volume.Spec.CSI.Driver)
		case s.Volume.Spec.CSI.Driver == locality.LocalDriver && s.Node != first.Node && s.Node != "" && first.Node != "":
			return failGroup(SeveralNodes, "claim %s is on node %s and claim %s on %s, but the volumes of a group must be on one node",
				first.Claim.Name, first.Node, s.Claim.Name, s.Node)
		}
	}
	driver := first.Volume.Spec.CSI.Driver
	if group.Spec.VolumeGroupSnapshotClassName == nil {
		var defaults []string
		for _, class := range o.Classes {
			if class.Driver == driver && class.Annotations[DefaultGroupClassAnnotation] == "true" {
				defaults = append(defaults, class.Name)
			}
		}
		plan := defaultClass("VolumeGroupSnapshotClass", defaults, driver)
		return GroupPlan{Step: plan.Step, Reason: plan.Reason, Cause: plan.Cause, Class: plan.Class}
	}

	name := *group.Spec.VolumeGroupSnapshotClassName
	i := slices.IndexFunc(o.Classes, func(class GroupClass) bool { return class.Name == name })
	if i < 0 {
		return failGroup(ClassMissing, "VolumeGroupSnapshotClass %s does not exist", name)
	}
	content, err := newGroupContent(o, &o.Classes[i])
	switch {
	case o.Classes[i].Driver != driver:
		return failGroup(WrongDriver, "VolumeGroupSnapshotClass %s is for driver %s, and the volumes belong to %s",
			name, o.Classes[i].Driver, driver)
	case err != nil:
		return failGroup(BadParameters, "VolumeGroupSnapshotClass %s: %v", name, err)
	case lacks(group, GroupFinalizer):
		return GroupPlan{Step: Protect, Reason: "the group must outlast its content"}
	}
	return GroupPlan{Step: CreateContent, Content: content, Reason: "waiting for driver " + driver + " to take the group snapshot"}
}

func newGroupContent(o GroupObserved, class *GroupClass) (*GroupContent, error) {
	var handles []string
	node := o.Sources[0].Node
	for _, s := range o.Sources {
		handles = append(handles, s.Volume.Spec.CSI.VolumeHandle)
		if s.Node != node {
			node = ""
		}
	}
	slices.Sort(handles)
	content := &GroupContent{
		ObjectMeta: metav1.ObjectMeta{Name: GroupContentName(o.Group), Finalizers: []string{GroupContentFinalizer}},
		Spec: groupv1.VolumeGroupSnapshotContentSpec{
			VolumeGroupSnapshotRef: corev1.ObjectReference{
				APIVersion: o.APIVersion, Kind: groupKind, Namespace: o.Group.Namespace, Name: o.Group.Name, UID: o.Group.UID,
			},
			DeletionPolicy:               class.DeletionPolicy,
			Driver:                       class.Driver,
			VolumeGroupSnapshotClassName: new(class.Name),
			Source:                       groupv1.VolumeGroupSnapshotContentSource{VolumeHandles: slices.Compact(handles)},
		},
	}
	if node != "" {
		content.Labels = map[string]string{NodeLabel: NodeLabelValue(node)}
	}
	if _, err := GroupParameters(class, content, false); err != nil {
		return nil, err
	}
	secret, err := classSecret(class.Parameters, takeGroupSecret, "volumegroupsnapshot", content.Name, content.Spec.VolumeGroupSnapshotRef)
	if secret != nil {
		content.Annotations = map[string]string{groupSecretNameAnnotation: secret.Name, groupSecretNamespaceAnnotation: secret.Namespace}
	}
	return content, err
}
