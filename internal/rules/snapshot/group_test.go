package snapshot

import (
	"slices"
	"strings"
	"testing"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/locality"
)

// selecting returns a group of two claims whose next step is to get a content.
func selecting() GroupObserved {
	o := GroupObserved{
		Name: "db", APIVersion: groupv1.SchemeGroupVersion.String(), Contents: map[string]*snapshotv1.VolumeSnapshotContent{},
		Group: &Group{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "db", UID: "g", Finalizers: []string{GroupFinalizer}}},
		Classes: []GroupClass{{
			ObjectMeta: metav1.ObjectMeta{Name: "class", Annotations: map[string]string{DefaultGroupClassAnnotation: "true"}},
			Driver:     locality.LocalDriver, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete,
		}},
	}
	o.Group.Spec.Source.Selector, o.Group.Spec.VolumeGroupSnapshotClassName = &metav1.LabelSelector{}, new("class")
	for _, name := range []string{"data", "log"} {
		single := protectedSource()
		single.Claim.Name, single.Volume.Spec.CSI.Driver, single.Volume.Spec.CSI.VolumeHandle = name, locality.LocalDriver, name
		o.Sources = append(o.Sources, Source{single.Claim, single.Volume, "node-1"})
	}
	return o
}

// cut plays the stock sidecar, which never says that a member is ready unless it was at first.
func cut(o *GroupObserved) {
	o.Content = DecideGroup(*o).Content
	MarkGroupTaken(o.Content, Taken{Handle: "group", Ready: true}, []groupv1.VolumeSnapshotInfo{
		{VolumeHandle: "log", SnapshotHandle: "of-log", ReadyToUse: new(false)},
		{VolumeHandle: "data", SnapshotHandle: "of-data", ReadyToUse: new(false)},
	})
}

func formed(o *GroupObserved) {
	cut(o)
	for _, m := range DecideGroup(*o).Members {
		o.Contents[m.Content.Name] = m.Content
		MarkMemberTaken(m.Content, m, o.Content)
	}
	for _, m := range DecideGroup(*o).Members {
		m.Snapshot.Status = statusFrom(m.Content, m.Snapshot)
		o.Snapshots = append(o.Snapshots, m.Snapshot)
	}
	o.Group.Status = DecideGroup(*o).Status
}

func deletedGroup(o *GroupObserved) {
	formed(o)
	o.Group.DeletionTimestamp = &metav1.Time{}
}

func emptied(o *GroupObserved) {
	deletedGroup(o)
	o.Snapshots, o.Contents = nil, nil
	o.Content.Annotations = map[string]string{GroupBeingDeletedAnnotation: "yes"}
}

