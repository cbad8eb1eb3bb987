package explain

import (
	"fmt"
	"maps"
	"slices"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// scope is the objects that a query is about.
type scope struct {
	pods       []*corev1.Pod
	claims     []*corev1.PersistentVolumeClaim
	volumes    []*corev1.PersistentVolume
	sets       []*appsv1.StatefulSet
	snapshots  []*snapshotv1.VolumeSnapshot
	groups     []*snapshot.Group
	schedules  []*api.SnapshotSchedule
	contents   []*snapshotv1.VolumeSnapshotContent
	namespaces []*corev1.Namespace
	// attachments may have lost their volumes.
	attachments []*storagev1.VolumeAttachment
	// views are the chains to draw if they have no finding.
	views []report.Focus
	// idle is a workload with no pod in view.
	idle *input.Workload

	viewed map[input.Key]bool
}

// aim settles which namespaces a query needs, where its target says.
func aim(query Query) Query {
	switch query.Target.Kind {
	case input.KindNamespace:
		query.Namespace, query.AllNamespaces = query.Target.Name, false
	case input.KindNode:
		query.AllNamespaces = true
	}
	return query
}

func covered[K comparable, T metav1.Object](w *world.World, objects map[K]T) []T {
	return pick.All(slices.Collect(maps.Values(objects)), func(object T) bool { return w.Query.Covers(object.GetNamespace()) })
}

// everything is the scope of a query with no target, or for a namespace.
func everything(w *world.World) *scope {
	s := &scope{pods: covered(w, w.Pods), claims: covered(w, w.Claims), sets: covered(w, w.Sets), snapshots: covered(w, w.Snapshots)}
	s.schedules = pick.All(w.Schedules, func(schedule *api.SnapshotSchedule) bool { return w.Query.Covers(schedule.Namespace) })
	if w.Offline || w.Sees(input.KindGroup) {
		s.groups = pick.All(w.Groups, func(group *snapshot.Group) bool { return w.Query.Covers(group.Namespace) })
	}
	for _, volume := range w.Volumes {
		if ref := volume.Spec.ClaimRef; w.Query.AllNamespaces || ref != nil && w.Query.Covers(ref.Namespace) {
			s.volumes = append(s.volumes, volume)
		}
	}
	for name, attachments := range w.Attachments {
		if w.Query.AllNamespaces && w.Volumes[name] == nil {
			s.attachments = append(s.attachments, attachments...)
		}
	}
	for _, content := range w.Contents {
		if w.Query.Covers(content.Spec.VolumeSnapshotRef.Namespace) {
			s.contents = append(s.contents, content)
		}
	}
	for name, namespace := range w.Namespaces {
		if w.Query.Covers(name) {
			s.namespaces = append(s.namespaces, namespace)
		}
	}
	return s
}

func scopeOf(w *world.World) (*scope, error) {
	target, s := w.Query.Target, &scope{viewed: map[input.Key]bool{}}
	name := input.Key{Namespace: w.Query.Namespace, Name: target.Name}
	switch {
	case target == input.Ref{}:
		return everything(w), nil
	case target.Kind == input.KindNamespace:
		s = everything(w)
		_, hidden := w.Unseen[input.KindNamespace]
		if len(s.namespaces)+len(s.claims)+len(s.pods)+len(s.snapshots) > 0 || hidden && !w.Offline {
			w.Sees(input.KindNamespace)
			return s, nil
		}
		return nil, notFound(w, target)
	case target.Kind == input.KindPod && w.Pods[name] != nil:
		s.addPod(w, w.Pods[name])
		if len(s.views) == 0 {
			s.views = []report.Focus{{Pod: w.Pods[name]}}
		}
	case target.Kind == input.KindClaim && w.Claims[name] != nil:
		s.pods, s.views = w.Users[name], []report.Focus{w.Around(w.Claims[name])}
	case target.Kind == input.KindVolume && w.Volumes[target.Name] != nil:
		s.views = []report.Focus{w.AroundVolume(w.Volumes[target.Name])}
		if claim := s.views[0].Claim; claim != nil {
			s.pods = w.Users[binding.KeyOf(claim)]
		}
	case target.Kind == input.KindSnapshot && w.Snapshots[name] != nil:
		s.snapshots = append(s.snapshots, w.Snapshots[name])
	case target.Kind == input.KindStatefulSet && w.Sets[name] != nil:
		s.addStatefulSet(w, w.Sets[name])
	case target.Kind == input.KindNode && s.addNode(w, target.Name):
	case !s.addWorkload(w, target):
		return nil, notFound(w, target)
	}
	for _, at := range s.views {
		s.claims, s.volumes = append(s.claims, at.Claim), append(s.volumes, at.Volume)
	}
	s.claims, s.volumes = present(s.claims), present(s.volumes)
	if target.Kind == input.KindNode {
		s.views = nil // There can be hundreds.
	}
	return s, nil
}

func present[T any](all []*T) []*T {
	return pick.All(pick.Distinct(all), func(one *T) bool { return one != nil })
}

func (s *scope) addPod(w *world.World, pod *corev1.Pod) {
	s.pods = append(s.pods, pod)
	s.addViews(w, pod, pod)
}

// addViews adds the chains through the claims of a pod's spec, each once, and draws them from a pod that may be nil.
func (s *scope) addViews(w *world.World, of, from *corev1.Pod) {
	for _, name := range slices.Sorted(slices.Values(protection.ClaimsOf(of))) {
		at := w.Around(w.Claim(of.Namespace, name))
		at.Pod, at.ClaimName = from, name
		if claim := (input.Key{Namespace: of.Namespace, Name: name}); !s.viewed[claim] {
			s.viewed[claim] = true
			s.views = append(s.views, at)
		}
	}
}

func (s *scope) addStatefulSet(w *world.World, set *appsv1.StatefulSet) {
	s.sets = append(s.sets, set)
	for name := range input.ReplicasOf(set) {
		if pod := w.Pods[input.Key{Namespace: set.Namespace, Name: name}]; pod != nil {
			s.addPod(w, pod)
			continue
		}
		for _, template := range set.Spec.VolumeClaimTemplates {
			if claim := w.Claim(set.Namespace, template.Name+"-"+name); claim != nil {
				s.views = append(s.views, w.Around(claim))
			}
		}
	}
}

// addWorkload reports whether the workload or a pod of it is in view. A dump often has only the pods.
func (s *scope) addWorkload(w *world.World, target input.Ref) bool {
	workload := w.Workloads[input.Key{Namespace: w.Query.Namespace, Name: target.Name}]
	for _, pod := range pick.OldestFirst(w.Pods) {
		sample := workload != nil && input.Draft(workload) && pod.Name == target.Name+"-*"
		inPlace := pod.Namespace == w.Query.Namespace || workload == nil && w.Query.AllNamespaces
		if inPlace && (sample || world.WorkloadOf(pod) == target) {
			s.addPod(w, pod)
		}
	}
	if workload != nil && len(s.pods) == 0 {
		s.idle = workload
		named := pick.All(workload.Template.Volumes, func(v corev1.Volume) bool { return v.PersistentVolumeClaim != nil })
		s.addViews(w, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: workload.GetNamespace()}, Spec: corev1.PodSpec{Volumes: named}},
			nil)
	}
	return workload != nil || len(s.pods) > 0
}

