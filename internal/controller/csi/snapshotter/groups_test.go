package snapshotter_test

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	groupv1beta2 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1beta2"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/locality"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
	"github.com/stowage/stowage/internal/snapshotcrd"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

// withDatabase returns a world with the claims of addDatabase, and a default class for groups.
func withDatabase(t *testing.T, policy snapshotv1.DeletionPolicy, parameters map[string]string) *testworld.World {
	t.Helper()
	w := testworld.WithDriver(t, faultdriver.Options{Groups: true})
	w.InstallSnapshots()
	addDatabase(w)
	class := &rules.GroupClass{ObjectMeta: w.Global(), Driver: w.Driver.Name, DeletionPolicy: policy, Parameters: parameters}
	class.Annotations = map[string]string{rules.DefaultGroupClassAnnotation: "true"}
	w.Create(class)
	return w
}

// addDatabase binds three claims, of which a group takes data and log.
func addDatabase(w *testworld.World) {
	for _, name := range []string{"data", "log", "cache"} {
		v := w.NewVolume(name)
		c := w.AddClaim(name, func(c *claim) { c.Spec.VolumeName, c.Labels = v.Name, map[string]string{"part": name} })
		v.Spec.ClaimRef = &corev1.ObjectReference{Namespace: w.ID, Name: c.Name, UID: c.UID}
		v.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: w.Driver.Name, VolumeHandle: w.Driver.AddDisk(name, testworld.GiB)}
		v.Spec.NodeAffinity = testworld.Affinity("place", w.ID)
		w.Create(v)
		testworld.EditStatus(w, c, func(c *claim) { c.Status.Phase = corev1.ClaimBound })
	}
}

var notTheCache = &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{
	{Key: "part", Operator: metav1.LabelSelectorOpIn, Values: []string{"data", "log"}},
}}

func takeGroup(w *testworld.World) *rules.Group {
	return testworld.Add(w, &rules.Group{ObjectMeta: w.Local("db")}, func(g *rules.Group) { g.Spec.Source.Selector = notTheCache })
}

func groupContentOf(g *rules.Group) *rules.GroupContent {
	return &rules.GroupContent{ObjectMeta: metav1.ObjectMeta{Name: rules.GroupContentName(g)}}
}

func snapshotsIn(w *testworld.World) []snapshot {
	var list snapshotv1.VolumeSnapshotList
	must.Do(w, w.Client.List(w.Context(), &list, client.InNamespace(w.ID)))
	return list.Items
}

// awaitGroup returns the members, which must be ready once their group is, and be all that the driver has.
func awaitGroup(w *testworld.World, g *rules.Group) []snapshot {
	w.Helper()
	w.Until(g, "the group to be ready", func() bool { return rules.GroupReady(g) })
	members, disks := snapshotsIn(w), map[string]string{}
	for _, disk := range w.Driver.Disks() {
		disks[disk.Name] = disk.ID
	}
	if taken := w.Driver.Snapshots(); len(members) != 2 || len(taken) != 2 {
		w.Fatalf("the group has %d members, and the driver %v", len(members), taken)
	}
	for _, member := range members {
		handle := rules.Handle(testworld.Read(w, contentOf(&member)))
		isItsOwn := func(s faultdriver.Snapshot) bool {
			return s.ID == handle && s.DiskID == disks[*member.Spec.Source.PersistentVolumeClaimName]
		}
		if !rules.Ready(&member) || member.Status.RestoreSize.Value() != testworld.GiB ||
			!slices.ContainsFunc(w.Driver.Snapshots(), isItsOwn) {
			w.Fatalf("the member %+v has the snapshot %q", member, handle)
		}
	}
	return members
}

// nothingLeft checks that nothing remains of a group, in the API or in the driver.
func nothingLeft(w *testworld.World, g *rules.Group) func() error {
	return func() error {
		var contents snapshotv1.VolumeSnapshotContentList
		must.Do(w, w.Client.List(w.Context(), &contents))
		left := slices.DeleteFunc(contents.Items, func(c content) bool { return c.Spec.Driver != w.Driver.Name })
		if members, taken := snapshotsIn(w), w.Driver.Snapshots(); len(members)+len(left)+len(taken) > 0 {
			return fmt.Errorf("%d snapshots and %d contents are left, and the driver has %v", len(members), len(left), taken)
		}
		return errors.Join(w.Absent(g.DeepCopy()), w.Absent(groupContentOf(g)))
	}
}

