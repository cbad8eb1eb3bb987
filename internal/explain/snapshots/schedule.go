package snapshots

import (
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/schedule"
)

// scheduleGrace is how late a run may be before the controller is taken to be absent.
const scheduleGrace = 2 * time.Minute

// Schedule returns nil for a schedule that works, or is suspended.
func Schedule(w *world.World, s *api.SnapshotSchedule) *report.Finding {
	claims := slices.Collect(maps.Values(w.Claims))
	claims = pick.All(claims, func(c *corev1.PersistentVolumeClaim) bool { return c.Namespace == s.Namespace })
	plan := schedule.Decide(schedule.Observed{Schedule: s, Claims: claims, Snapshots: slices.Collect(maps.Values(w.Snapshots))}, w.Now)
	at := report.Focus{Extra: &report.Link{Role: report.RoleSnapshot, State: "none taken"}}
	if plan.Failing != nil {
		at = w.Around(w.Claim(s.Namespace, *plan.Failing.Spec.Source.PersistentVolumeClaimName))
		at.Extra = &report.Link{Role: report.RoleSnapshot, Name: plan.Failing.Name, State: "not ready"}
	}
	finding := report.New(report.ScheduleFailing, s, at, report.RoleSnapshot, "%s", s.Status.Message)
	due := plan.Status.LastScheduleTime
	switch invalid := plan.Status.NextScheduleTime.IsZero() && plan.Status.Message != ""; {
	case invalid:
		finding.Message = "the schedule is invalid in " + plan.Status.Message
		return finding.Fix(report.Fix{Description: "correct that field; until then nothing is taken or deleted"})
	case input.Draft(s), s.Spec.Suspend:
		return nil
	case s.Status.Message != "" && plan.Failing != nil:
		finding.Fix(report.Fix{
			Description: "see why that snapshot fails; the cluster keeps trying, and the last good one stays",
			Command:     remedy.Kubectl(w, "describe", plan.Failing),
		})
	case s.Status.Message != "":
		finding.Fix(report.Fix{
			Description: "mend that; these are the claims and their labels",
			Command:     remedy.Command(w, "get", "pvc", "-n", s.Namespace, "--show-labels"),
		})
	case !w.Offline && missedRun(w, s):
		finding.Message = "no controller has begun the run that was due at " + due.UTC().Format(time.RFC3339)
		finding.Fix(remedy.Inspect(w, s, "check that a stowage controller runs snapshot-schedule-controller"))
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
func missedRun(w *world.World, s *api.SnapshotSchedule) bool {
	earlier := schedule.Decide(schedule.Observed{Schedule: s}, w.Now.Add(-scheduleGrace))
	return !earlier.Status.LastScheduleTime.Equal(&s.Status.LastScheduleTime)
}
