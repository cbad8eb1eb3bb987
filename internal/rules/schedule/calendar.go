package schedule

import (
	"errors"
	"fmt"
	"strings"
	"time"
	_ "time/tzdata" // The image may have no time zones.

	"github.com/robfig/cron/v3"
)

// calendar says when runs are due.
type calendar struct {
	cron cron.Schedule
	zone *time.Location
}

func parseCalendar(text, zoneName string, now time.Time) (calendar, error) {
	zone, err := time.LoadLocation(zoneName)
	if err != nil || zone == time.Local {
		return calendar{}, fmt.Errorf("spec.timeZone: %q is not a time zone, such as Europe/Oslo", zoneName)
	}
	if strings.Contains(text, "TZ=") {
		return calendar{}, errors.New("spec.schedule: the time zone belongs in spec.timeZone")
	}
	parsed, err := cron.ParseStandard(strings.TrimSpace(text))
	if err != nil {
		return calendar{}, fmt.Errorf("spec.schedule: %w", err)
	}
	if every, ok := parsed.(cron.ConstantDelaySchedule); ok && every.Delay < 2*time.Second {
		// The parser makes one second of zero and of a negative time.
		return calendar{}, errors.New("spec.schedule: @every needs more than a second")
	}
	c := calendar{parsed, zone}
	if c.next(now).IsZero() {
		return calendar{}, fmt.Errorf("spec.schedule: %q is never due", text)
	}
	return c, nil
}

// next returns the first run after a time, or zero. A schedule for every hour goes on through a change of the clocks.
// Any other runs once for a time that comes twice, and at the jump for one that is left out.
func (c calendar) next(after time.Time) time.Time {
	const everyHour = 1<<24 - 1
	if spec, ok := c.cron.(*cron.SpecSchedule); !ok || spec.Hour&everyHour == everyHour {
		return c.cron.Next(after.In(c.zone))
	}
	for wall := c.cron.Next(wallClock(after.In(c.zone))); !wall.IsZero(); wall = c.cron.Next(wall) {
		run := time.Date(wall.Year(), wall.Month(), wall.Day(), wall.Hour(), wall.Minute(), 0, 0, c.zone)
		switch start, end := run.ZoneBounds(); wallClock(run).Compare(wall) {
		case -1:
			run = end
		case 1:
			run = start
		}
		if run.After(after) {
			return run
		}
	}
	return time.Time{}
}

// wallClock returns the time in UTC, which has no jumps, that reads the same.
func wallClock(t time.Time) time.Time {
	_, offset := t.Zone()
	return t.UTC().Add(time.Duration(offset) * time.Second)
}

// around returns the latest run since last that is due, or zero, and the first that is not.
func (c calendar) around(last, now time.Time) (due, next time.Time) {
	for next = c.next(last); !next.IsZero() && !next.After(now); next = c.next(next) {
		due = next
	}
	return due, next
}
