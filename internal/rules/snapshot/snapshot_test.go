package snapshot

import (
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
)

// protectedSource returns a snapshot whose next step is to get a content.
func protectedSource() Observed {
	o := Observed{
		Snapshot: &snapshotv1.VolumeSnapshot{
			ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "copy", UID: "s", Finalizers: []string{SourceFinalizer, BoundFinalizer}},
		},
		Claim: &corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "data", UID: "c", Finalizers: []string{ClaimFinalizer}},
		},
		Volume: &corev1.PersistentVolume{},
		Classes: []snapshotv1.VolumeSnapshotClass{{
			ObjectMeta: metav1.ObjectMeta{Name: "class", Annotations: map[string]string{DefaultClassAnnotation: "true"}},
			Driver:     "driver", DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete,
		}},
	}
	o.Snapshot.Spec.Source.PersistentVolumeClaimName, o.Snapshot.Spec.VolumeSnapshotClassName = new("data"), new("class")
	o.Claim.Status.Phase = corev1.ClaimBound
	o.Volume.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "ns", UID: "c"}
	o.Volume.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "driver", VolumeHandle: "disk"}
	return o
}

func taken(o *Observed) {
	o.Content = Decide(*o).Content
	MarkTaken(o.Content, Taken{Handle: "handle", Ready: true})
	o.Snapshot.Status = statusFrom(o.Content, o.Snapshot)
}

func deleted(o *Observed) {
	taken(o)
	o.Snapshot.DeletionTimestamp = &metav1.Time{}
}

func released(o *Observed) {
	deleted(o)
	o.Content.Annotations = map[string]string{BeingDeletedAnnotation: "yes"}
}

func secretIn(namespace string) func(*Observed) {
	return func(o *Observed) {
		o.Classes[0].Parameters = map[string]string{
			reserved + "snapshotter-secret-name": "key", reserved + "snapshotter-secret-namespace": namespace,
		}
	}
}

func TestDecide(t *testing.T) {
	noClass := func(o *Observed) { o.Snapshot.Spec.VolumeSnapshotClassName = nil }
	for name, c := range map[string]struct {
		change func(*Observed)
		step   Step
		cause  Cause
	}{
		"all is in place":        {func(*Observed) {}, CreateContent, ""},
		"no claim":               {func(o *Observed) { o.Claim = nil }, Fail, ClaimMissing},
		"a pending claim":        {func(o *Observed) { o.Claim.Status.Phase = corev1.ClaimPending }, Fail, ClaimNotBound},
		"another claim's volume": {func(o *Observed) { o.Volume.Spec.ClaimRef.UID = "other" }, Fail, ClaimNotBound},
		"a deleted claim": {func(o *Observed) {
			o.Claim.DeletionTimestamp, o.Claim.Finalizers = &metav1.Time{}, nil
		}, Fail, ClaimDeleted},
		"a deleted claim that is held": {func(o *Observed) { o.Claim.DeletionTimestamp = &metav1.Time{} }, CreateContent, ""},
		"a volume without a driver":    {func(o *Observed) { o.Volume.Spec.CSI = nil }, Fail, NotCSI},
		"no class":                     {func(o *Observed) { o.Classes = nil }, Fail, ClassMissing},
		"another driver's class":       {func(o *Observed) { o.Classes[0].Driver = "other" }, Fail, WrongDriver},
		"a default class":              {noClass, SetClass, ""},
		"another driver's default":     {func(o *Observed) { noClass(o); o.Classes[0].Driver = "other" }, Fail, NoDefaultClass},
		"two defaults": {func(o *Observed) { noClass(o); o.Classes = append(o.Classes, o.Classes[0]) },
			Fail, SeveralDefaults},
		"a reserved parameter": {func(o *Observed) {
			o.Classes[0].Parameters = map[string]string{reserved + "x": ""}
		}, Fail, BadParameters},
		"a secret beside the snapshot":  {secretIn("${volumesnapshot.namespace}"), CreateContent, ""},
		"a secret where the user says":  {secretIn("${volumesnapshot.name}"), Fail, BadParameters},
		"an unprotected claim":          {func(o *Observed) { o.Claim.Finalizers = nil }, ProtectClaim, ""},
		"an unprotected snapshot":       {func(o *Observed) { o.Snapshot.Finalizers = nil }, Protect, ""},
		"ready":                         {taken, None, ""},
		"a lost content is not retaken": {func(o *Observed) { taken(o); o.Content = nil }, Fail, ContentMissing},
		"an earlier snapshot's content": {func(o *Observed) { taken(o); o.Snapshot.UID = "new" }, Fail, ContentMisbound},
		"another namespace's content": {func(o *Observed) { taken(o); o.Content.Spec.VolumeSnapshotRef.Namespace = "other" },
			Fail, ContentMisbound},
		"an import of a taken content": {func(o *Observed) {
			taken(o)
			o.Snapshot.Spec.Source = snapshotv1.VolumeSnapshotSource{VolumeSnapshotContentName: &o.Content.Name}
		}, Fail, ContentMismatch},
		"deleted":                        {deleted, ReleaseContent, ""},
		"deleted under a restore":        {func(o *Observed) { released(o); o.Restoring = []string{"new"} }, WaitForRestore, ""},
		"deleted and released":           {released, DeleteContent, ""},
		"deleted and retained":           {func(o *Observed) { released(o); o.Content.Spec.DeletionPolicy = "Retain" }, Release, ""},
		"deleted with another's content": {func(o *Observed) { released(o); o.Snapshot.UID = "new" }, Release, ""},
		"deleted with data left": {func(o *Observed) {
			released(o)
			o.Content.DeletionTimestamp = &metav1.Time{}
		}, WaitForDriver, ""},
		"deleted from a group": {func(o *Observed) {
			deleted(o)
			o.Snapshot.Finalizers = append(o.Snapshot.Finalizers, MemberFinalizer)
		}, WaitForGroup, ""},
		"a member is never taken alone": {func(o *Observed) {
			MarkMember(o.Snapshot, selecting())
		}, Fail, ContentMissing},
	} {
		o := protectedSource()
		c.change(&o)
		if plan := Decide(o); plan.Step != c.step || plan.Cause != c.cause || plan.Reason == "" {
			t.Errorf("%s: got %s %s (%s), want %s %s", name, plan.Step, plan.Cause, plan.Reason, c.step, c.cause)
		}
	}
}

