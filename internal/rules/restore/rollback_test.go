package restore

import (
	"strings"
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/keep"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

var (
	now       = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	claimName = types.NamespacedName{Namespace: "shop", Name: "data"}
)

func ago(d time.Duration) metav1.Time { return metav1.NewTime(now.Add(-d)) }

func size(text string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(text)}
}

// pair returns a claim that is bound to the volume pv-UID on node a.
func pair(uid string) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	modes := []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data", UID: types.UID(uid)}}
	claim.Spec.VolumeName, claim.Spec.AccessModes, claim.Spec.Resources.Requests = "pv-"+uid, modes, size("1Gi")
	claim.Status.Phase = corev1.ClaimBound

	volume := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{
		Name: "pv-" + uid, UID: types.UID("of-" + uid), Finalizers: []string{provisioning.VolumeFinalizer},
	}}
	volume.Spec.Capacity, volume.Spec.AccessModes, volume.Spec.PersistentVolumeReclaimPolicy = size("1Gi"), modes, "Delete"
	volume.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "shop", Name: "data", UID: claim.UID}
	volume.Spec.CSI = &corev1.CSIPersistentVolumeSource{
		Driver: api.Driver, VolumeHandle: "disk-" + uid, VolumeAttributes: map[string]string{keep.Parameter: "24h"},
	}
	volume.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
		MatchExpressions: []corev1.NodeSelectorRequirement{{Key: api.NodeKey, Operator: corev1.NodeSelectorOpIn, Values: []string{"a"}}},
	}}}}
	volume.Status.Phase = corev1.VolumeBound
	return claim, volume
}

func newRollback() *Observed {
	o := &Observed{
		Restore: &api.VolumeRestore{ObjectMeta: metav1.ObjectMeta{CreationTimestamp: ago(time.Second)}, Spec: api.RestoreSpec{
			Claim: api.Reference{Name: "data", UID: "1"}, Snapshot: api.Reference{Name: "nightly", UID: "s"}, NodeName: "a",
		}},
		Snapshot: &snapshotv1.VolumeSnapshot{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "nightly", UID: "s"},
			Status:     &snapshotv1.VolumeSnapshotStatus{ReadyToUse: new(true), RestoreSize: new(resource.MustParse("1Gi"))},
		},
		Content: &snapshotv1.VolumeSnapshotContent{
			ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{locality.ContentLabel: "a"}},
			Spec: snapshotv1.VolumeSnapshotContentSpec{
				Driver: api.Driver, VolumeSnapshotRef: corev1.ObjectReference{Namespace: "shop", Name: "nightly", UID: "s"},
			},
			Status: &snapshotv1.VolumeSnapshotContentStatus{SnapshotHandle: new("copy")},
		},
	}
	o.Claim, o.Volume = pair("1")
	return o
}

func begin(o *Observed) {
	o.Restore.Finalizers = []string{api.RestoreFinalizer}
	o.Restore.Status = api.RestoreStatus{Phase: api.RestoreCopying, VolumeHandle: "disk-1", SnapshotHandle: "copy", HeartbeatTime: ago(0)}
}

func TestARollbackIsOnRecordBeforeTheDriverIsCalled(t *testing.T) {
	o := newRollback()
	expect := func(want Step) Plan {
		t.Helper()
		plan := Decide(*o, now)
		if plan.Step != want {
			t.Fatalf("got %+v, want %s", plan, want)
		}
		return plan
	}
	expect(Protect)
	o.Restore.Finalizers = []string{api.RestoreFinalizer}
	if plan := expect(Begin); plan.VolumeHandle != "disk-1" || plan.SnapshotHandle != "copy" {
		t.Errorf("it begins with %+v", plan)
	}
	begin(o)
	expect(Swap)
	o.Restore.Spec.WaitForPodsSeconds = 60
	expect(SwapWhenFree)
	o.Restore.Status.Phase = api.RestoreSucceeded
	expect(Release)
	o.Restore.Finalizers = nil
	expect(Rest)
}

