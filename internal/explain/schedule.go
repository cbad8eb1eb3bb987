package explain

import (
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/schedule"
)

// scheduleGrace is how late a run may be before the controller is taken to be absent.
const scheduleGrace = 2 * time.Minute

func (w *world) forSchedule(s *api.SnapshotSchedule) *Finding {
	claims := slices.Collect(maps.Values(w.claims))
	claims = filter(claims, func(c *corev1.PersistentVolumeClaim) bool { return c.Namespace == s.Namespace })
	plan := schedule.Decide(schedule.Observed{Schedule: s, Claims: claims, Snapshots: slices.Collect(maps.Values(w.snapshots))}, w.now)
	at := focus{extra: &Link{Role: roleSnapshot, State: "none taken"}}
	if plan.Failing != nil {
		at = w.around(w.claim(s.Namespace, *plan.Failing.Spec.Source.PersistentVolumeClaimName))
		at.extra = &Link{Role: roleSnapshot, Name: plan.Failing.Name, State: "not ready"}
	}
	finding := newFinding(ScheduleFailing, s, at, roleSnapshot, "%s", s.Status.Message)
	due := plan.Status.LastScheduleTime
	switch invalid := plan.Status.NextScheduleTime.IsZero() && plan.Status.Message != ""; {
	case invalid:
		finding.Message = "the schedule is invalid in " + plan.Status.Message
		return finding.fix(Fix{Description: "correct that field; until then nothing is taken or deleted"})
	case draft(s), s.Spec.Suspend:
		return nil
	case s.Status.Message != "" && plan.Failing != nil:
		finding.fix(Fix{
			Description: "see why that snapshot fails; the cluster keeps trying, and the last good one stays",
			Command:     w.kubectl("describe", plan.Failing),
		})
	case s.Status.Message != "":
		finding.fix(Fix{
			Description: "mend that; these are the claims and their labels",
			Command:     w.command("get", "pvc", "-n", s.Namespace, "--show-labels"),
		})
	case !w.offline && w.missedRun(s):
		finding.Message = "no controller has begun the run that was due at " + due.UTC().Format(time.RFC3339)
		finding.fix(w.findPods("check that a stowage controller runs snapshot-schedule-controller"))
	default:
		return nil
	}
	if last := s.Status.LastSuccessfulTime; last.IsZero() {
		finding.Message += "; it has never succeeded"
	} else {
		finding.Message += "; it last succeeded at " + last.UTC().Format(time.RFC3339)
	}
	return finding
}

// missedRun reports whether a run was already due a while ago.
func (w *world) missedRun(s *api.SnapshotSchedule) bool {
	earlier := schedule.Decide(schedule.Observed{Schedule: s}, w.now.Add(-scheduleGrace))
	return !earlier.Status.LastScheduleTime.Equal(&s.Status.LastScheduleTime)
}
