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
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/protection"
)

// shortage is a limit of a node that leaves no room for a pod.
type shortage struct {
	text string
	// resource is set for a request, and free is then what the node has left of it.
	resource corev1.ResourceName
	free     resource.Quantity
	ofDisks  bool
	// proven is false where only the scheduler's word says that the limit is reached.
	proven bool
}

// overLimit explains a pod for which none of the nodes that suit its volumes has room. It returns nil if some node has,
// or if the volumes play no part: the scheduler's words are then all there is to say.
func overLimit(w *world.World, pod *corev1.Pod, claims []*corev1.PersistentVolumeClaim, suits world.NodeTest) *report.Finding {
	if world.SchedulerVerdict(pod) == "" || len(claims) == 0 {
		return nil
	}
	var homes []*corev1.Node
	var texts []string
	var first []shortage
	for _, node := range w.NodeList {
		if !suits(node) {
			continue
		}
		short := shortages(w, pod, claims, node)
		if len(short) == 0 {
			return nil
		}
		homes = append(homes, node)
		if len(homes) == 1 {
			first = short
		}
		for _, s := range short {
			texts = append(texts, "on "+node.Name+", "+s.text)
		}
	}
	pinned := pick.First(claims, func(claim *corev1.PersistentVolumeClaim) bool {
		volume := w.Volumes[claim.Spec.VolumeName]
		return volume != nil && volume.Spec.NodeAffinity != nil
	})
	if pinned == nil && !slices.ContainsFunc(first, func(s shortage) bool { return s.ofDisks }) {
		return nil
	}
	at := w.Around(cmp.Or(pinned, claims[0]))
	at.Pod, at.Node = pod, homes[0].Name
	const most = 4
	finding := report.New(report.NodeLimit, pod, at, report.RoleNode, "the pod can run only on %s, where there is no room for it: %s",
		prose.List("node", pick.Names(homes)), strings.Join(texts[:min(len(texts), most)], "; "))
	if pinned != nil {
		finding.Message = "because of volume " + at.Volume.Name + ", " + finding.Message
	}
	finding.Message += ". The scheduler says: " + world.SchedulerVerdict(pod)
	return finding.Fix(makeRoom(w, at, claims, first)...)
}

func shortages(w *world.World, pod *corev1.Pod, claims []*corev1.PersistentVolumeClaim, node *corev1.Node) (short []shortage) {
	load, requests := cmp.Or(w.Loads[node.Name], &input.Load{}), input.Requests(pod)
	// Some of the node's pods may be out of view. The scheduler saw them all, so its word counts where the sums fall short.
	blames := func(reason string) bool {
		return !w.SeesAllPods(node.Name) && strings.Contains(world.SchedulerVerdict(pod), reason)
	}
	others := "other pods"
	if !w.SeesAllPods(node.Name) {
		others = "the other pods in view"
	}
	for driver, needed := range newDisks(w, claims, node) {
		limit, have := diskLimit(w, node, driver), 0
		for _, volume := range w.DisksOn(node.Name) {
			if world.DriverOf(volume) == driver {
				have++
			}
		}
		if limit != nil && (have+needed > int(*limit) || blames("exceed max volume count")) {
			text := fmt.Sprintf("driver %s allows %s, %d are in use, and the pod needs %d more", driver, prose.Count(int(*limit), "volume"),
				have, needed)
			short = append(short, shortage{text: text, ofDisks: true, proven: have+needed > int(*limit)})
		}
	}
	most, limited := node.Status.Allocatable[corev1.ResourcePods]
	if limited && (int64(load.Pods) >= amount.Bytes(most) || blames("Too many pods")) {
		text := fmt.Sprintf("the limit is %s pods, and %s number %d", &most, others, load.Pods)
		short = append(short, shortage{text: text, proven: int64(load.Pods) >= amount.Bytes(most)})
	}
	for name, request := range requests {
		total, known := node.Status.Allocatable[name]
		used := load.Requests[name]
		if request.IsZero() || !known || amount.Vast(total) {
			continue
		}
		free := total.DeepCopy()
		free.Sub(used)
		text := fmt.Sprintf("the pod requests %s of %s, and %s request %s of the node's %s",
			prose.Size(&request), name, others, prose.Size(&used), prose.Size(&total))
		if amount.Compare(request, free) > 0 {
			short = append(short, shortage{text: text, resource: name, free: free, proven: true})
		} else if blames("Insufficient " + string(name)) {
			short = append(short, shortage{text: text})
		}
	}
	if proven := pick.All(short, func(s shortage) bool { return s.proven }); len(proven) > 0 {
		short = proven
	}
	slices.SortFunc(short, func(a, b shortage) int { return cmp.Compare(a.text, b.text) })
	return short
}

