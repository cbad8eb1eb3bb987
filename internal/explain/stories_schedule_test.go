package explain

import (
	"github.com/stowage/stowage/internal/explain/report"
)

func scheduleStory(s scene) {
	change := func(spec string) {
		output, err := s.shell("kubectl patch snapshotschedule nightly -n " + s.name + ` --type=merge -p '{"spec":` + spec + `}'`)
		if err != nil {
			s.Fatal(err, output)
		}
	}
	s.create(`{apiVersion: stowage.local/v1alpha1, kind: SnapshotSchedule, metadata: {name: nightly},
  spec: {selector: {matchLabels: {app: db}}, schedule: "0 25 * * *"}}`)
	s.expect("", report.ScheduleFailing, "spec.schedule", "25")
	change(`{"schedule": "@every 2s"}`)
	s.apply(s.expect("", report.ScheduleFailing, "matches no bound claim", "never succeeded"), "their labels")
	change(`{"suspend": true}`)
	s.clear("")
}
