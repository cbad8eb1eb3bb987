package copier

import (
	"math/rand/v2"
	"testing"
	"time"
)

func TestTheNextStep(t *testing.T) {
	const ms, s = time.Millisecond, time.Second
	for name, c := range map[string]struct {
		state state
		step  step
		gear  gear
	}{
		"everything is copied live first":      {state{whole: true}, passLive, yielding},
		"little is left":                       {state{estimate: 10 * ms, previous: 11 * ms}, holdShort, yielding},
		"the passes gain":                      {state{estimate: s, previous: 2 * s}, passLive, yielding},
		"they do not, so it stops resting":     {state{estimate: s, previous: s}, passLive, flatOut},
		"they still do not, so it brakes":      {state{estimate: s, previous: s, gear: flatOut}, passLive, braking},
		"braking fails, but little is left":    {state{estimate: 100 * ms, previous: 100 * ms, gear: braking}, holdShort, braking},
		"braking fails":                        {state{estimate: s, previous: s, gear: braking}, holdLong, braking},
		"a long hold would not be enough":      {state{estimate: 6 * s, previous: 6 * s, gear: braking}, giveUp, braking},
		"a long hold was not enough":           {state{estimate: ms, heldLong: true}, giveUp, yielding},
		"short holds keep running out":         {state{estimate: ms, shortHolds: maxShortHolds}, holdLong, yielding},
		"the passes gain, but too slowly":      {state{estimate: s, previous: 2 * s, passes: maxPasses}, holdLong, yielding},
		"a doubt is settled while it is live":  {state{whole: true, doubts: maxDoubts, passes: maxPasses}, passLive, yielding},
		"doubts keep coming":                   {state{whole: true, doubts: maxDoubts + 1}, holdThroughout, yielding},
		"without tracking, passes are useless": {state{whole: true, untracked: true}, holdThroughout, yielding},
	} {
		if step, gear := decide(c.state); step != c.step || gear != c.gear {
			t.Errorf("%s: step %d in gear %d, want %d in %d", name, step, gear, c.step, c.gear)
		}
	}
}

func TestNoWriterKeepsACopyGoingForEver(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 2000 {
		s, next := state{whole: true}, passLive
		for steps := 0; next != giveUp; steps++ {
			if steps > maxPasses+maxDoubts+maxShortHolds+2 {
				t.Fatalf("it goes on at %+v", s)
			}
			next, s.gear = decide(s)
			switch next {
			case passLive:
				s.passes++
			case holdShort:
				s.shortHolds++
			default:
				s.heldLong = true
			}
			s.previous, s.estimate = s.estimate, time.Duration(random.Int64N(1<<(20+random.IntN(16))))
			if s.whole = random.IntN(20) == 0; s.whole {
				s.doubts++
			}
		}
	}
}
