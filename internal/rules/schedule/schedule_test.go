package schedule

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/snapshot"
	"github.com/stowage/stowage/internal/testkit/must"
)

func TestRunsFollowTheZonesClockThroughItsChanges(t *testing.T) {
	for _, c := range []struct{ name, cron, zone, after, want string }{
		{"a time that is left out runs at the jump", "30 2 * * *", "Europe/Oslo", "2026-03-28T01:30:00Z", "03-29 01:00, 03-30 00:30"},
		{"also west of Greenwich", "30 2 * * *", "America/New_York", "2026-03-07T07:30:00Z", "03-08 07:00, 03-09 06:30"},
		{"a time that comes twice runs once", "30 1 * * *", "America/New_York", "2026-10-31T05:30:00Z", "11-01 05:30, 11-02 06:30"},
		{"also east of Greenwich", "30 2 * * *", "Europe/Oslo", "2026-10-24T00:30:00Z", "10-25 01:30, 10-26 01:30"},
		{"an hourly one has no gap", "@hourly", "Europe/Oslo", "2026-10-24T23:00:00Z", "10-25 00:00, 10-25 01:00"},
		{"a day without a midnight", "@daily", "America/Santiago", "2026-09-05T04:00:00Z", "09-06 04:00, 09-07 03:00"},
		{"the default is UTC", "0 3 * * 1", "", "2026-01-01T00:00:00Z", "01-05 03:00, 01-12 03:00"},
	} {
		after := must.Get(time.Parse(time.RFC3339, c.after))(t)
		calendar := must.Get(parseCalendar(c.cron, c.zone, after))(t)
		first := calendar.next(after)
		if got := first.UTC().Format("01-02 15:04, ") + calendar.next(first).UTC().Format("01-02 15:04"); got != c.want {
			t.Errorf("%s: runs at %s, want %s", c.name, got, c.want)
		}
	}
}

// cluster plays the controller, the API server and a driver.
type cluster struct {
	Observed
	now time.Time
}

func newCluster(spec api.ScheduleSpec, claims ...string) *cluster {
	c := &cluster{now: time.Date(2026, 1, 1, 0, 10, 0, 0, time.UTC)}
	c.Schedule = &api.SnapshotSchedule{
		ObjectMeta: metav1.ObjectMeta{Name: "s", UID: "s", CreationTimestamp: metav1.NewTime(c.now)}, Spec: spec,
	}
	for _, name := range claims {
		c.Claims = append(c.Claims, &corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)}, Spec: corev1.PersistentVolumeClaimSpec{VolumeName: name},
		})
	}
	return c
}

// step lets time pass, and ends each new snapshot with an error, or as ready if that is empty.
func (c *cluster) step(passed time.Duration, failure string) Plan {
	c.now = c.now.Add(passed)
	plan := Decide(c.Observed, c.now)
	c.Snapshots = slices.DeleteFunc(c.Snapshots, func(s *snapshotv1.VolumeSnapshot) bool { return slices.Contains(plan.Expire, s) })
	for _, s := range plan.Take {
		s.CreationTimestamp = metav1.NewTime(c.now)
		s.Status = &snapshotv1.VolumeSnapshotStatus{ReadyToUse: new(failure == "")}
		if failure != "" {
			s.Status.Error = &snapshotv1.VolumeSnapshotError{Message: &failure}
		}
		c.Snapshots = append(c.Snapshots, s)
	}
	c.Schedule.Status = plan.Status
	return plan
}

func (c *cluster) runs() string {
	var runs []string
	for _, m := range madeBy(c.Schedule, c.Snapshots)["db"] {
		runs = append(runs, m.run.Format("01-02T15"))
	}
	return strings.Join(runs, " ")
}

func TestABadSpecIsNamedAndDoesNothing(t *testing.T) {
	for field, specs := range map[string][]api.ScheduleSpec{
		"spec.schedule": {{Schedule: "TZ=UTC"}, {Schedule: "0 0 30 2 *"}, {Schedule: "* * * *"}, {Schedule: "@every -1h"}, {Schedule: " "}},
		"spec.timeZone": {{Schedule: "@daily", TimeZone: "Local"}, {Schedule: "@daily", TimeZone: "../passwd"}},
		"spec.maxAge":   {{Schedule: "@daily", MaxAge: "0d"}, {Schedule: "@daily", MaxAge: "d"}},
		"spec.selector": {{Schedule: "@daily", Selector: metav1.LabelSelector{MatchLabels: map[string]string{"a b": "c"}}}},
	} {
		for _, spec := range specs {
			if plan := newCluster(spec, "db").step(48*time.Hour, ""); !strings.HasPrefix(plan.Status.Message, field) || len(plan.Take) > 0 {
				t.Errorf("%+v gives %+v, want only an error in %s", spec, plan, field)
			}
		}
	}
}

