package binding_test

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"pgregory.net/rapid"
)

// TestMain fixes the seed. -rapid.seed and -rapid.checks explore further.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "1500", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

var (
	anySize   = rapid.SampledFrom([]string{"1G", "1Gi", "1024Mi", "1.5Gi", "2e9", "2Gi"})
	anyModes  = rapid.SampledFrom([]modes{{rwo}, {rwo}, {rwx}, {rwo, rox}, {rwx, rwo}, {rwo, rwo}, {rwo, rox, rwx}})
	anyClass  = rapid.SampledFrom([]string{"", "", "", "a"})
	anyLabels = rapid.MapOf(rapid.SampledFrom([]string{"x", "y"}), rapid.SampledFrom([]string{"", "1", "2"}))

	anySelector = rapid.SampledFrom([]*metav1.LabelSelector{
		nil, nil, nil, {},
		{MatchLabels: map[string]string{"x": "1"}},
		{MatchLabels: map[string]string{"x": "", "y": "2"}},
		{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: "x", Operator: "In", Values: []string{"1", "2"}}}},
		{MatchExpressions: []metav1.LabelSelectorRequirement{
			{Key: "x", Operator: "NotIn", Values: []string{"1"}}, {Key: "y", Operator: "Exists"},
		}},
		{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: "y", Operator: "DoesNotExist"}}},
	})
)

func drawVolume(t *rapid.T, name string) *pv {
	return volume(name, anySize.Draw(t, "size"), offering(anyModes.Draw(t, "modes")...), func(v *pv) {
		v.Spec.StorageClassName, v.Labels = anyClass.Draw(t, "class"), anyLabels.Draw(t, "labels")
	})
}

func drawClaim(t *rapid.T, name string) *pvc {
	return claim(name, anySize.Draw(t, "size"), ofClass(anyClass.Draw(t, "class")), func(c *pvc) {
		c.Spec.AccessModes, c.Spec.Selector = anyModes.Draw(t, "modes")[:1], anySelector.Draw(t, "selector")
	})
}

// schedulerAccepts judges a fit with the library that kube-scheduler uses.
func schedulerAccepts(t *rapid.T, c *pvc, v *pv) bool {
	match, err := storagehelpers.FindMatchingVolume(c, []*pv{v}, nil, nil, false, true)
	if err != nil {
		t.Fatal(err)
	}
	return match != nil && storagehelpers.CheckAccessModes(c, v)
}

func TestTheIndexFindsWhatAScanFinds(t *testing.T) {
	countModes := func(v *pv) int { return len(slices.Compact(slices.Sorted(slices.Values(v.Spec.AccessModes)))) }
	rapid.Check(t, func(t *rapid.T) {
		s, volumes := stateOf(), map[string]*pv{}
		for range rapid.IntRange(0, 40).Draw(t, "changes") {
			name := fmt.Sprint("v", rapid.IntRange(0, 15).Draw(t, "volume"))
			if rapid.IntRange(0, 4).Draw(t, "change") == 4 {
				delete(volumes, name)
				s.DeleteVolume(name)
			} else {
				volumes[name] = drawVolume(t, name)
				s.PutVolume(volumes[name])
			}
		}
		c := drawClaim(t, "c")
		fitting := slices.DeleteFunc(slices.Collect(maps.Values(volumes)), func(v *pv) bool { return !schedulerAccepts(t, c, v) })
		var got, want string
		if len(fitting) > 0 {
			want = slices.MinFunc(fitting, func(a, b *pv) int {
				return cmp.Or(countModes(a)-countModes(b), a.Spec.Capacity.Storage().Cmp(*b.Spec.Capacity.Storage()),
					strings.Compare(a.Name, b.Name))
			}).Name
		}
		if step := s.ForClaim(c); step.Volume != nil {
			got = step.Volume.Name
		}
		if got != want {
			t.Fatalf("the index found %q, a scan %q", got, want)
		}
	})
}