func TestAGroupKeepsItsMembersAndItsSecretUntilItIsDeleted(t *testing.T) {
	t.Parallel()
	const stem = "csi.storage.k8s.io/group-snapshotter-secret-"
	w := withDatabase(t, snapshotv1.VolumeSnapshotContentDelete, map[string]string{
		"speed": "high", stem + "name": "${volumegroupsnapshot.name}", stem + "namespace": "${volumegroupsnapshot.namespace}",
	})
	w.Create(&corev1.Secret{ObjectMeta: w.Local("db"), StringData: map[string]string{"key": "value"}})
	w.Driver.SetSnapshotsReady(false)
	w.StartWith(w.Driver, driven.Options{ExtraCreateMetadata: true})
	g := takeGroup(w)
	w.Until(g, "the group to be cut", func() bool { return g.Status != nil && g.Status.CreationTime != nil })
	if rules.GroupReady(g) {
		t.Error("the group is ready before the driver says so")
	}
	w.Driver.SetSnapshotsReady(true)
	member := &awaitGroup(w, g)[0]
	request := faultdriver.Requests[*csi.CreateVolumeGroupSnapshotRequest](w.Driver)[0]
	if request.GetName() != "groupsnapshot-"+string(g.UID) || request.GetSecrets()["key"] != "value" || !maps.Equal(request.GetParameters(),
		map[string]string{
			"speed": "high", "csi.storage.k8s.io/volumegroupsnapshot/name": "db", "csi.storage.k8s.io/volumegroupsnapshot/namespace": w.ID,
			"csi.storage.k8s.io/volumegroupsnapshotcontent/name": "groupsnapcontent-" + string(g.UID),
		}) {
		t.Errorf("the driver was asked %v", request)
	}

	w.Delete(member)
	w.Told(member, "SnapshotDeletePending", "only with its VolumeGroupSnapshot db")
	restored := w.AddClaim("restored", func(c *claim) {
		c.Spec.DataSource = &corev1.TypedLocalObjectReference{
			APIGroup: new(snapshotv1.GroupName), Kind: "VolumeSnapshot", Name: member.Name,
		}
	})
	w.Delete(&rules.GroupClass{ObjectMeta: w.Global()})
	w.Delete(g)
	w.Told(g, "SnapshotDeletePending", "claim restored")
	awaitGroup(w, g)
	testworld.EditStatus(w, restored, func(c *claim) { c.Status.Phase = corev1.ClaimBound })
	testenv.Eventually(t, "the deletion", nothingLeft(w, g))
	if request := faultdriver.Requests[*csi.DeleteVolumeGroupSnapshotRequest](w.Driver)[0]; request.GetSecrets()["key"] != "value" {
		t.Errorf("the driver was asked %v", request)
	}
}

func TestAGroupThatIsDeletedWhileItsCallIsInDoubtDoesNotLeak(t *testing.T) {
	t.Parallel()
	w := withDatabase(t, snapshotv1.VolumeSnapshotContentDelete, nil)
	w.Driver.Inject("CreateVolumeGroupSnapshot", faultdriver.Fault{AfterEffect: true, Code: codes.DeadlineExceeded, Times: 1})
	heal := w.Driver.Inject("CreateVolumeGroupSnapshot", faultdriver.Fault{Code: codes.Internal})
	w.Start()
	g := takeGroup(w)
	w.Called("CreateVolumeGroupSnapshot", 2)
	w.Until(g, "the error", func() bool { return g.Status != nil && g.Status.Error != nil })
	w.Delete(g)
	c := groupContentOf(g)
	w.Until(c, "the content's deletion to begin", func() bool { return c.DeletionTimestamp != nil })
	heal()
	testenv.Eventually(t, "the deletion", nothingLeft(w, g))
}

func TestAnyWriteForAGroupMayBeTheLast(t *testing.T) {
	t.Parallel()
	w := withDatabase(t, snapshotv1.VolumeSnapshotContentDelete, nil)
	g := takeGroup(w)
	w.DieAfterEveryWrite("the group", func() error {
		if !rules.GroupReady(testworld.Read(w, g)) {
			return fmt.Errorf("its status is %+v", g.Status)
		}
		return nil
	})
	awaitGroup(w, g)
	w.Delete(g)
	w.DieAfterEveryWrite("the deletion", nothingLeft(w, g))
}

