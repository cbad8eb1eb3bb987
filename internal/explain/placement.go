package explain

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
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

type nodeTest = func(*corev1.Node) bool

// obstacle returns the claim that leaves an unscheduled pod with no node, if one
// does. It knows the scheduler's volume filters, selectors and taints, and
// leaves resources and the rest to the scheduler's own verdict.
func (w *world) obstacle(pod *corev1.Pod) *Finding {
	finding, known := w.obstacles[pod]
	if !known && w.sees(kindNode) {
		finding = w.findObstacle(pod)
		w.obstacles[pod] = finding
	}
	return finding
}

func (w *world) findObstacle(pod *corev1.Pod) *Finding {
	var claims []*corev1.PersistentVolumeClaim
	var tests []nodeTest
	for _, name := range protection.ClaimsOf(pod) {
		claim := w.claim(pod.Namespace, name)
		if claim == nil {
			continue
		}
		// Bound claims go first: they cannot move, so the others must suit them.
		if volume := w.volumes[claim.Spec.VolumeName]; volume != nil {
			claims, tests = slices.Insert(claims, 0, claim), slices.Insert(tests, 0, reaches(volume))
		} else if w.steps[binding.KeyOf(claim)].Cause == binding.WaitsForConsumer && (w.sees(kindVolume) || w.offline) {
			claims, tests = append(claims, claim), append(tests, w.canServe(claim))
		}
	}
	admits := admits(pod)
	if slices.ContainsFunc(w.nodeList, func(node *corev1.Node) bool {
		return admits(node) && !slices.ContainsFunc(tests, func(test nodeTest) bool { return !test(node) })
	}) {
		return nil
	}
	nodes := filter(w.nodeList, admits)
	for i, claim := range claims {
		left := filter(nodes, tests[i])
		switch {
		case len(left) > 0:
			nodes = left
		case claim.Spec.VolumeName != "" && w.volumes[claim.Spec.VolumeName].Spec.NodeAffinity != nil:
			return w.outOfReach(pod, claim, w.volumes[claim.Spec.VolumeName])
		case claim.Spec.VolumeName == "" && len(nodes) > 0:
			return w.nowhereToProvision(pod, claim, nodes)
		}
	}
	return nil
}

func admits(pod *corev1.Pod) nodeTest {
	selects := locality.Selects(pod)
	return func(node *corev1.Node) bool {
		_, tainted := locality.Untolerated(pod, node)
		return !tainted && selects(node)
	}
}

func reaches(volume *corev1.PersistentVolume) nodeTest {
	return func(node *corev1.Node) bool { return locality.Reaches(node.Labels, volume) }
}

func (w *world) classOf(claim *corev1.PersistentVolumeClaim) *storagev1.StorageClass {
	return w.classes[storagehelpers.GetPersistentVolumeClaimClass(w.steps[binding.KeyOf(claim)].Claim)]
}

func (w *world) canServe(claim *corev1.PersistentVolumeClaim) nodeTest {
	class := w.classOf(claim)
	return func(node *corev1.Node) bool {
		if provisionerOf(class) != "" && provisioning.Allows(class.AllowedTopologies, node.Labels) {
			room := w.room(class, node)
			if room == nil || amount.Compare(*room, *claim.Spec.Resources.Requests.Storage()) >= 0 {
				return true
			}
		}
		return w.stock.fitsOn(claim, node)
	}
}

// room returns the largest volume of a class that a node can get, or nil if the
// scheduler does not ask.
func (w *world) room(class *storagev1.StorageClass, node *corev1.Node) *resource.Quantity {
	if driver := w.drivers[provisionerOf(class)]; driver == nil || !ptr.Deref(driver.Spec.StorageCapacity, false) || !w.sees(kindCapacity) {
		return nil
	}
	at := key{Namespace: class.Name, Name: node.Name}
	if w.rooms[at] != nil {
		return w.rooms[at]
	}
	room := new(resource.Quantity)
	for _, capacity := range w.capacities[class.Name] {
		size := cmp.Or(capacity.MaximumVolumeSize, capacity.Capacity)
		if size == nil || amount.Compare(*size, *room) <= 0 {
			continue
		}
		topology, err := metav1.LabelSelectorAsSelector(capacity.NodeTopology)
		if err == nil && topology.Matches(labels.Set(node.Labels)) {
			room = size
		}
	}
	w.rooms[at] = room
	return room
}

