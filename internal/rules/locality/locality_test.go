package locality

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

// volumeWith reads terms such as "node=a,b zone=z | host!=a".
func volumeWith(affinity string) *corev1.PersistentVolume {
	volume := &corev1.PersistentVolume{}
	if affinity == "" {
		return volume
	}
	required := &corev1.NodeSelector{}
	for text := range strings.SplitSeq(strings.ReplaceAll(affinity, "host", corev1.LabelHostname), "|") {
		var term corev1.NodeSelectorTerm
		for _, requirement := range strings.Fields(text) {
			key, values, _ := strings.Cut(requirement, "=")
			operator := corev1.NodeSelectorOpIn
			if strings.HasSuffix(key, "!") {
				key, operator = strings.TrimSuffix(key, "!"), corev1.NodeSelectorOpNotIn
			}
			term.MatchExpressions = append(term.MatchExpressions,
				corev1.NodeSelectorRequirement{Key: key, Operator: operator, Values: strings.Split(values, ",")})
		}
		required.NodeSelectorTerms = append(required.NodeSelectorTerms, term)
	}
	volume.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: required}
	return volume
}

func TestOnlyTheNodeThatAVolumeNamesHasIt(t *testing.T) {
	plain := &Node{Name: "a", Topology: map[string]string{"node": "a"}}
	zoned := &Node{Name: "a", Topology: map[string]string{"node": "a", "zone": "z"}}
	for _, c := range []struct {
		node         *Node
		affinity     string
		has, mayHave bool
	}{
		{nil, "node=b", true, true},
		{plain, "", false, true},
		{plain, " ", false, true},
		{plain, "node=a", true, true},
		{plain, "node=b", false, false},
		{plain, "node=a,b", false, true},
		{plain, "node!=b", false, true},
		{plain, "host=a", true, true},
		{plain, "host=b", false, true},
		{plain, "rack=a", false, true},
		{plain, "node=a rack=1", true, true},
		{plain, "node=a host=short", true, true},
		{plain, "node=b host=a", false, false},
		{plain, "node=a | host=a", true, true},
		{plain, "node=a | node=b", false, true},
		{zoned, "node=a zone=z", true, true},
		{zoned, "node=b zone=z", false, false},
		{zoned, "node=a", true, true},
		{zoned, "zone=z host=a", true, true},
		{zoned, "zone=z host=b", false, true},
	} {
		volume := volumeWith(c.affinity)
		has, mayHave := c.node.Has(volume), c.node.MayHave(volume)
		if has != c.has || mayHave != c.mayHave {
			t.Errorf("%v and %q: has %t, may have %t; want %t, %t", c.node, c.affinity, has, mayHave, c.has, c.mayHave)
		}
	}
}
