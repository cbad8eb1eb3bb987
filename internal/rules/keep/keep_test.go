package keep

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestParseTakesDurationsAndWholeDays(t *testing.T) {
	for value, want := range map[string]time.Duration{"0": 0, "0d": 0, "90s": 90 * time.Second, "1h30m": 90 * time.Minute, "7d": 7 * day} {
		if got, err := Parse(value); err != nil || got != want {
			t.Errorf("Parse(%q) = %v, %v; want %v", value, got, err, want)
		}
	}
	for _, value := range []string{"", "24", "d", "-1h", "-1d", "+1d", "1.5d", "1d2h", " 7d", "true", "106752d", "213504d"} {
		if got, err := Parse(value); err == nil {
			t.Errorf("Parse(%q) = %v, want an error", value, got)
		}
	}
}

func TestHowLongAVolumeIsKept(t *testing.T) {
	type volume = corev1.PersistentVolume
	released := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	const end, never = "2030-01-02T00:00:00Z", "until further notice"
	marked := func(until string) func(*volume) { return func(v *volume) { Mark(v, until) } }
	period := func(value string) func(*volume) {
		return func(v *volume) { v.Spec.CSI.VolumeAttributes[Parameter] = value }
	}
	for name, c := range map[string]struct {
		change     func(*volume)
		after      time.Duration
		kept, next string
		problem    bool
	}{
		"counted from its release":     {change: func(*volume) {}, after: time.Hour, kept: "until " + end, next: end},
		"marked once":                  {change: marked(end), after: day - time.Second, kept: "until " + end},
		"marked again when it expires": {change: marked(end), after: day, kept: "until " + end, next: Now},
		"expired while nobody looked":  {change: func(*volume) {}, after: 2 * day, kept: "until " + end, next: Now},
		"longer by the annotation":     {change: marked("2031-01-01T02:00:00+02:00"), after: 2 * day, kept: "until 2031-01-01T00:00:00Z"},
		"for ever by the annotation":   {change: marked(Forever), after: 2 * day, kept: never},
		"ended by the annotation":      {change: marked(Now)},
		"ended before its release":     {change: func(v *volume) { v.Annotations = map[string]string{UntilAnnotation: Now} }},
		"an unreadable annotation":     {change: marked("tomorrow"), after: 2 * day, kept: never, problem: true},
		"an empty annotation":          {change: marked(""), after: 2 * day, kept: never, problem: true},
		"an unreadable period":         {change: period("a day"), after: 2 * day, kept: never, problem: true},
		"a period of zero":             {change: period("0")},
		"not asked for":                {change: func(v *volume) { v.Spec.CSI.VolumeAttributes = nil }},
		"another driver's":             {change: func(v *volume) { v.Spec.CSI.Driver = "example.com" }},
		"bound":                        {change: func(v *volume) { v.Status.Phase = corev1.VolumeBound }},
		"reserved again":               {change: func(v *volume) { v.Spec.ClaimRef.UID = "" }, after: 2 * day},
		"retained":                     {change: func(v *volume) { v.Spec.PersistentVolumeReclaimPolicy = "Retain" }},
		"an earlier claim's mark": {
			change: func(v *volume) { Mark(v, Now); v.Spec.ClaimRef.UID = "second" }, kept: "until " + end, next: end,
		},
		"counted from now with no time of release": {
			change: func(v *volume) { v.Status.LastPhaseTransitionTime = nil }, after: day, kept: never, next: "2030-01-03T00:00:00Z",
		},
	} {
		v := &volume{Status: corev1.PersistentVolumeStatus{
			Phase: corev1.VolumeReleased, LastPhaseTransitionTime: &metav1.Time{Time: released},
		}}
		v.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "stowage.local", VolumeAttributes: map[string]string{Parameter: "24h"}}
		v.Spec.ClaimRef, v.Spec.PersistentVolumeReclaimPolicy = &corev1.ObjectReference{UID: "first"}, corev1.PersistentVolumeReclaimDelete
		c.change(v)
		state, kept := Of(v), ""
		if state.Kept {
			kept = state.Phrase()
		}
		if next := Next(v, released.Add(c.after)); kept != c.kept || next != c.next || (state.Problem != nil) != c.problem {
			t.Errorf("%s: kept %q, next %q, problem %v; want %q, %q, %v", name, kept, next, state.Problem, c.kept, c.next, c.problem)
		}
	}
}