func TestDecideContent(t *testing.T) {
	for traits, want := range map[string]ContentStep{
		"":                                Take,
		"taken":                           Take,
		"taken ready":                     Rest,
		"taken ready creating":            Settle,
		"unbound":                         Rest,
		"imported unbound":                Inquire,
		"taken ready deleted":             Rest,
		"taken ready released":            Rest,
		"taken ready deleted released":    Destroy,
		"taken creating deleted released": Destroy,
		"taken deleted released retained": Forget,
		"grouped":                         Rest,
		"taken deleted released grouped":  Forget,
		"imported taken deleted released grouped": Forget,
		"creating deleted released":               Take,
		"deleted released":                        Forget,
		"imported deleted released":               Forget,
		"imported taken ready deleted unbound":    Destroy,
	} {
		c := Decide(protectedSource()).Content
		c.Annotations = map[string]string{}
		for trait := range strings.FieldsSeq(traits) {
			map[string]func(){
				"taken":    func() { MarkTaken(c, Taken{Handle: "handle"}) },
				"ready":    func() { c.Status.ReadyToUse = new(true) },
				"creating": func() { c.Annotations[BeingCreatedAnnotation] = "yes" },
				"released": func() { c.Annotations[BeingDeletedAnnotation] = "yes" },
				"grouped":  func() { c.Annotations[groupHandleAnnotation] = "group" },
				"deleted":  func() { c.DeletionTimestamp = &metav1.Time{} },
				"retained": func() { c.Spec.DeletionPolicy = snapshotv1.VolumeSnapshotContentRetain },
				"unbound":  func() { c.Spec.VolumeSnapshotRef.UID = "" },
				"imported": func() { c.Spec.Source = snapshotv1.VolumeSnapshotContentSource{SnapshotHandle: new("handle")} },
			}[trait]()
		}
		if got, reason := DecideContent(c); got != want {
			t.Errorf("%q: got %s (%s), want %s", traits, got, reason, want)
		}
	}
}

func TestLongNodeNamesMakeDistinctLabels(t *testing.T) {
	long := strings.Repeat("n", 29) + "." + strings.Repeat("n", 60)
	a, b := NodeLabelValue(long+"a"), NodeLabelValue(long+"b")
	if faults := validation.IsValidLabelValue(a); a == b || len(faults) > 0 || NodeLabelValue("short") != "short" {
		t.Errorf("got %q and %q: %v", a, b, faults)
	}
}
