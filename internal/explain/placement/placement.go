// Package placement explains a pod that its volumes leave with no node.
package placement

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/nodes"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// Obstacle returns the claim that leaves an unscheduled pod with no node, if one
// does. It knows the scheduler's volume filters, selectors, taints and limits, and
// leaves the rest to the scheduler's own verdict.
func Obstacle(w *world.World, pod *corev1.Pod) *report.Finding {
	finding, known := w.Obstacles[pod]
	if !known && w.Sees(input.KindNode) {
		finding = findObstacle(w, pod)
		w.Obstacles[pod] = finding
	}
	return finding
}

func findObstacle(w *world.World, pod *corev1.Pod) *report.Finding {
	var claims []*corev1.PersistentVolumeClaim
	var tests []world.NodeTest
	for _, name := range protection.ClaimsOf(pod) {
		claim := w.Claim(pod.Namespace, name)
		if claim == nil {
			continue
		}
		// Bound claims go first: they cannot move, so the others must suit them.
		if volume := w.Volumes[claim.Spec.VolumeName]; volume != nil {
			claims, tests = slices.Insert(claims, 0, claim), slices.Insert(tests, 0, world.Reaches(volume))
		} else if w.Steps[binding.KeyOf(claim)].Cause == binding.WaitsForConsumer && (w.Sees(input.KindVolume) || w.Offline) {
			claims, tests = append(claims, claim), append(tests, canServe(w, claim))
		}
	}
	admits := world.Admits(pod)
	suits := func(node *corev1.Node) bool {
		return admits(node) && !slices.ContainsFunc(tests, func(test world.NodeTest) bool { return !test(node) })
	}
	if slices.ContainsFunc(w.NodeList, suits) {
		return overLimit(w, pod, pick.Distinct(claims), suits)
	}
	usable := pick.All(w.NodeList, admits)
	for i, claim := range claims {
		left := pick.All(usable, tests[i])
		switch {
		case len(left) > 0:
			usable = left
		case claim.Spec.VolumeName != "" && w.Volumes[claim.Spec.VolumeName].Spec.NodeAffinity != nil:
			return OutOfReach(w, pod, claim, w.Volumes[claim.Spec.VolumeName])
		case claim.Spec.VolumeName == "" && len(usable) > 0:
			return nowhereToProvision(w, pod, claim, usable)
		}
	}
	return nil
}

func canServe(w *world.World, claim *corev1.PersistentVolumeClaim) world.NodeTest {
	class := w.ClassOf(claim)
	return func(node *corev1.Node) bool {
		if world.ProvisionerOf(class) != "" && provisioning.Allows(class.AllowedTopologies, node.Labels) {
			room := room(w, class, node)
			if room == nil || amount.Compare(*room, *claim.Spec.Resources.Requests.Storage()) >= 0 {
				return true
			}
		}
		return w.Stock.FitsOn(claim, node)
	}
}

// room returns the largest volume of a class that a node can get, or nil if the
// scheduler does not ask.
func room(w *world.World, class *storagev1.StorageClass, node *corev1.Node) *resource.Quantity {
	if driver := w.Drivers[world.ProvisionerOf(class)]; driver == nil || !ptr.Deref(driver.Spec.StorageCapacity, false) ||
		!w.Sees(input.KindCapacity) {
		return nil
	}
	at := input.Key{Namespace: class.Name, Name: node.Name}
	if w.Rooms[at] != nil {
		return w.Rooms[at]
	}
	room := new(resource.Quantity)
	for _, capacity := range w.Capacities[class.Name] {
		size := cmp.Or(capacity.MaximumVolumeSize, capacity.Capacity)
		if size == nil || amount.Compare(*size, *room) <= 0 {
			continue
		}
		topology, err := metav1.LabelSelectorAsSelector(capacity.NodeTopology)
		if err == nil && topology.Matches(labels.Set(node.Labels)) {
			room = size
		}
	}
	w.Rooms[at] = room
	return room
}

func nowhereToProvision(w *world.World, pod *corev1.Pod, claim *corev1.PersistentVolumeClaim, usable []*corev1.Node) *report.Finding {
	class := w.ClassOf(claim)
	if world.ProvisionerOf(class) == "" {
		if len(w.Stock.Fits(claim)) == 0 {
			return nil // The claim has a finding of its own.
		}
		finding := OutOfReach(w, pod, claim, w.Stock.Fits(claim)[0])
		finding.Object, finding.Message = input.RefOf(claim),
			"no volume that fits the claim is on a node that the pod can use: "+finding.Message
		return finding
	}
	allowed := pick.All(usable, func(node *corev1.Node) bool { return provisioning.Allows(class.AllowedTopologies, node.Labels) })
	if len(allowed) == 0 {
		finding := w.ClaimFinding(report.NodeAffinity, claim, report.RoleClass,
			"the allowedTopologies of class %s leave out every node that pod %s can use", class.Name, pod.Name)
		finding.At.Pod = pod
		return finding.Fix(report.Fix{
			Description: "let the pod run where the class allows, or use another class",
			Command:     remedy.Kubectl(w, "get", class, "-o", "yaml"),
		})
	}
	best := slices.MaxFunc(allowed, func(a, b *corev1.Node) int { return amount.Compare(*room(w, class, a), *room(w, class, b)) })
	room := room(w, class, best)
	finding := w.ClaimFinding(report.NoCapacity, claim, report.RoleClass,
		"the claim asks for %s of class %s, and ", prose.Size(claim.Spec.Resources.Requests.Storage()), class.Name)
	finding.At.Pod = pod
	if room.IsZero() {
		finding.Message += fmt.Sprintf("driver %s reports no room on any node that pod %s can use", world.ProvisionerOf(class), pod.Name)
	} else {
		finding.Message += fmt.Sprintf("the most that a node of pod %s has room for is %s, on %s", pod.Name, prose.Size(room), best.Name)
		const mebibyte = 1 << 20
		if bytes := amount.Bytes(*room); prose.Size(room) != room.String() && bytes >= mebibyte {
			room = resource.NewQuantity(bytes-bytes%mebibyte, resource.BinarySI)
		}
		finding.Fix(remedy.ChangeClaim(w, claim, "a request of "+room.String(), remedy.Set(remedy.RequestPath, room)))
	}
	return finding.Fix(report.Fix{
		Description: "free or add storage, and check that the driver publishes its capacity; " +
			"it has none for a class whose parameters it refuses",
		Command: remedy.Command(w, "get", "csistoragecapacities", "-A"),
	})
}