func TestAnObstacleRefusesARollbackOrAbandonsIt(t *testing.T) {
	deleted := new(ago(0))
	for reason, change := range map[string]func(*Observed){
		"the VolumeRestore was deleted": func(o *Observed) { o.Restore.DeletionTimestamp = deleted },
		"did not attend": func(o *Observed) {
			o.Restore.CreationTimestamp = ago(time.Hour)
			if !o.Restore.Status.HeartbeatTime.IsZero() {
				o.Restore.Status.HeartbeatTime = ago(Patience + time.Second)
			}
		},
		"claim data does not exist":          func(o *Observed) { o.Claim, o.Volume = nil, nil },
		"claim data is not the one":          func(o *Observed) { o.Claim, o.Volume = pair("2") },
		"claim data is being deleted":        func(o *Observed) { o.Claim.DeletionTimestamp = deleted },
		"claim data is not bound":            func(o *Observed) { o.Claim.Status.Phase = corev1.ClaimPending },
		"pv-1 is not bound to claim data":    func(o *Observed) { o.Volume.Spec.ClaimRef.UID = "another" },
		"not of the driver":                  func(o *Observed) { o.Volume.Spec.CSI.Driver = "example.com" },
		"does not name one node":             func(o *Observed) { o.Volume.Spec.NodeAffinity = nil },
		"is on node a, not on b":             func(o *Observed) { o.Restore.Spec.NodeName = "b" },
		"nightly does not exist":             func(o *Observed) { o.Snapshot, o.Content = nil, nil },
		"nightly is not the one":             func(o *Observed) { o.Snapshot.UID = "later" },
		"nightly is being deleted":           func(o *Observed) { o.Snapshot.DeletionTimestamp = deleted },
		"nightly is not ready":               func(o *Observed) { o.Snapshot.Status = nil },
		"the snapshot nightly is not ready":  func(o *Observed) { o.Content = nil },
		"is not bound to it":                 func(o *Observed) { o.Content.Spec.VolumeSnapshotRef.UID = "another" },
		"nightly is not bound to it":         func(o *Observed) { o.Content.Spec.VolumeSnapshotRef.Namespace = "bank" },
		"belongs to the driver example.com":  func(o *Observed) { o.Content.Spec.Driver = "example.com" },
		"is on node b and the volume on a":   func(o *Observed) { o.Content.Labels[locality.ContentLabel] = "b" },
		"needs 2Gi and the volume has 1Gi":   func(o *Observed) { o.Snapshot.Status.RestoreSize = new(resource.MustParse("2Gi")) },
		"snapshot nightly is of a Block vol": func(o *Observed) { o.Content.Spec.SourceVolumeMode = new(corev1.PersistentVolumeBlock) },
	} {
		for want, prepare := range map[Step]func(*Observed){Refuse: func(*Observed) {}, Abandon: begin} {
			o := newRollback()
			prepare(o)
			change(o)
			if plan := Decide(*o, now); plan.Step != want || !strings.Contains(plan.Reason, reason) {
				t.Errorf("got %+v, want %s because %q", plan, want, reason)
			}
		}
	}
}

func TestARollbackUnderWay(t *testing.T) {
	waiting := func(seconds int32, since time.Duration) func(*Observed) {
		return func(o *Observed) {
			o.Restore.Spec.WaitForPodsSeconds, o.Restore.Status.WaitingSince = seconds, ago(since)
		}
	}
	for name, c := range map[string]struct {
		want   Step
		change func(*Observed)
	}{
		"may copy for hours":                     {Swap, func(o *Observed) { o.Restore.CreationTimestamp = ago(5 * time.Hour) }},
		"fits a volume larger than its claim":    {Swap, func(o *Observed) { o.Claim.Spec.Resources.Requests = size("1Mi") }},
		"waits for a pod that has just ended":    {Swap, waiting(0, time.Second)},
		"does not wait for a pod unless told":    {Abandon, waiting(0, time.Minute)},
		"waits for pods as long as told":         {SwapWhenFree, waiting(60, 59*time.Second)},
		"lets pods in again after that":          {Abandon, waiting(60, 61*time.Second)},
		"needs no snapshot once it has the copy": {SwapWhenFree, func(o *Observed) { waiting(60, 0)(o); o.Snapshot = nil }},
		"never moves on to another disk":         {Abandon, func(o *Observed) { o.Volume.Spec.CSI.VolumeHandle = "other" }},
	} {
		o := newRollback()
		begin(o)
		c.change(o)
		if plan := Decide(*o, now); plan.Step != c.want {
			t.Errorf("%s: got %+v, want %s", name, plan, c.want)
		}
	}
}

func podOf(kind string) corev1.Pod {
	pod := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "db-0"}, Spec: corev1.PodSpec{NodeName: "a"}}
	pod.Spec.Volumes = []corev1.Volume{{VolumeSource: corev1.VolumeSource{
		PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"},
	}}}
	if kind != "" {
		pod.OwnerReferences = []metav1.OwnerReference{{Kind: kind, Name: "db", Controller: new(true)}}
	}
	return pod
}

func TestOnlyPodsThatComeBackAreRestarted(t *testing.T) {
	claim, _ := pair("1")
	stopping, finished, unscheduled := podOf(""), podOf("Job"), podOf("")
	stopping.DeletionTimestamp, finished.Status.Phase, unscheduled.Spec.NodeName = new(ago(0)), corev1.PodSucceeded, ""
	if err := CheckRestart([]corev1.Pod{podOf("StatefulSet"), podOf("ReplicaSet"), stopping, finished}, claim); err != nil {
		t.Error(err)
	}
	if pods := []corev1.Pod{stopping, finished, unscheduled}; len(Users(pods, claim)) != 1 || len(Holders(pods, claim)) != 2 {
		t.Errorf("%d pods use the claim and %d hold it, want 1 and 2", len(Users(pods, claim)), len(Holders(pods, claim)))
	}
	refused(t, CheckRestart([]corev1.Pod{podOf("")}, claim), "nothing would recreate pod db-0")
	refused(t, CheckRestart([]corev1.Pod{podOf("Job")}, claim), "would count a restart as a failure")
	claim.OwnerReferences = podOf("Pod").OwnerReferences
	refused(t, CheckRestart([]corev1.Pod{podOf("StatefulSet")}, claim), "ephemeral volume")
}

func refused(t *testing.T, err error, reason string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), reason) {
		t.Errorf("got %v, want a refusal with %q", err, reason)
	}
}
