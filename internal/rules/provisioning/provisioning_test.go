package provisioning

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/locality"
)

const driver = "example.com"

// scene is a set of objects that agree with each other, for a case to disturb.
type scene struct {
	p             Provisioner
	claim, source *corev1.PersistentVolumeClaim
	class         *storagev1.StorageClass
	volume        *corev1.PersistentVolume
	users         Users
	snapshot      *snapshotv1.VolumeSnapshot
	content       *snapshotv1.VolumeSnapshotContent
}

func newScene(change func(*scene)) *scene {
	s := &scene{
		p: Provisioner{Driver: driver}, class: &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "fast"}, Provisioner: driver},
	}
	s.claim = &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{
		Namespace: "team", Name: "data", UID: "new", Annotations: map[string]string{
			storagehelpers.AnnStorageProvisioner: driver, "key": "chosen",
		},
	}}
	s.claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
	s.source = s.claim.DeepCopy()
	s.source.Name, s.source.UID, s.source.Spec.VolumeName, s.source.Status.Phase = "source", "old", "volume", corev1.ClaimBound
	s.volume = &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "volume", Finalizers: []string{VolumeFinalizer}},
		Spec: corev1.PersistentVolumeSpec{
			ClaimRef:                      &corev1.ObjectReference{Namespace: "team", Name: "source", UID: "old"},
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			PersistentVolumeSource: corev1.PersistentVolumeSource{
				CSI: &corev1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: "disk"},
			},
		}, Status: corev1.PersistentVolumeStatus{Phase: corev1.VolumeBound}}
	s.snapshot = &snapshotv1.VolumeSnapshot{
		ObjectMeta: metav1.ObjectMeta{Name: "backup", UID: "backup"}, Status: &snapshotv1.VolumeSnapshotStatus{ReadyToUse: new(true)},
	}
	s.content = &snapshotv1.VolumeSnapshotContent{
		Spec:   snapshotv1.VolumeSnapshotContentSpec{Driver: driver, VolumeSnapshotRef: corev1.ObjectReference{UID: "backup"}},
		Status: &snapshotv1.VolumeSnapshotContentStatus{SnapshotHandle: new("snap")},
	}
	change(s)
	return s
}

func perNode(s *scene) {
	s.p.Node = &locality.Node{Name: "a", Topology: Segment{"zone": "a"}}
	s.p.Home = s.p.Node
	s.volume.Spec.NodeAffinity = affinity([]Segment{{"zone": "a"}})
}

func allowed(key string, values ...string) []corev1.TopologySelectorTerm {
	return []corev1.TopologySelectorTerm{{MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: key, Values: values}}}}
}

func TestForClaim(t *testing.T) {
	for _, c := range []struct {
		want   ClaimStep
		reason string
		change func(*scene)
	}{
		{Provision, "must create the volume pvc-new", func(*scene) {}},
		{Leave, "has the volume", func(s *scene) { s.claim.Spec.VolumeName = "other" }},
		{Leave, "being deleted", func(s *scene) { s.claim.DeletionTimestamp = &metav1.Time{} }},
		{Leave, "has not handed", func(s *scene) { s.claim.Annotations = nil }},
		{Leave, "does not exist", func(s *scene) { s.class = nil }},
		{Leave, "is for the provisioner", func(s *scene) { s.class.Provisioner = "other" }},
		{Leave, "scheduler", func(s *scene) { s.class.VolumeBindingMode = new(storagev1.VolumeBindingWaitForFirstConsumer) }},
		{Refuse, "8Ei", func(s *scene) {
			s.claim.Spec.Resources.Requests[corev1.ResourceStorage] = resource.MustParse("1e999999999")
		}},
		{Refuse, "spec.selector", func(s *scene) { s.claim.Spec.Selector = &metav1.LabelSelector{} }},
		{Refuse, "another namespace", func(s *scene) {
			s.claim.Spec.DataSourceRef = &corev1.TypedObjectReference{Kind: "PersistentVolumeClaim", Name: "x", Namespace: new("others")}
		}},
		{Leave, "populator", func(s *scene) {
			s.claim.Spec.DataSourceRef = &corev1.TypedObjectReference{APIGroup: new("example.com"), Kind: "VolumeSnapshot", Name: "x"}
		}},
		{Volunteer, "no node", perNode},
		{Leave, "is for node b", func(s *scene) { perNode(s); s.claim.Annotations[storagehelpers.AnnSelectedNode] = "b" }},
		{TakeOver, "only the node that has source", func(s *scene) {
			perNode(s)
			s.claim.Annotations[storagehelpers.AnnSelectedNode] = "b"
			s.claim.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "source"}
		}},
		{Leave, "does not allow node a", func(s *scene) { perNode(s); s.class.AllowedTopologies = allowed("zone", "b") }},
	} {
		s := newScene(c.change)
		if got, reason := s.p.ForClaim(s.claim, s.class); got != c.want || !strings.Contains(reason, c.reason) {
			t.Errorf("got step %d (%s), want %d (%s)", got, reason, c.want, c.reason)
		}
	}
}