func TestTheNewestOfEachPeriodStays(t *testing.T) {
	c := newCluster(api.ScheduleSpec{Schedule: "@hourly", Keep: api.Keep{Hourly: 2, Daily: 3, Weekly: 2, Monthly: 3}}, "db")
	for range 70*24 + 5 {
		c.step(time.Hour, "")
	}
	c.step(0, "")
	if want := "03-12T05 03-12T04 03-11T23 03-10T23 03-08T23 02-28T23 01-31T23"; c.runs() != want {
		t.Errorf("kept %s, want %s", c.runs(), want)
	}
	c.Schedule.Spec.MaxAge = "2d"
	c.step(0, "")
	if want := "03-12T05 03-12T04 03-11T23 03-10T23"; c.runs() != want {
		t.Errorf("with a maximum age it kept %s, want %s", c.runs(), want)
	}
}

func TestMissedRunsAreMadeUpOnceAndAFailureShowsUntilASuccess(t *testing.T) {
	c := newCluster(api.ScheduleSpec{Schedule: "@hourly", MaxAge: "1h"}, "db")
	c.step(50*time.Hour, "")
	c.step(0, "")
	if c.runs() != "01-03T02" || Overdue(c.Schedule, c.now) != 0 {
		t.Fatalf("made up %s, and is %s behind", c.runs(), Overdue(c.Schedule, c.now))
	}
	for range 5 {
		c.step(time.Hour, "the password is wrong")
	}
	message, behind := c.step(0, "").Status.Message, Overdue(c.Schedule, c.now)
	if c.runs() != "01-03T07 01-03T02" || !strings.Contains(message, "password") || behind != 4*time.Hour+10*time.Minute {
		t.Fatalf("while failing it has %s, says %q and is %s behind", c.runs(), message, behind)
	}
	c.step(time.Hour, "")
	if message := c.step(0, "").Status.Message; c.runs() != "01-03T08" || message != "" || Overdue(c.Schedule, c.now) != 0 {
		t.Errorf("after a success it has %s and says %q", c.runs(), message)
	}
}

func TestALongCopyHoldsBackTheNextOnlyForAWhile(t *testing.T) {
	c := newCluster(api.ScheduleSpec{Schedule: "@hourly"}, "db")
	for range 8 {
		c.step(time.Hour, "CreateSnapshot: DeadlineExceeded: context deadline exceeded")
	}
	if message := c.Schedule.Status.Message; c.runs() != "01-01T07 01-01T01" || !strings.Contains(message, "not ready after 6 hours") {
		t.Errorf("it has %s and says %q", c.runs(), message)
	}
}

func TestWhateverHappensItDeletesOnlyItsOwnAndNeverTheLastGoodOne(t *testing.T) {
	deleted := 0
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		count := func() int32 { return random.Int32N(3) }
		spec := api.ScheduleSpec{
			Schedule: []string{"@hourly", "30 2 * * *", "*/20 1-3 * * *"}[count()], MaxAge: []string{"", "1m", "3d"}[count()],
			TimeZone: []string{"", "Europe/Oslo", "Australia/Lord_Howe"}[count()], Keep: api.Keep{Hourly: count(), Daily: count()},
		}
		c := newCluster(spec, "db", strings.Repeat("log.", 60)+"s")
		foreign, taken, protected := map[*snapshotv1.VolumeSnapshot]bool{}, map[string]bool{}, map[string]bool{}
		for step := range 100 {
			switch random.IntN(20) {
			case 0:
				c.Claims[0].UID = types.UID(fmt.Sprint("db", step))
			case 1:
				// Somebody's copy of a snapshot's manifest, with all its labels.
				other := newSnapshot(c.Schedule, c.Claims[0], c.now.Add(-1000*time.Hour))
				other.Name, other.Status = fmt.Sprint("mine", step), &snapshotv1.VolumeSnapshotStatus{ReadyToUse: new(true)}
				c.Snapshots, foreign[other] = append(c.Snapshots, other), true
			}
			failure := []string{"", "the repository is full", "Unavailable"}[count()]
			plan := c.step(time.Duration(random.Int64N(int64(time.Hour)<<random.IntN(9))), failure)
			deleted += len(plan.Expire)
			trespassed := slices.ContainsFunc(plan.Expire, func(s *snapshotv1.VolumeSnapshot) bool { return foreign[s] })
			if trespassed || len(plan.Take) > len(c.Claims) {
				t.Fatalf("seed %d, step %d: %+v", seed, step, plan)
			}
			for _, s := range plan.Take {
				if taken[s.Name] || len(s.Name) > 63 {
					t.Fatalf("seed %d: %s is taken twice, or is too long", seed, s.Name)
				}
				taken[s.Name] = true
			}
			covered := map[string]bool{}
			for _, s := range c.Snapshots {
				if snapshot.Ready(s) && !foreign[s] {
					covered[s.Annotations[claimAnnotation]], protected[s.Annotations[claimAnnotation]] = true, true
				}
			}
			if len(covered) != len(protected) {
				t.Fatalf("seed %d, step %d: of %v only %v have a good snapshot left", seed, step, protected, covered)
			}
		}
	}
	if deleted == 0 {
		t.Error("nothing ever expired")
	}
}
