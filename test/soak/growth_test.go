//go:build linux

package soak

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

// footprint is what a process holds while there is nothing to do.
type footprint struct {
	goroutines, files, heapGoal float64
	// started is when the process did, in seconds since 1970.
	started float64
}

// footprints returns the largest of each role, so it does not matter which replica leads.
func (w *world) footprints() (map[string]footprint, error) {
	all := map[string]footprint{}
	for _, p := range w.processes {
		metrics, err := testhost.Scrape(p.metrics, "")
		if err != nil {
			return nil, err
		}
		f := all[p.role]
		// The collector's goal is twice the live heap, without the garbage since its last run.
		for name, into := range map[string]*float64{
			"go_goroutines": &f.goroutines, "process_open_fds": &f.files, "go_memstats_next_gc_bytes": &f.heapGoal,
			"process_start_time_seconds": &f.started,
		} {
			if metrics[name] == nil {
				return nil, fmt.Errorf("%s has no metric %s", p, name)
			}
			*into = max(*into, metrics[name].GetMetric()[0].GetGauge().GetValue())
		}
		all[p.role] = f
	}
	return all, nil
}

// The slack covers an informer or a pool that the first round did not happen to
// start, and the bounded caches of event recorders. It does not grow with the run.
const (
	goroutineSlack = 25
	fileSlack      = 8
	heapSlack      = 16 << 20
)

// growth names the roles that hold more than before.
func (w *world) growth(before map[string]footprint) (after map[string]footprint, err error) {
	after, err = w.footprints()
	for role, is := range after {
		was := before[role]
		for what, grew := range map[string]bool{
			"goroutines": is.goroutines > was.goroutines+goroutineSlack,
			"open files": is.files > was.files+fileSlack,
			"heap":       is.heapGoal > was.heapGoal+heapSlack,
		} {
			if grew {
				err = errors.Join(err, fmt.Errorf("the %s grew in %s, from %+v to %+v", role, what, was, is))
			}
		}
	}
	return after, err
}

func (w *world) requireFlat(t *testing.T, before map[string]footprint) {
	var after map[string]footprint
	testenv.Eventually(t, "the processes to shrink back", func() (err error) {
		after, err = w.growth(before)
		return err
	})
	for role, is := range after {
		was := before[role]
		// The start is worked out from the time of the boot, which can move by a second.
		if is.started > was.started+1 {
			// On a busy machine a leader may lose its lease, and then it must exit.
			t.Logf("%s: it started again, so its growth was not measured", role)
			if role != "controller" {
				t.Fail()
			}
			continue
		}
		t.Logf("%s: goroutines %.0f → %.0f, open files %.0f → %.0f, heap goal %.1f → %.1f MiB",
			role, was.goroutines, is.goroutines, was.files, is.files, was.heapGoal/(1<<20), is.heapGoal/(1<<20))
	}
}