func TestARetainedGroupCanBeImportedOnItsNode(t *testing.T) {
	t.Parallel()
	w := withDatabase(t, snapshotv1.VolumeSnapshotContentRetain, nil)
	// No Node has these labels, so the contents name none, as the stock controller's never do.
	other := faultdriver.Start(t, faultdriver.Options{Name: w.Driver.Name, Groups: true})
	for place, driver := range map[string]*faultdriver.Driver{w.ID: w.Driver, "elsewhere": other} {
		w.StartWith(driver, driven.Options{Home: &locality.Node{Name: place, Topology: map[string]string{"place": place}}})
	}
	g := takeGroup(w)
	members := awaitGroup(w, g)
	w.Delete(g)
	w.Gone(g)
	for _, retained := range []client.Object{groupContentOf(g), contentOf(&members[0]), contentOf(&members[1])} {
		w.Delete(retained)
		w.Gone(retained)
	}

	taken := w.Driver.Snapshots()
	handles := &groupv1.GroupSnapshotHandles{VolumeGroupSnapshotHandle: taken[0].Group}
	for _, s := range taken {
		handles.VolumeSnapshotHandles = append(handles.VolumeSnapshotHandles, s.ID)
	}
	w.Create(&rules.GroupContent{ObjectMeta: w.Global(), Spec: groupv1.VolumeGroupSnapshotContentSpec{
		Driver: w.Driver.Name, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete,
		Source:                 groupv1.VolumeGroupSnapshotContentSource{GroupSnapshotHandles: handles},
		VolumeGroupSnapshotRef: corev1.ObjectReference{Namespace: w.ID, Name: "old"},
	}})
	g = &rules.Group{ObjectMeta: w.Local("old")}
	g.Spec.Source.VolumeGroupSnapshotContentName = &w.ID
	w.Create(g)
	w.Until(g, "the import", func() bool { return rules.GroupReady(g) })
	addContent(w, taken[0].ID, "member")
	member := importSnapshot(w, "member")
	w.Until(member, "to join its group", func() bool { return rules.Ready(member) && member.Status.VolumeGroupSnapshotName != nil })
	w.Delete(g)
	testenv.Eventually(t, "the deletion", nothingLeft(w, g))
	if calls := other.Calls("CreateVolumeGroupSnapshot") + other.Calls("DeleteVolumeGroupSnapshot"); calls > 0 {
		t.Errorf("the other node made %d calls", calls)
	}
}

func TestGroupsStartWhenAClusterComesToServeOnlyTheirBetaAPI(t *testing.T) {
	t.Parallel()
	cluster := testcluster.Start(t, testcluster.Options{})
	w := &testworld.World{T: t, Cluster: cluster, ID: cluster.Namespace(t), Driver: faultdriver.Start(t, faultdriver.Options{Groups: true})}
	addDatabase(w)
	w.RunController(w.Config, controller.Options{
		Controllers: []string{"snapshot-controller"}, CSI: sidecar.Options{Addresses: []string{w.Driver.Address}, Namespace: w.ID},
	})
	w.Called("GroupControllerGetCapabilities", 1)
	definitions := testcluster.StandardSnapshotDefinitions(t)
	for _, d := range definitions {
		if d.Spec.Group == groupv1.GroupName {
			d.Spec.Versions = d.Spec.Versions[1:]
		}
	}
	must.Do(t, snapshotcrd.Apply(t.Context(), w.Config, definitions))

	scheme := runtime.NewScheme()
	must.Do(t, groupv1beta2.AddToScheme(scheme))
	beta := must.Get(client.New(w.Config, client.Options{Scheme: scheme}))(t)
	g := &groupv1beta2.VolumeGroupSnapshot{ObjectMeta: w.Local("db")}
	g.Spec.Source.Selector, g.Spec.VolumeGroupSnapshotClassName = notTheCache, &w.ID
	class := &groupv1beta2.VolumeGroupSnapshotClass{ObjectMeta: w.Global(), Driver: w.Driver.Name, DeletionPolicy: "Delete"}
	must.Do(t, errors.Join(beta.Create(t.Context(), g), beta.Create(t.Context(), class)))
	testenv.Eventually(t, "the group", func() error {
		must.Do(t, beta.Get(t.Context(), client.ObjectKeyFromObject(g), g))
		if g.Status == nil || g.Status.ReadyToUse == nil || !*g.Status.ReadyToUse {
			return fmt.Errorf("its status is %+v", g.Status)
		}
		return nil
	})
	if owner := snapshotsIn(w)[0].OwnerReferences[0]; owner.APIVersion != groupv1beta2.SchemeGroupVersion.String() {
		t.Errorf("the garbage collector could not find the owner %v", owner)
	}
}