func TestForVolume(t *testing.T) {
	released := func(change func(*scene)) func(*scene) {
		return func(s *scene) { s.volume.Status.Phase = corev1.VolumeReleased; change(s) }
	}
	for name, c := range map[string]struct {
		want   VolumeStep
		change func(*scene)
	}{
		"bound":                   {Keep, func(*scene) {}},
		"bound and deleted":       {Keep, func(s *scene) { s.volume.DeletionTimestamp = &metav1.Time{} }},
		"bound with no finalizer": {AddFinalizer, func(s *scene) { s.volume.Finalizers = nil }},
		"released":                {Delete, released(func(*scene) {})},
		"released and deleted":    {Delete, released(func(s *scene) { s.volume.DeletionTimestamp = &metav1.Time{} })},
		"finalizer removed by hand": {Keep, released(func(s *scene) {
			s.volume.DeletionTimestamp, s.volume.Finalizers = &metav1.Time{}, nil
		})},
		"retained": {RemoveFinalizer, released(func(s *scene) {
			s.volume.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
		})},
		"freed for another claim": {Keep, released(func(s *scene) { s.volume.Spec.ClaimRef.UID = "" })},
		"freed and deleted": {RemoveFinalizer, released(func(s *scene) {
			s.volume.Spec.ClaimRef, s.volume.DeletionTimestamp = nil, &metav1.Time{}
		})},
		"its claim exists":           {Hold, released(func(s *scene) { s.users.Claim, s.source.Spec.VolumeName = s.source, "volume" })},
		"its claim went elsewhere":   {Delete, released(func(s *scene) { s.users.Claim, s.source.Spec.VolumeName = s.source, "other" })},
		"a new claim has the name":   {Delete, released(func(s *scene) { s.users.Claim = s.claim })},
		"attached":                   {Hold, released(func(s *scene) { s.users.Nodes = []string{"a"} })},
		"a twin is in use":           {Hold, released(func(s *scene) { s.users.Twins = append(s.users.Twins, newScene(perNode).volume) })},
		"a twin is due for deletion": {Delete, released(func(s *scene) { s.users.Twins = append(s.users.Twins, s.volume) })},
	} {
		s := newScene(c.change)
		if got, reason := ForVolume(s.volume, s.users); got != c.want {
			t.Errorf("%s: got step %d (%s), want %d", name, got, reason, c.want)
		}
	}
}

func TestAVolumeOfAnotherProvisionerOrNodeIsNotOurs(t *testing.T) {
	for name, change := range map[string]func(*scene){
		"":       perNode,
		"driver": func(s *scene) { s.volume.Spec.CSI.Driver = "other" },
		"provisioner": func(s *scene) {
			s.volume.Annotations = map[string]string{storagehelpers.AnnDynamicallyProvisioned: "operator"}
		},
		"node": func(s *scene) { perNode(s); s.volume.Spec.NodeAffinity = affinity([]Segment{{"zone": "b"}}) },
	} {
		if s := newScene(change); s.p.Owns(s.volume) != (name == "") {
			t.Errorf("wrong about a volume with another %q", name)
		}
	}
}

