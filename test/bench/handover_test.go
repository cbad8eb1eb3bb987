//go:build linux

package bench

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stowage/stowage/internal/testkit/testenv"
)

const handOverMethod = `Two replicas elect a leader with their default timings. The leader gets the signal,
a claim for a free volume is created once it
has exited, and the time runs from the signal until that claim is Bound. Then a new standby is started, and the next round begins.`

// BenchmarkHandOver times the gap in binding when a leader goes.
func BenchmarkHandOver(b *testing.B) {
	testenv.Binary(b)
	var rows [][]string
	for _, c := range []struct {
		name   string
		end    func(*testenv.Process)
		rounds map[contender]int
	}{
		{"SIGTERM", func(p *testenv.Process) { _ = p.Stop() }, map[contender]int{asShipped: 3, stowageBind: 21}},
		{"SIGKILL", (*testenv.Process).Kill, map[contender]int{asShipped: 3, stowageBind: 3}},
	} {
		row, medians := []string{c.name}, map[contender]time.Duration{}
		for _, who := range []contender{asShipped, stowageBind} {
			gaps := timeHandOvers(b, who, c.end, c.rounds[who])
			medians[who] = median(gaps)
			row = append(row, fmt.Sprintf("%s, %s of %d", figure(medians[who]), figure(slices.Max(gaps)), len(gaps)))
		}
		rows = append(rows, append(row, fasterThan(asShipped, medians)))
	}
	report(b, "Hand-over: median and longest", handOverMethod, []string{"SIGNAL", "AS SHIPPED", "STOWAGE", "RATIO"}, rows)
}

func timeHandOvers(b *testing.B, who contender, end func(*testenv.Process), rounds int) (gaps []time.Duration) {
	a := newArena(b)
	defer a.close()
	a.electing = true
	volumes := a.availableVolumes("handover", rounds)
	leader := a.start(who)
	for i := range volumes {
		standby := a.launch(who, bindingControllers)
		// The pause varies, so that the signal meets every phase of the standby's tries.
		time.Sleep(3*time.Second + rand.N(2*time.Second))
		signalled := time.Now()
		end(leader)
		a.timeClaims(volumes[i : i+1])
		gaps, leader = append(gaps, time.Since(signalled)), standby
	}
	return gaps
}
