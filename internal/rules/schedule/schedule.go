// Package schedule decides which snapshots a SnapshotSchedule takes and deletes, and whether it is failing.
package schedule

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// patience is how long an unfinished snapshot holds back the next of its claim. Its node may be gone.
const patience = 6 * time.Hour

// Observed is a schedule with the claims and snapshots of its namespace.
type Observed struct {
	Schedule  *api.SnapshotSchedule
	Claims    []*corev1.PersistentVolumeClaim
	Snapshots []*snapshotv1.VolumeSnapshot
}

// Plan is what a schedule does now.
type Plan struct {
	Take, Expire []*snapshotv1.VolumeSnapshot
	// Busy names the claims that a run leaves out, because their last snapshot is still being taken.
	Busy []string
	// Status holds once every snapshot of Take exists.
	Status api.ScheduleStatus
	// Failing is the snapshot that Status.Message is about, if any.
	Failing *snapshotv1.VolumeSnapshot
}

type settings struct {
	calendar  calendar
	retention retention
	selector  labels.Selector
}

func parse(spec api.ScheduleSpec, now time.Time) (s settings, err error) {
	if s.calendar, err = parseCalendar(spec.Schedule, spec.TimeZone, now); err != nil {
		return s, err
	}
	if s.selector, err = metav1.LabelSelectorAsSelector(&spec.Selector); err != nil {
		return s, fmt.Errorf("spec.selector: %w", err)
	}
	s.retention = retention{keep: spec.Keep, zone: s.calendar.zone}
	s.retention.maxAge, err = parseAge(spec.MaxAge)
	return s, err
}

// Decide makes up only the latest of the runs that were missed.
func Decide(o Observed, now time.Time) Plan {
	schedule := o.Schedule
	plan := Plan{Status: api.ScheduleStatus{
		LastScheduleTime: schedule.Status.LastScheduleTime, LastSuccessfulTime: schedule.Status.LastSuccessfulTime,
	}}
	s, err := parse(schedule.Spec, now)
	if err != nil {
		plan.Status.Message = err.Error()
		return plan
	}
	if schedule.Spec.Suspend || schedule.DeletionTimestamp != nil {
		return plan
	}
	claims := slices.DeleteFunc(slices.Clone(o.Claims), func(c *corev1.PersistentVolumeClaim) bool {
		return c.Spec.VolumeName == "" || c.DeletionTimestamp != nil || !s.selector.Matches(labels.Set(c.Labels))
	})
	slices.SortFunc(claims, func(a, b *corev1.PersistentVolumeClaim) int { return cmp.Compare(a.Name, b.Name) })
	own := madeBy(schedule, o.Snapshots)

	due, next := s.calendar.around(since(schedule, schedule.Status.LastScheduleTime), now)
	plan.Status.NextScheduleTime = metav1.NewTime(next)
	if !due.IsZero() {
		plan.Status.LastScheduleTime = metav1.NewTime(due)
		for _, claim := range claims {
			plan.run(schedule, claim, of(claim, own), due, now)
		}
	}
	plan.judge(claims, own, now)
	for _, name := range slices.Sorted(maps.Keys(own)) {
		for _, m := range s.retention.expired(own[name], now) {
			plan.Expire = append(plan.Expire, m.VolumeSnapshot)
		}
	}
	return plan
}

func since(schedule *api.SnapshotSchedule, last metav1.Time) time.Time {
	if last.IsZero() {
		return schedule.CreationTimestamp.Time
	}
	return last.Time
}

// of leaves out the snapshots of earlier claims of the same name.
func of(claim *corev1.PersistentVolumeClaim, own map[string][]made) []made {
	return slices.DeleteFunc(slices.Clone(own[claim.Name]), func(m made) bool { return m.claim != claim.UID })
}

func (p *Plan) run(schedule *api.SnapshotSchedule, claim *corev1.PersistentVolumeClaim, series []made, due, now time.Time) {
	switch {
	case len(series) > 0 && !series[0].run.Before(due):
	case len(series) > 0 && series[0].underWay(now):
		p.Busy = append(p.Busy, claim.Name)
	default:
		p.Take = append(p.Take, newSnapshot(schedule, claim, due))
	}
}

func (m made) underWay(now time.Time) bool {
	return !snapshot.Ready(m.VolumeSnapshot) && !snapshot.Lasting(snapshot.Trouble(m.VolumeSnapshot)) &&
		now.Sub(m.CreationTimestamp.Time) < patience
}

// judge finds the last success and the first trouble. A claim that no run has seen yet counts for neither.
func (p *Plan) judge(claims []*corev1.PersistentVolumeClaim, own map[string][]made, now time.Time) {
	if len(claims) == 0 && !p.Status.LastScheduleTime.IsZero() {
		p.Status.Message = "spec.selector matches no bound claim"
	}
	var good []time.Time
	for _, claim := range claims {
		series := of(claim, own)
		if len(series) == 0 {
			continue
		}
		var last time.Time
		for _, m := range series {
			if snapshot.Ready(m.VolumeSnapshot) {
				last = m.run
				break
			}
			trouble := snapshot.Trouble(m.VolumeSnapshot)
			if trouble == "" && !m.underWay(now) {
				trouble = fmt.Sprintf("it is not ready after %.0f hours", patience.Hours())
			}
			if trouble != "" && p.Failing == nil {
				p.Failing, p.Status.Message = m.VolumeSnapshot, fmt.Sprintf("snapshot %s of claim %s: %s", m.Name, claim.Name, trouble)
			}
		}
		good = append(good, last)
	}
	if len(good) == 0 || len(p.Take) > 0 {
		return
	}
	if oldest := slices.MinFunc(good, time.Time.Compare); oldest.After(p.Status.LastSuccessfulTime.Time) {
		p.Status.LastSuccessfulTime = metav1.NewTime(oldest)
	}
}

// Overdue is how long ago the first run since the last success was due.
func Overdue(schedule *api.SnapshotSchedule, now time.Time) time.Duration {
	owed := since(schedule, schedule.Status.LastSuccessfulTime)
	if s, err := parse(schedule.Spec, now); err == nil {
		owed = s.calendar.next(owed)
	}
	if schedule.Spec.Suspend || owed.IsZero() {
		return 0
	}
	return max(now.Sub(owed), 0)
}
