package provisioner

import (
	"errors"
	"maps"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"
)

func TestAFullJournalRefusesNewOrdersAndLosesNone(t *testing.T) {
	half := strings.Repeat("x", roomInConfigMap/2-1)
	full := map[string]string{"a": half, "b": half}
	for name, test := range map[string]struct {
		add, drop string
		replace   bool
		refusal   error
		want      map[string]string
	}{
		"a new order":                {add: "c", refusal: errJournalFull, want: full},
		"a new order after a drop":   {add: "c", drop: "a", want: map[string]string{"b": half, "c": "new"}},
		"a second order for a claim": {add: "a", refusal: errOrdered, want: full},
		"a replacement":              {add: "a", replace: true, want: map[string]string{"a": "new", "b": half}},
	} {
		b := newBatch()
		b.adds[test.add] = "new"
		if test.replace {
			b.replaces.Insert(test.add)
		}
		got := b.apply(full, sets.New(test.drop), roomInConfigMap)
		if !maps.Equal(got, test.want) || !errors.Is(b.refused[test.add], test.refusal) {
			t.Errorf("%s: the journal has %v, and the order got %v", name, sets.List(sets.KeySet(got)), b.refused[test.add])
		}
	}
}