func says(t *testing.T, got string, err error, want string) {
	t.Helper()
	if err != nil {
		got = "error: " + err.Error()
	}
	if !strings.Contains(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestOnlyASourceThatIsTheUsersOwnIsCopied(t *testing.T) {
	small := func(s *scene) { s.claim.Spec.Resources.Requests[corev1.ResourceStorage] = resource.MustParse("1Mi") }
	for want, change := range map[string]func(*scene){
		"disk":                   func(*scene) {},
		"is not bound to it":     func(s *scene) { s.volume.Spec.ClaimRef.UID = "somebody else's" },
		"source is not bound":    func(s *scene) { s.volume = nil },
		"being deleted":          func(s *scene) { s.source.DeletionTimestamp = &metav1.Time{} },
		"not belong to":          func(s *scene) { s.volume.Spec.CSI.Driver = "other" },
		"1Mi, less than the 1Gi": small,
	} {
		s := newScene(change)
		handle, err := CheckClone(driver, s.claim, s.source, s.volume)
		says(t, handle, err, want)
	}
	block := func(s *scene) { s.content.Spec.SourceVolumeMode = new(corev1.PersistentVolumeBlock) }
	for want, change := range map[string]func(*scene){
		"":                       func(s *scene) { s.snapshot.DeletionTimestamp = &metav1.Time{} },
		"is not bound to it":     func(s *scene) { s.content.Spec.VolumeSnapshotRef.UID = "somebody else's" },
		"not ready":              func(s *scene) { s.snapshot.Status = nil },
		"being deleted":          func(s *scene) { s.content.DeletionTimestamp = &metav1.Time{} },
		"belongs to the driver":  func(s *scene) { s.content.Spec.Driver = "other" },
		"1Mi, less than the 1Gi": func(s *scene) { small(s); s.snapshot.Status.RestoreSize = new(resource.MustParse("1Gi")) },
		annAllowModeChange:       block,
		" ":                      func(s *scene) { block(s); s.content.Annotations = map[string]string{annAllowModeChange: "true"} },
	} {
		s := newScene(change)
		handle, err := CheckRestore(driver, s.claim, s.snapshot, s.content)
		says(t, handle, err, strings.TrimSpace(want))
		if (handle == "snap") != (strings.TrimSpace(want) == "") {
			t.Errorf("%q: got the handle %q and %v", want, handle, err)
		}
	}
}

func TestClassParameters(t *testing.T) {
	const name, namespace = ReservedPrefix + "provisioner-secret-name", ReservedPrefix + "provisioner-secret-namespace"
	for want, parameters := range map[string]map[string]string{
		"secret team/chosen-pvc-new":  {name: "${pvc.annotations['key']}-${pv.name}", namespace: "${pvc.namespace}"},
		"secret all/default":          {ReservedPrefix + "secret-name": "default", ReservedPrefix + "secret-namespace": "all"},
		`here: ["pvc.name"]`:          {name: "x", namespace: "${pvc.name}"},
		`here: ["pvc.annotations['`:   {name: "x", namespace: "${pvc.annotations['key']}"},
		"given together":              {name: "x"},
		"not a valid name":            {name: "../x", namespace: "y"},
		"secret-name exclude":         {name: "x", namespace: "y", "csiProvisionerSecretName": "x", "csiProvisionerSecretNamespace": "y"},
		`"fsType"] exclude`:           {"fsType": "xfs", ReservedPrefix + "fstype": "ext4"},
		"pvc/namespace\" is unknown":  {ReservedPrefix + "pvc/namespace": "forged"},
		"xfs, map[fsType:xfs size:2]": {"fsType": "xfs", "size": "2"},
		"btrfs, map[]":                {},
	} {
		s := newScene(func(s *scene) { s.class.Parameters = parameters })
		order, err := NewOrder(driver, s.claim, s.class, Settings{DefaultFSType: "btrfs"})
		if err != nil {
			says(t, "", err, want)
			continue
		}
		a := order.Volume.Annotations
		says(t, fmt.Sprintf("secret %s/%s, %s, %v", a[annDeletionSecretNamespace], a[annDeletionSecretName],
			order.Volume.Spec.CSI.FSType, order.Parameters), nil, want)
	}
}

func TestPlacement(t *testing.T) {
	a, b, c := Segment{"zone": "a"}, Segment{"zone": "b"}, Segment{"zone": "c"}
	var vast corev1.TopologySelectorTerm
	for i := range 100 {
		vast.MatchLabelExpressions = append(vast.MatchLabelExpressions, allowed(fmt.Sprint(i), "a", "b")[0].MatchLabelExpressions...)
	}
	if Allows([]corev1.TopologySelectorTerm{vast}, Segment{"0": "a"}) {
		t.Error("a node that has one of the labels is allowed")
	}
	for want, p := range map[string]Placement{
		"multiply out":           {Allowed: []corev1.TopologySelectorTerm{vast}},
		"[zone=b zone=c zone=a]": {Cluster: []Segment{c, a, b, a, {"rack": "1"}}, Selected: b},
		"[zone=b]":               {Cluster: []Segment{a, b}, Selected: b, Strict: true},
		"[zone=c zone=a]":        {Allowed: allowed("zone", "a", "c"), Selected: Segment{"zone": "c", "rack": "1"}},
		"do not include":         {Allowed: allowed("zone", "a"), Selected: b},
		"on any node":            {},
	} {
		segments, err := p.Segments()
		says(t, fmt.Sprint(segments), err, want)
	}

	zoneOf := func(claim string) string {
		segments, _ := Placement{ClaimName: claim, Cluster: []Segment{a, b, c}}.Segments()
		return segments[0].String()
	}
	if x, y, z := zoneOf("data-db-0"), zoneOf("data-db-1"), zoneOf("data-db-2"); x == y || y == z || x == z || zoneOf("logs-db-1") != y {
		t.Errorf("a StatefulSet's claims went to %s, %s and %s, and the second pod's other claim to %s", x, y, z, zoneOf("logs-db-1"))
	}
}

func newTestOrder(tb testing.TB) *Order {
	s := newScene(perNode)
	order, err := NewOrder(driver, s.claim, s.class, Settings{})
	if err != nil {
		tb.Fatal(err)
	}
	return order
}

func TestADiskMustBeWhatWasOrdered(t *testing.T) {
	order := newTestOrder(t)
	order.SourceHandle = "snap"
	for want, disk := range map[string]Disk{
		"size 1Gi":     {Handle: "x", Filled: true},
		"size 2Gi":     {Handle: "x", Filled: true, Bytes: 2 << 30},
		"made 1 bytes": {Handle: "x", Filled: true, Bytes: 1},
		"ignored":      {Handle: "x"},
		"no volume ID": {},
	} {
		if volume, err := order.Fulfil(disk); err != nil {
			says(t, "", err, want)
		} else {
			says(t, "size "+volume.Spec.Capacity.Storage().String(), nil, want)
		}
	}
}

func TestAnOrderIsRepeatedWhileItsDiskMayExist(t *testing.T) {
	order := &Order{}
	soon, late := order.Placed.Add(time.Hour), order.Placed.Add(2*orderLifetime)
	for _, c := range []struct {
		before  History
		failure Failure
		now     time.Time
		want    bool
	}{
		{History{Vague: 99}, Unanswered, late, true},
		{History{}, Vague, soon, true},
		{History{Vague: vaguePatience}, Vague, soon, false},
		{History{Unanswered: true, Vague: 99}, Vague, soon, true},
		{History{Unanswered: true, Vague: 99}, Vague, late, false},
		{History{Unanswered: true}, Rejected, soon, false},
	} {
		if _, got := c.before.After(c.failure, order, c.now); got != c.want {
			t.Errorf("%+v: got %t", c, got)
		}
	}
}

func FuzzParseOrder(f *testing.F) {
	good, err := json.Marshal(newTestOrder(f))
	if _, parseErr := ParseOrder(good, driver, "new"); err != nil || parseErr != nil {
		f.Fatal(err, parseErr)
	}
	for _, seed := range []string{string(good), `{"version":2}`, `{"version":1}`, "null", ""} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		if order, err := ParseOrder(encoded, driver, "new"); err == nil {
			volume, err := order.Fulfil(Disk{Handle: "x", Filled: true})
			if err != nil || volume.Name != "pvc-new" || volume.Spec.CSI.Driver != driver {
				t.Errorf("got %v, %v", volume, err)
			}
		}
	})
}

