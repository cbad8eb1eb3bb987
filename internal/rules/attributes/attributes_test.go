package attributes

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
)

func TestChangeOfClass(t *testing.T) {
	now := time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)
	claim := &corev1.PersistentVolumeClaim{Status: corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound}}
	classes := map[string]*storagev1.VolumeAttributesClass{
		"slow": {DriverName: "ours"}, "fast": {DriverName: "ours"}, "foreign": {DriverName: "theirs"},
	}
	ask := func(class string) func() { return func() { claim.Spec.VolumeAttributesClassName = &class } }
	for _, c := range []struct {
		story  string
		change func()
		step   Step
		target string
	}{
		{"no class is asked for", func() {}, None, ""},
		{"a class is asked for", ask("slow"), Modify, "slow"},
		{"the call begins", func() { MarkStarted(claim, "slow", now) }, Modify, "slow"},
		{"another is asked for before the answer", ask("foreign"), Modify, "slow"},
		{"the call succeeds", func() { MarkDone(claim, "slow") }, WaitForClass, "foreign"},
		{"the class does not exist", ask("missing"), WaitForClass, "missing"},
		{"the wait is shown", func() { MarkPending(claim, "missing", "", now) }, WaitForClass, "missing"},
		{"the user goes back before any call", ask("slow"), Cancel, "slow"},
		{"the wait is cleared", func() { MarkIdle(claim) }, None, "slow"},
		{"a third is asked for", ask("fast"), Modify, "fast"},
		{"the driver refuses", func() { MarkStarted(claim, "fast", now); MarkFailed(claim, "no", true, now) }, Infeasible, "fast"},
		{"time passes", func() { now = now.Add(InfeasibleRetry) }, Modify, "fast"},
		{"the user goes back after a call", ask("slow"), Modify, "slow"},
	} {
		c.change()
		if plan := Decide(claim, classes[Target(claim)], "ours", now); plan.Step != c.step || Target(claim) != c.target {
			t.Fatalf("%s: got %+v for %q, want %s for %q", c.story, plan, Target(claim), c.step, c.target)
		}
	}
}
