package schedule

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/api"
)

const (
	// Label has the UID of the schedule that made a snapshot. Without it, the snapshot never expires.
	Label = api.Driver + "/schedule-uid"
	// NameAnnotation has that schedule's name. There is no owner reference, which would have the snapshot collected with it.
	NameAnnotation = api.Driver + "/schedule"

	runAnnotation   = api.Driver + "/scheduled-for"
	claimAnnotation = api.Driver + "/claim-uid"
)

// made is a snapshot that a schedule has made.
type made struct {
	*snapshotv1.VolumeSnapshot
	run   time.Time
	claim types.UID
}

// nameFor is the same each time, so a run can be repeated. And since a name cannot change, no label can make a schedule
// take another's snapshot for its own.
func nameFor(schedule *api.SnapshotSchedule, claim string, uid types.UID, run time.Time) string {
	sum := sha256.Sum256([]byte(string(schedule.UID) + "/" + string(uid)))
	return fmt.Sprintf("%s-%s-%x", strings.TrimRight(claim[:min(len(claim), 38)], ".-"), run.UTC().Format("20060102-150405"), sum[:4])
}

func newSnapshot(schedule *api.SnapshotSchedule, claim *corev1.PersistentVolumeClaim, run time.Time) *snapshotv1.VolumeSnapshot {
	s := &snapshotv1.VolumeSnapshot{ObjectMeta: metav1.ObjectMeta{
		Namespace: schedule.Namespace, Name: nameFor(schedule, claim.Name, claim.UID, run),
		Labels: map[string]string{Label: string(schedule.UID)},
		Annotations: map[string]string{
			NameAnnotation: schedule.Name, runAnnotation: run.UTC().Format(time.RFC3339), claimAnnotation: string(claim.UID),
		},
	}}
	s.Spec.Source.PersistentVolumeClaimName = new(claim.Name)
	if class := schedule.Spec.VolumeSnapshotClassName; class != "" {
		s.Spec.VolumeSnapshotClassName = &class
	}
	return s
}

// madeBy returns a schedule's own snapshots by the name of their claim, newest first. It leaves out those that are being deleted.
func madeBy(schedule *api.SnapshotSchedule, snapshots []*snapshotv1.VolumeSnapshot) map[string][]made {
	byClaim := map[string][]made{}
	for _, s := range snapshots {
		claim, uid := s.Spec.Source.PersistentVolumeClaimName, types.UID(s.Annotations[claimAnnotation])
		run, err := time.Parse(time.RFC3339, s.Annotations[runAnnotation])
		labelled := s.Namespace == schedule.Namespace && s.Labels[Label] == string(schedule.UID)
		if err == nil && labelled && claim != nil && s.Name == nameFor(schedule, *claim, uid, run) && s.DeletionTimestamp == nil {
			byClaim[*claim] = append(byClaim[*claim], made{s, run, uid})
		}
	}
	for _, series := range byClaim {
		slices.SortFunc(series, func(a, b made) int { return b.run.Compare(a.run) })
	}
	return byClaim
}