// OutOfReach explains why a pod cannot be on any node that reaches a volume.
func OutOfReach(w *world.World, pod *corev1.Pod, claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) *report.Finding {
	at := report.Focus{Pod: pod, ClaimName: claim.Name, Claim: claim, Volume: volume}
	finding := report.New(report.NodeAffinity, pod, at, report.RoleNode,
		"volume %s needs a node with %s", volume.Name, describeAffinity(volume))
	homes := pick.All(w.NodeList, world.Reaches(volume))
	if home := w.HomeOf(volume); w.Outage(home) != "" && pod.Spec.NodeName == "" {
		if len(homes) == 0 {
			finding.Message += ", and the cluster has none"
		}
		finding.Message += fmt.Sprintf(": node %s %s", home, w.Outage(home))
		return nodes.WaysOut(w, finding, home)
	}
	if len(homes) == 0 {
		finding.Message += ", and the cluster has none"
		return finding.Fix(report.Fix{
			Description: "bring that node back, or add one that can reach the disk",
			Command:     remedy.Command(w, "get", "nodes", "--show-labels"),
			Warning: "Do not just put the label on another node: " +
				"the pod would get whatever is at the volume's path there, not its data.",
		})
	}
	finding.Message += fmt.Sprintf(" (%s)", prose.List("node", pick.Names(homes)))
	home := cmp.Or(pick.First(homes, world.Admits(pod)), pick.First(homes, locality.Selects(pod)), homes[0])
	taint, tainted := locality.Untolerated(pod, home)
	switch {
	case world.WorkloadOf(pod).Kind == input.KindDaemonSet && (pod.Spec.NodeName != "" || !locality.Selects(pod)(home)):
		finding.Message += ", but a DaemonSet's pod is tied to its own node"
		return finding.Fix(report.Fix{Description: "give " + world.WorkloadOf(pod).String() +
			" a node selector for the nodes that reach the volume"})
	case pod.Spec.NodeName != "":
		finding.Message += ", but the pod is on " + pod.Spec.NodeName
		return finding.Fix(remedy.ChangePod(w, pod,
			"no nodeName, so that the scheduler puts it with its volume", remedy.Remove("/spec/nodeName")))
	case !locality.Selects(pod)(home):
		finding.Message += ", which the pod's own node selector or affinity rules out"
		var ops []remedy.Op
		if len(pod.Spec.NodeSelector) > 0 {
			ops = append(ops, remedy.Remove("/spec/nodeSelector"))
		}
		if pod.Spec.Affinity != nil && pod.Spec.Affinity.NodeAffinity != nil {
			ops = append(ops, remedy.Remove("/spec/affinity/nodeAffinity"))
		}
		return finding.Fix(remedy.ChangePod(w, pod, "no node selector or affinity", ops...))
	case tainted && home.Spec.Unschedulable:
		finding.Message += ", but " + home.Name + " is cordoned"
		return finding.Fix(report.Fix{
			Description: "if its maintenance is over, let " + home.Name + " take pods again",
			Command:     remedy.Kubectl(w, "uncordon", home),
		})
	case tainted:
		finding.Message += fmt.Sprintf(", but the pod does not tolerate the taint %s of %s", taint.ToString(), home.Name)
		return finding.Fix(report.Fix{
			Description: "clear the reason for the taint, or give the pod a toleration",
			Command:     remedy.Kubectl(w, "describe", home),
		})
	default:
		finding.Message += ", but the pod's other volumes are elsewhere"
		return finding.Fix(report.Fix{Description: "copy the data of one volume to a new claim beside the others"})
	}
}

func describeAffinity(volume *corev1.PersistentVolume) string {
	var terms []string
	affinity := ptr.Deref(volume.Spec.NodeAffinity, corev1.VolumeNodeAffinity{})
	for _, term := range ptr.Deref(affinity.Required, corev1.NodeSelector{}).NodeSelectorTerms {
		var parts []string
		for _, e := range slices.Concat(term.MatchExpressions, term.MatchFields) {
			if e.Operator == corev1.NodeSelectorOpIn && len(e.Values) == 1 {
				parts = append(parts, e.Key+"="+e.Values[0])
			} else {
				parts = append(parts, fmt.Sprintf("%s %s %v", e.Key, e.Operator, e.Values))
			}
		}
		terms = append(terms, strings.Join(parts, " and "))
	}
	return strings.Join(terms, ", or ")
}