func (w *world) nowhereToProvision(pod *corev1.Pod, claim *corev1.PersistentVolumeClaim, nodes []*corev1.Node) *Finding {
	class := w.classOf(claim)
	if provisionerOf(class) == "" {
		if len(w.stock.fits(claim)) == 0 {
			return nil // The claim has a finding of its own.
		}
		finding := w.outOfReach(pod, claim, w.stock.fits(claim)[0])
		finding.Object, finding.Message = refOf(claim), "no volume that fits the claim is on a node that the pod can use: "+finding.Message
		return finding
	}
	allowed := filter(nodes, func(node *corev1.Node) bool { return provisioning.Allows(class.AllowedTopologies, node.Labels) })
	if len(allowed) == 0 {
		finding := w.claimFinding(NodeAffinity, claim, roleClass,
			"the allowedTopologies of class %s leave out every node that pod %s can use", class.Name, pod.Name)
		finding.at.pod = pod
		return finding.fix(Fix{
			Description: "let the pod run where the class allows, or use another class",
			Command:     w.kubectl("get", class, "-o", "yaml"),
		})
	}
	best := slices.MaxFunc(allowed, func(a, b *corev1.Node) int { return amount.Compare(*w.room(class, a), *w.room(class, b)) })
	room := w.room(class, best)
	finding := w.claimFinding(NoCapacity, claim, roleClass,
		"the claim asks for %s of class %s, and ", claim.Spec.Resources.Requests.Storage(), class.Name)
	finding.at.pod = pod
	if room.IsZero() {
		finding.Message += fmt.Sprintf("driver %s reports no room on any node that pod %s can use", provisionerOf(class), pod.Name)
	} else {
		finding.Message += fmt.Sprintf("the most that a node of pod %s has room for is %s, on %s", pod.Name, room, best.Name)
		finding.fix(w.changeClaim(claim, "a request of "+room.String(), set(requestPath, room)))
	}
	return finding.fix(Fix{
		Description: "free or add storage, and check that the driver publishes its capacity",
		Command:     w.command("get", "csistoragecapacities", "-A"),
	})
}

// outOfReach explains why a pod cannot be on any node that reaches a volume.
func (w *world) outOfReach(pod *corev1.Pod, claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) *Finding {
	at := focus{pod: pod, claimName: claim.Name, claim: claim, volume: volume}
	finding := newFinding(NodeAffinity, pod, at, roleNode, "volume %s needs a node with %s", volume.Name, describeAffinity(volume))
	homes := filter(w.nodeList, reaches(volume))
	if len(homes) == 0 {
		finding.Message += ", and the cluster has none"
		return finding.fix(Fix{
			Description: "bring that node back, or add one that can reach the disk",
			Command:     w.command("get", "nodes", "--show-labels"),
			Warning: "Do not just put the label on another node: " +
				"the pod would get whatever is at the volume's path there, not its data.",
		})
	}
	finding.Message += fmt.Sprintf(" (%s)", listOf("node", namesOf(homes)))
	home := cmp.Or(first(homes, admits(pod)), first(homes, locality.Selects(pod)), homes[0])
	taint, tainted := locality.Untolerated(pod, home)
	switch {
	case workloadOf(pod).Kind == kindDaemonSet && (pod.Spec.NodeName != "" || !locality.Selects(pod)(home)):
		finding.Message += ", but a DaemonSet's pod is tied to its own node"
		return finding.fix(Fix{Description: "give " + workloadOf(pod).String() + " a node selector for the nodes that reach the volume"})
	case pod.Spec.NodeName != "":
		finding.Message += ", but the pod is on " + pod.Spec.NodeName
		return finding.fix(w.changePod(pod, "no nodeName, so that the scheduler puts it with its volume", remove("/spec/nodeName")))
	case !locality.Selects(pod)(home):
		finding.Message += ", which the pod's own node selector or affinity rules out"
		var ops []op
		if len(pod.Spec.NodeSelector) > 0 {
			ops = append(ops, remove("/spec/nodeSelector"))
		}
		if pod.Spec.Affinity != nil && pod.Spec.Affinity.NodeAffinity != nil {
			ops = append(ops, remove("/spec/affinity/nodeAffinity"))
		}
		return finding.fix(w.changePod(pod, "no node selector or affinity", ops...))
	case tainted && home.Spec.Unschedulable:
		finding.Message += ", but " + home.Name + " is cordoned"
		return finding.fix(Fix{
			Description: "if its maintenance is over, let " + home.Name + " take pods again",
			Command:     w.kubectl("uncordon", home),
		})
	case tainted:
		finding.Message += fmt.Sprintf(", but the pod does not tolerate the taint %s of %s", taint.ToString(), home.Name)
		return finding.fix(Fix{
			Description: "clear the reason for the taint, or give the pod a toleration",
			Command:     w.kubectl("describe", home),
		})
	default:
		finding.Message += ", but the pod's other volumes are elsewhere"
		return finding.fix(Fix{Description: "copy the data of one volume to a new claim beside the others"})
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
