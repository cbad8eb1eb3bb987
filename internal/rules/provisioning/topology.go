package provisioning

import (
	"errors"
	"fmt"
	"hash/fnv"
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// Segment is a place in a driver's topology, such as a zone or a node, given as node labels.
type Segment map[string]string

// String is the same for equal segments.
func (s Segment) String() string { return labels.Set(s).String() }

func (s Segment) holds(nodeLabels map[string]string) bool {
	for key, value := range s {
		if got, ok := nodeLabels[key]; !ok || got != value {
			return false
		}
	}
	return true
}

// SegmentOf returns the place of a node in a driver's topology.
func SegmentOf(driver string, node *corev1.Node, csiNode *storagev1.CSINode) (Segment, error) {
	i := slices.IndexFunc(csiNode.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == driver })
	if i < 0 || len(csiNode.Spec.Drivers[i].TopologyKeys) == 0 {
		return nil, fmt.Errorf("the driver %s has registered no topology on node %s", driver, node.Name)
	}
	segment := Segment{}
	for _, key := range csiNode.Spec.Drivers[i].TopologyKeys {
		value, ok := node.Labels[key]
		if !ok {
			return nil, fmt.Errorf("node %s lacks the label %s, which the driver %s registered", node.Name, key, driver)
		}
		segment[key] = value
	}
	return segment, nil
}

// Allows reports whether a class's allowed topologies include a node.
func Allows(allowed []corev1.TopologySelectorTerm, nodeLabels map[string]string) bool {
	excludes := func(e corev1.TopologySelectorLabelRequirement) bool {
		value, ok := nodeLabels[e.Key]
		return !ok || !slices.Contains(e.Values, value)
	}
	return len(allowed) == 0 || slices.ContainsFunc(allowed, func(term corev1.TopologySelectorTerm) bool {
		return len(term.MatchLabelExpressions) > 0 && !slices.ContainsFunc(term.MatchLabelExpressions, excludes)
	})
}

// Placement is what decides where a disk may go.
type Placement struct {
	ClaimName string
	// Allowed is the class's limit, if any.
	Allowed []corev1.TopologySelectorTerm
	// Cluster holds the segments of the driver's nodes. It counts only where Allowed is empty.
	Cluster []Segment
	// Selected is the segment of the scheduler's node, if it chose one.
	Selected Segment
	// Strict offers nothing but Selected.
	Strict bool
}

// Segments returns the places that the driver may use, best first.
func (p Placement) Segments() ([]Segment, error) {
	offered := p.Cluster
	if combinations(p.Allowed) > mostSegments {
		return nil, fmt.Errorf("the class's allowedTopologies multiply out to more than %d places", mostSegments)
	}
	if len(p.Allowed) > 0 {
		offered = flatten(p.Allowed)
	} else if p.Selected != nil {
		// During a driver's upgrade, nodes can differ in their keys. Drivers expect one set.
		keys := slices.Sorted(maps.Keys(p.Selected))
		offered = slices.DeleteFunc(append(slices.Clone(offered), p.Selected), func(s Segment) bool {
			return !slices.Equal(keys, slices.Sorted(maps.Keys(s)))
		})
	}
	offered = Distinct(offered)
	if len(offered) == 0 {
		return nil, errors.New("the driver has not registered its topology on any node; " +
			"if it never does, give stowage controller --immediate-topology=false")
	}

	first := int(spread(p.ClaimName) % uint64(len(offered)))
	if p.Selected != nil {
		first = slices.IndexFunc(offered, func(s Segment) bool { return s.holds(p.Selected) })
		if first < 0 {
			return nil, fmt.Errorf("the class's allowedTopologies do not include the selected node (%s)", p.Selected)
		}
		if p.Strict {
			return []Segment{p.Selected}, nil
		}
	}
	return slices.Concat(offered[first:], offered[:first]), nil
}

// Distinct returns the segments in a fixed order, each once.
func Distinct(segments []Segment) []Segment {
	byName := make(map[string]Segment, len(segments))
	for _, s := range segments {
		byName[s.String()] = s
	}
	distinct := make([]Segment, 0, len(byName))
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		distinct = append(distinct, byName[name])
	}
	return distinct
}

// mostSegments keeps one class from using up the memory: ten keys of ten values make ten billion.
const mostSegments = 100_000

// combinations counts what flatten would return, or as much of it as exceeds mostSegments.
func combinations(terms []corev1.TopologySelectorTerm) (sum int64) {
	for _, term := range terms {
		product := int64(1)
		for _, expression := range term.MatchLabelExpressions {
			product = min(product*int64(len(expression.Values)), mostSegments+1)
		}
		sum += product
	}
	return sum
}

// flatten multiplies out the terms, in which each key has a list of values.
func flatten(terms []corev1.TopologySelectorTerm) []Segment {
	var all []Segment
	for _, term := range terms {
		if len(term.MatchLabelExpressions) == 0 {
			continue
		}
		segments := []Segment{{}}
		for _, expression := range term.MatchLabelExpressions {
			var wider []Segment
			for _, segment := range segments {
				for _, value := range expression.Values {
					s := maps.Clone(segment)
					s[expression.Key] = value
					wider = append(wider, s)
				}
			}
			segments = wider
		}
		all = append(all, segments...)
	}
	return all
}

// spread numbers a claim. A StatefulSet's claims are named TEMPLATE-SET-ORDINAL: those of one pod
// get the same number and so the same zone, and successive pods get successive numbers.
func spread(claimName string) uint64 {
	var ordinal uint64
	if words := strings.Split(claimName, "-"); len(words) > 1 {
		if n, err := strconv.ParseUint(words[len(words)-1], 10, 32); err == nil {
			claimName, ordinal = words[len(words)-2], n
		}
	}
	hash := fnv.New32()
	_, _ = hash.Write([]byte(claimName))
	return uint64(hash.Sum32()) + ordinal
}

// affinity admits the nodes that are in any of the segments.
func affinity(segments []Segment) *corev1.VolumeNodeAffinity {
	var terms []corev1.NodeSelectorTerm
	for _, segment := range segments {
		var term corev1.NodeSelectorTerm
		for _, key := range slices.Sorted(maps.Keys(segment)) {
			term.MatchExpressions = append(term.MatchExpressions, corev1.NodeSelectorRequirement{
				Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{segment[key]},
			})
		}
		if len(segment) > 0 {
			terms = append(terms, term)
		}
	}
	if len(terms) == 0 {
		return nil
	}
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: terms}}
}