func FuzzSecretRef(f *testing.F) {
	f.Add("${pvc.annotations['a.namespace']}", "${pvc.namespace}")
	f.Add("$pvc.name${", "${pvc.annotations['a.namespace']}")
	f.Fuzz(func(t *testing.T, name, namespace string) {
		parameters := map[string]string{ReservedPrefix + "x-secret-name": name, ReservedPrefix + "x-secret-namespace": namespace}
		resolve := func(chosen string) *corev1.SecretReference {
			ref, _ := SecretRef(parameters, "x", claimTokens("volume", "team", chosen, map[string]string{"a.namespace": chosen}))
			return ref
		}
		one, two := resolve("aaa"), resolve("bbb")
		if one != nil && (one.Namespace != two.Namespace || len(validation.IsDNS1123Subdomain(one.Name)) > 0) {
			t.Errorf("a user steered %v to %v", one, two)
		}
	})
}

func TestALimitLeavesRoomForItsLastBlock(t *testing.T) {
	for limit, want := range map[int64]int64{0: 0, 10e6: 10e6, 1e9: 1_000_001_536, 1 << 30: 1 << 30, 1<<63 - 1: 1<<63 - 4096} {
		if got := localLimit(limit); got != want {
			t.Errorf("a limit of %d became %d, want %d", limit, got, want)
		}
	}
}
