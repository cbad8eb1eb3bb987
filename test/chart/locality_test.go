//go:build linux

package chart

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/rules/locality"
)

// checkLocality holds the policy for volumes to the controllers' own rule, on every affinity of up
// to two terms or requirements. It returns the number of refusals.
func checkLocality(t *testing.T, as client.Client, name string, like *corev1.PersistentVolume) (refused int) {
	if locality.LocalDriver != driver.Name {
		t.Errorf("the rules call the driver %s, and it is %s", locality.LocalDriver, driver.Name)
	}
	here, there := locality.LabelValue(name), locality.LabelValue(nodes[0])
	if here == there {
		there = locality.LabelValue(nodes[1])
	}
	requirements := []corev1.NodeSelectorRequirement{{Key: "zone", Operator: corev1.NodeSelectorOpIn, Values: []string{here}}}
	for _, key := range []string{driver.TopologyKey, corev1.LabelHostname} {
		requirements = append(requirements,
			corev1.NodeSelectorRequirement{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{here}},
			corev1.NodeSelectorRequirement{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{there}},
			corev1.NodeSelectorRequirement{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{here, there}},
			corev1.NodeSelectorRequirement{Key: key, Operator: corev1.NodeSelectorOpNotIn, Values: []string{here}},
			corev1.NodeSelectorRequirement{Key: key, Operator: corev1.NodeSelectorOpExists},
		)
	}
	term := func(all ...corev1.NodeSelectorRequirement) corev1.NodeSelectorTerm {
		return corev1.NodeSelectorTerm{MatchExpressions: all}
	}
	byName := corev1.NodeSelectorRequirement{Key: "metadata.name", Operator: corev1.NodeSelectorOpIn, Values: []string{name}}
	table := [][]corev1.NodeSelectorTerm{nil, {{}}, {{MatchFields: []corev1.NodeSelectorRequirement{byName}}}}
	for i, a := range requirements {
		table = append(table, []corev1.NodeSelectorTerm{term(a)})
		for _, b := range requirements[:i] {
			table = append(table, []corev1.NodeSelectorTerm{term(a, b)}, []corev1.NodeSelectorTerm{term(a), term(b)})
		}
	}

	node := locality.Local(name)
	for _, terms := range table {
		volume := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "new"}, Spec: *like.Spec.DeepCopy()}
		volume.Spec.NodeAffinity = nil
		if terms != nil {
			volume.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: terms}}
		}
		has := node.Has(volume)
		err := as.Create(t.Context(), volume)
		if err != nil {
			refused++
		}
		if has != (err == nil) || err != nil && !strings.Contains(err.Error(), "only volumes of") {
			t.Errorf("the rule says %t of %v, and the policy says %v", has, terms, err)
		}
	}
	return refused
}
