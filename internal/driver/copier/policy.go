package copier

import "time"

// The bounds of a copy. docs/copies.md states them for users.
const (
	// caughtUp is how long the last pass may be expected to take, for a short hold to be tried.
	caughtUp = 40 * time.Millisecond
	// shortHold is how long a hold may copy without a warning, and longHold how long with one.
	shortHold = 150 * time.Millisecond
	longHold  = 10 * time.Second

	maxPasses     = 20
	maxShortHolds = 4
	maxDoubts     = 3
	// maxRounds is how often the copies of a group catch up before one hold.
	maxRounds = 4
)

// gear is how a pass shares the disk with the source's writer.
type gear int

const (
	// yielding rests for half of the time, if the source is being written.
	yielding gear = iota
	flatOut
	// braking also slows the writer.
	braking
)

type step int

const (
	passLive step = iota
	holdShort
	// holdLong gives a writer that cannot be caught one hold of at most longHold.
	holdLong
	// holdThroughout copies everything under one hold, which needs no tracking.
	holdThroughout
	giveUp
)

// state is what the next step depends on.
type state struct {
	passes, shortHolds, doubts int
	heldLong                   bool
	untracked                  bool
	// whole means that the next pass must cover everything, as the first one does, and one after a doubt.
	whole bool
	gear  gear
	// estimate is how long a pass would take now, and previous what the estimate was before the last pass, if there was one.
	estimate, previous time.Duration
}

// decide returns the next step, and the gear for a live pass.
func decide(s state) (step, gear) {
	gaining := s.previous == 0 || s.estimate < s.previous*3/4
	switch {
	case s.heldLong:
		return giveUp, s.gear
	case s.untracked || s.doubts > maxDoubts:
		return holdThroughout, s.gear
	case s.whole:
		return passLive, s.gear
	case s.estimate <= caughtUp && s.shortHolds < maxShortHolds:
		return holdShort, s.gear
	case s.passes < maxPasses && gaining && s.estimate > caughtUp:
		return passLive, s.gear
	case s.passes < maxPasses && s.gear < braking && s.estimate > caughtUp:
		return passLive, s.gear + 1
	case s.estimate <= shortHold && s.shortHolds < maxShortHolds:
		return holdShort, s.gear
	case s.estimate <= longHold/2:
		return holdLong, s.gear
	}
	return giveUp, s.gear
}