// addNode reports whether the node exists, or anything still names it.
func (s *scope) addNode(w *world.World, node string) bool {
	for _, volume := range w.Volumes {
		attached := func(a *storagev1.VolumeAttachment) bool { return a.Spec.NodeName == node }
		if w.HomeOf(volume) == node || slices.ContainsFunc(w.Attachments[volume.Name], attached) {
			s.views = append(s.views, w.AroundVolume(volume))
		}
	}
	for _, claim := range w.Claims {
		if claim.Spec.VolumeName == "" && claim.Annotations[storagehelpers.AnnSelectedNode] == node {
			s.views = append(s.views, w.Around(claim))
		}
	}
	for _, at := range s.views {
		if at.Claim != nil {
			s.pods = append(s.pods, w.Users[binding.KeyOf(at.Claim)]...)
		}
	}
	for _, pod := range w.Pods {
		if pod.Spec.NodeName == node {
			s.addPod(w, pod)
		}
	}
	s.pods = pick.Distinct(s.pods)
	return w.Nodes[node] != nil || len(s.pods)+len(s.views) > 0
}

// nodes returns those that may have a volume of the scope mounted, and can answer.
func (s *scope) nodes(w *world.World) (names []string) {
	for _, claim := range s.claims {
		for _, pod := range w.Mounters(claim) {
			if !world.Starting(pod) {
				names = append(names, pod.Spec.NodeName)
			}
		}
		// Stowage's agent still tells of a volume that it cannot unmount once the pod has gone.
		if volume := w.Volumes[claim.Spec.VolumeName]; volume != nil && world.DriverOf(volume) == api.Driver {
			names = append(names, w.HomeOf(volume))
		}
	}
	return pick.All(pick.Distinct(names), func(name string) bool { return name != "" && w.Outage(name) == "" })
}

func notFound(w *world.World, target input.Ref) error {
	if reason, hidden := w.Unseen[target.Kind]; hidden {
		return fmt.Errorf("find %s: %s", target, reason)
	}
	var names []string
	where := " in namespace " + w.Query.Namespace
	switch target.Kind {
	case input.KindVolume:
		names, where = slices.Collect(maps.Keys(w.Volumes)), ""
	case input.KindNode:
		names, where = slices.Collect(maps.Keys(w.Nodes)), ""
	case input.KindNamespace:
		names, where = slices.Collect(maps.Keys(w.Namespaces)), ""
	case input.KindClaim:
		names = pick.NamesIn(w.Claims, w.Query.Namespace)
	case input.KindPod:
		names = pick.NamesIn(w.Pods, w.Query.Namespace)
	case input.KindSnapshot:
		names = pick.NamesIn(w.Snapshots, w.Query.Namespace)
	case input.KindStatefulSet:
		names = pick.NamesIn(w.Sets, w.Query.Namespace)
	default:
		for _, pod := range covered(w, w.Pods) {
			if workload := world.WorkloadOf(pod); workload.Kind == target.Kind {
				names = append(names, workload.Name)
			}
		}
	}
	return fmt.Errorf("%s does not exist%s%s", target, where, prose.DidYouMean(target.Name, names))
}