// newDisks counts, by driver, the claims whose volumes a node does not have yet.
func newDisks(w *world.World, claims []*corev1.PersistentVolumeClaim, node *corev1.Node) map[string]int {
	counts := map[string]int{}
	for _, claim := range claims {
		if volume := w.Volumes[claim.Spec.VolumeName]; volume == nil {
			counts[world.ProvisionerOf(w.ClassOf(claim))]++
		} else if w.DisksOn(node.Name)[volume.Name] == nil {
			counts[world.DriverOf(volume)]++
		}
	}
	return counts
}

func diskLimit(w *world.World, node *corev1.Node, driver string) *int32 {
	for _, d := range ptr.Deref(w.CSINodes[node.Name], storagev1.CSINode{}).Spec.Drivers {
		if d.Name == driver && d.Allocatable != nil {
			return d.Allocatable.Count
		}
	}
	return nil
}

func makeRoom(w *world.World, at report.Focus, claims []*corev1.PersistentVolumeClaim, short []shortage) (fixes []report.Fix) {
	if at.Volume != nil && world.DriverOf(at.Volume) == api.Driver {
		admits := world.Admits(at.Pod)
		roomy := pick.First(w.NodeList, func(node *corev1.Node) bool {
			full := slices.ContainsFunc(shortages(w, at.Pod, claims, node), func(s shortage) bool { return s.proven })
			return node.Name != at.Node && admits(node) && w.HasDriver(node.Name, api.Driver) && !full
		})
		if roomy != nil && metav1.GetControllerOf(at.Pod) != nil {
			fixes = append(fixes, report.Fix{
				Description: "move the volume to " + roomy.Name + ", and the pod follows",
				Command:     remedy.Stowage(w, "move", at.Claim, "--to-node="+roomy.Name),
			})
		}
	}
	room := "move other pods off " + at.Node + ", or give it more"
	if slices.ContainsFunc(short, func(s shortage) bool { return s.ofDisks }) {
		room = "move pods with volumes off " + at.Node + ", give this pod fewer volumes, or add a node that reaches them"
	}
	fixes = append(fixes, remedy.InspectNode(w, at.Node, room))
	if len(short) == 1 && short[0].free.Sign() > 0 {
		fixes = append(fixes, askForLess(w, at.Pod, short[0])...)
	}
	return fixes
}

// askForLess has a command only where one container's request is the whole of the pod's.
func askForLess(w *world.World, pod *corev1.Pod, short shortage) []report.Fix {
	whole := input.Requests(pod)[short.resource]
	i := slices.IndexFunc(pod.Spec.Containers,
		func(c corev1.Container) bool { return amount.Equal(c.Resources.Requests[short.resource], whole) })
	if i < 0 || short.resource != corev1.ResourceCPU && short.resource != corev1.ResourceMemory {
		return nil
	}
	path := fmt.Sprintf("/spec/containers/%d/resources/requests/%s", i, short.resource)
	fix := remedy.ChangePod(w, pod, fmt.Sprintf("a request of %s of %s", &short.free, short.resource), remedy.Set(path, &short.free))
	return []report.Fix{fix.Warn("The pod is then sure of no more than that, which may be too little for it.")}
}

// Homes returns the few nodes to which their volumes tie some pods that the scheduler has turned down.
func Homes(w *world.World, pods []*corev1.Pod) (names []string) {
	const most = 20
	for _, pod := range pods {
		if pod.Spec.NodeName != "" || world.SchedulerVerdict(pod) == "" {
			continue
		}
		for _, name := range protection.ClaimsOf(pod) {
			if volume := w.Around(w.Claim(pod.Namespace, name)).Volume; volume != nil && volume.Spec.NodeAffinity != nil &&
				len(names) < most {
				names = pick.Distinct(append(names, pick.Names(pick.All(w.NodeList, world.Reaches(volume)))...))
			}
		}
	}
	return names[:min(len(names), most)]
}