func TestDecideGroup(t *testing.T) {
	type observed = GroupObserved
	for name, c := range map[string]struct {
		change func(*observed)
		step   Step
		says   string
	}{
		"all is in place": {func(*observed) {}, CreateContent, ""},
		"no claims":       {func(o *observed) { o.Sources = nil }, Fail, "no claim matches"},
		"a bad selector": {func(o *observed) {
			o.Group.Spec.Source.Selector.MatchExpressions = []metav1.LabelSelectorRequirement{{Key: "a", Operator: "Like"}}
		}, Fail, "spec.source.selector"},
		"a pending claim": {func(o *observed) { o.Sources[1].Volume = nil }, Fail, "claim log is not bound"},
		"two drivers":     {func(o *observed) { o.Sources[1].Volume.Spec.CSI.Driver = "other" }, Fail, "one driver"},
		"two nodes":       {func(o *observed) { o.Sources[1].Node = "node-2" }, Fail, "node-1 and claim log on node-2"},
		"a default class": {func(o *observed) { o.Group.Spec.VolumeGroupSnapshotClassName = nil }, SetClass, ""},
		"no class":        {func(o *observed) { o.Classes = nil }, Fail, "does not exist"},
		"a wrong class":   {func(o *observed) { o.Classes[0].Driver = "other" }, Fail, "is for driver other"},
		"a secret where the user says": {func(o *observed) {
			stem := reserved + "group-snapshotter-secret-"
			o.Classes[0].Parameters = map[string]string{stem + "name": "key", stem + "namespace": "${volumegroupsnapshot.name}"}
		}, Fail, "secret-namespace"},
		"cut": {cut, CreateMemberContents, ""},
		"cut in part": {func(o *observed) {
			cut(o)
			o.Content.Status.VolumeSnapshotInfoList = o.Content.Status.VolumeSnapshotInfoList[:1]
		}, Fail, "no snapshot of the volume data"},
		"ready":                         {formed, None, "ready"},
		"a lost content is not retaken": {func(o *observed) { formed(o); o.Content = nil }, Fail, "does not exist"},
		"an earlier group's content":    {func(o *observed) { formed(o); o.Group.UID = "new" }, Fail, "another group"},
		"a member is not ready": {func(o *observed) {
			formed(o)
			o.Group.Status.ReadyToUse, o.Snapshots[0].Status = new(false), nil
		}, WaitForMembers, "not ready"},
		"deleted":                 {deletedGroup, DeleteMembers, ""},
		"deleted under a restore": {func(o *observed) { deletedGroup(o); o.Restoring = []string{"new"} }, WaitForRestore, "claim new"},
		"deleted with a member left": {func(o *observed) {
			deletedGroup(o)
			o.Snapshots = o.Snapshots[:1]
			o.Snapshots[0].DeletionTimestamp, o.Snapshots[0].Finalizers = &metav1.Time{}, []string{SourceFinalizer}
		}, WaitForMembers, ""},
		"deleted with only contents": {func(o *observed) { deletedGroup(o); o.Snapshots = nil }, DeleteMemberContents, ""},
		"deleted and emptied":        {emptied, DeleteContent, ""},
		"deleted and retained":       {func(o *observed) { emptied(o); o.Content.Spec.DeletionPolicy = "Retain" }, Release, ""},
		"deleted, not its content":   {func(o *observed) { emptied(o); o.Group.UID = "new" }, Release, ""},
		"gone":                       {func(o *observed) { formed(o); o.Group = nil }, None, ""},
		"gone before a deleted member": {func(o *observed) {
			formed(o)
			o.Group, o.Snapshots[0].DeletionTimestamp = nil, &metav1.Time{}
		}, DeleteMembers, ""},
	} {
		o := selecting()
		c.change(&o)
		if plan := DecideGroup(o); plan.Step != c.step || !strings.Contains(plan.Reason, c.says) {
			t.Errorf("%s: got %s (%s), want %s (%s)", name, plan.Step, plan.Reason, c.step, c.says)
		}
	}
}

func TestMembersHaveTheNamesThatTheStockControllerWouldGive(t *testing.T) {
	o := selecting()
	formed(&o)
	// This is the SHA-256 of the group's UID and the volume's handle.
	const digest = "91aa5f9d891a3eed89673a016995020f34876866bb96da5b88c71a0850ce4875"
	data := o.Snapshots[0]
	content := o.Contents["snapcontent-"+digest]
	if data.Name != "snapshot-"+digest || Handle(content) != "of-data" || content.Labels[NodeLabel] != "node-1" {
		t.Errorf("the member is %s, and its content %+v", data.Name, content)
	}
	if !GroupReady(o.Group) || *data.Status.VolumeGroupSnapshotName != "db" || !slices.Contains(data.Finalizers, MemberFinalizer) {
		t.Errorf("the group is %+v, and its member %+v", o.Group.Status, data)
	}
}

func TestNamesForADriverFollowTheStockFlags(t *testing.T) {
	content := &GroupContent{}
	content.Spec.VolumeGroupSnapshotRef.UID = "0123-4567"
	for naming, want := range map[Naming]string{{}: "groupsnapshot-0123-4567", {"g", -1}: "g-0123-4567", {"g", 6}: "g-012345"} {
		if got := naming.Group(content); got != want {
			t.Errorf("%v gives %s, want %s", naming, got, want)
		}
	}
}
