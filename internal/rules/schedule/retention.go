package schedule

import (
	"fmt"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// retention says which snapshots stay.
type retention struct {
	keep   api.Keep
	maxAge time.Duration
	zone   *time.Location
}

func parseAge(text string) (time.Duration, error) {
	if text == "" {
		return 0, nil
	}
	units := map[byte]time.Duration{'m': time.Minute, 'h': time.Hour, 'd': 24 * time.Hour}
	count, err := strconv.Atoi(text[:len(text)-1])
	unit := units[text[len(text)-1]]
	if err != nil || count < 1 || count > 99999 || unit == 0 {
		return 0, fmt.Errorf("spec.maxAge: %q is not a time such as 36h or 90d", text)
	}
	return time.Duration(count) * unit, nil
}

// period keeps the newest good snapshot of so many periods that have one. So an outage uses none of them up.
type period struct {
	left int32
	name func(time.Time) string
	last string
}

func (p *period) keeps(run time.Time) bool {
	name := p.name(run)
	if p.left <= 0 || name == p.last {
		return false
	}
	p.left, p.last = p.left-1, name
	return true
}

func (r retention) periods() []*period {
	by := func(layout string) func(time.Time) string {
		return func(t time.Time) string { return t.Format(layout) }
	}
	return []*period{
		{left: r.keep.Last, name: by(time.RFC3339)},
		{left: r.keep.Hourly, name: by("2006-01-02 15 Z0700")},
		{left: r.keep.Daily, name: by(time.DateOnly)},
		{left: r.keep.Weekly, name: func(t time.Time) string { return fmt.Sprint(t.ISOWeek()) }},
		{left: r.keep.Monthly, name: by("2006-01")},
	}
}

// expired takes the snapshots of one claim name, newest first.
func (r retention) expired(series []made, now time.Time) (gone []made) {
	periods := r.periods()
	// A new claim of the same name may be empty, so its snapshots do not stand in for the old one's last.
	covered := map[types.UID]bool{}
	for i, m := range series {
		if !snapshot.Ready(m.VolumeSnapshot) {
			// One that has been bound to data and has then failed may come back, and is left to its owner.
			neverTaken := m.Status == nil || m.Status.CreationTime == nil
			if neverTaken && (covered[m.claim] || i > 0 && snapshot.Lasting(snapshot.Trouble(m.VolumeSnapshot))) {
				gone = append(gone, m)
			}
			continue
		}
		kept := r.keep == api.Keep{}
		for _, p := range periods {
			kept = p.keeps(m.run.In(r.zone)) || kept
		}
		if covered[m.claim] && (!kept || r.maxAge > 0 && now.Sub(m.run) > r.maxAge) {
			gone = append(gone, m)
		}
		covered[m.claim] = true
	}
	return gone
}
