package move

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/protection"
)

// disk is a volume as its driver has it. It holds a count of writes.
type disk struct {
	claim, node string
	usable      bool
	writes      int
	size        int64
	// givenTo names the copy for which the disk has been given up.
	givenTo string
	user    types.UID
}

// model is a cluster with all that acts beside a move: drivers, a binder, a provisioner, and a StatefulSet with one pod.
type model struct {
	*cluster
	t      *testing.T
	random *rand.Rand
	class  string
	claims []string
	disks  map[string]*disk
	// acknowledged counts each claim's writes.
	acknowledged map[string]int
	// pending has the writes that the controller has decided on and not yet made.
	pending []Write
	full    bool
	// retired is set once the user has deleted the StatefulSet and its claims.
	retired bool
	story   []string
	// known has the disk that a kubelet has seen for a pod and a PV.
	known map[string]string
}

func (m *model) up(node string) bool {
	return (&World{Nodes: map[string]*corev1.Node{node: get[*corev1.Node](m.cluster, node)}}).up(node)
}

func one[T any](m *model, all []T) (chosen T) {
	if len(all) > 0 {
		chosen = all[m.random.IntN(len(all))]
	}
	return chosen
}

// controller makes one write, so that anything may happen between two.
func (m *model) controller() {
	if len(m.pending) > 0 {
		if m.apply(m.pending[0]) {
			m.pending = m.pending[1:]
		} else {
			m.pending = nil
		}
		return
	}
	claim := one(m, m.claims)
	w := m.world(claim)
	standby, _ := w.ForStandby(claim)
	steps := []Step{standby}
	for _, t := range w.TransfersOf(claim) {
		steps = append(steps, w.Next(t))
	}
	if move := w.Moves[claim]; move != nil {
		steps = append(steps, w.ForMove(move, ""))
	}
	step := one(m, slices.DeleteFunc(steps, func(s Step) bool { return len(s.Writes) == 0 }))
	if m.pending = step.Writes; len(m.pending) > 0 {
		m.story = append(m.story, claim+": "+string(m.pending[0].Verb)+" "+keyOf(m.pending[0].Object)+": "+step.Reason)
	}
}

// source and target may die between a call and its report.
func (m *model) source() {
	t := one(m, list[*api.VolumeTransfer](m.cluster))
	if t == nil || !m.up(t.Spec.FromNode) {
		return
	}
	call := SourceCall(t, get[*corev1.PersistentVolume](m.cluster, t.Spec.Volume))
	if call == NoCall {
		return
	}
	if phase := m.send(t, call); m.random.IntN(4) > 0 {
		edit(m.cluster, t, func(t *api.VolumeTransfer) { t.Status.Source = api.End{Key: "key", Step: string(call), Phase: phase} })
	}
}

func (m *model) send(t *api.VolumeTransfer, call Call) (phase string) {
	from, to := m.disks[t.Spec.Handle], m.disks[t.Name]
	given := from != nil && from.givenTo == t.Name
	switch {
	case call == Introduce:
		return ""
	case call == Finish || call == Discard:
		m.destroy(t.Spec.Handle)
		return Done
	case call == Retire:
		if from != nil {
			from.usable, from.givenTo = false, t.Name
		}
		return Done
	case call == TakeBack && given:
		from.usable, from.givenTo = true, ""
		return Abandoned
	case (call == Abandon || call == TakeBack) && !given:
		return Abandoned
	case given && call == HandOver && !Grouped(t) && to != nil && m.up(to.node):
		to.usable = true
		return HandedOver
	case given:
		return Committed
	case from == nil || to == nil || to.usable || !m.up(to.node) || m.full:
		return "Copying"
	}
	to.writes, to.size = from.writes, from.size
	if call == HandOver && from.user == "" {
		from.usable, from.givenTo = false, t.Name
		return Committed
	}
	return CaughtUp
}

func (m *model) target() {
	t := one(m, list[*api.VolumeTransfer](m.cluster))
	if t == nil || !m.up(t.Spec.ToNode) {
		return
	}
	call, path := TargetCall(t), ""
	if t.Spec.Purpose == api.ForImport {
		call, path = ImportCall(t, get[*corev1.PersistentVolumeClaim](m.cluster, t.Spec.Claim.Name),
			get[*corev1.PersistentVolume](m.cluster, t.Spec.Volume), get[*corev1.Node](m.cluster, t.Spec.ToNode))
	}
	if call == NoCall {
		return
	}
	if end := m.receive(t, call, m.disks[path]); m.random.IntN(4) > 0 {
		edit(m.cluster, t, func(t *api.VolumeTransfer) { t.Status.Target = end })
	}
}

func (m *model) receive(t *api.VolumeTransfer, call Call, directory *disk) api.End {
	end, to := api.End{Key: "key", Step: string(call), Phase: "Copying"}, m.disks[t.Name]
	switch {
	case call == Introduce:
		end.Phase = ""
	case call == Promote && Grouped(t) && m.disks[t.Spec.Handle].usable:
		m.fail("a copy was promoted beside its source")
	case to != nil && (to.usable || call == Promote):
		to.usable, end.Phase = true, Live
	case call == Abandon:
		delete(m.disks, t.Name)
		end.Phase = Abandoned
	case m.full:
		end.Trouble, end.Refused = "the pool is full", true
	case to == nil:
		m.disks[t.Name] = &disk{claim: t.Spec.Claim.Name, node: t.Spec.ToNode}
		delete(m.disks, t.Spec.Base)
	case directory != nil && call == HandOver:
		if directory.user != "" {
			m.fail("the last pass was made while a pod had the directory")
		}
		to.writes, to.size, to.usable, end.Phase = directory.writes, gibibyte, true, Live
	case directory != nil:
		end.Phase = CaughtUp
	case to.size > 0:
		end.AsOf = metav1.NewTime(epoch)
	}
	return end
}

// destroy fails the test if the disk was the last with a claim's data.
func (m *model) destroy(handle string) {
	gone := m.disks[handle]
	delete(m.disks, handle)
	if gone == nil || m.retired {
		return
	}
	for _, d := range m.disks {
		if d.claim == gone.claim && (d.usable && d.writes == m.acknowledged[d.claim] || d.givenTo != "" && !gone.usable) {
			return
		}
	}
	if gone.givenTo == "" || m.disks[gone.givenTo] == nil {
		m.fail("the last good copy of claim " + gone.claim + " was deleted")
	}
}

func diskOf(volume *corev1.PersistentVolume) string { return cmp.Or(handleOf(volume), PathOf(volume)) }

func homeOf(volume *corev1.PersistentVolume) string {
	return volume.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values[0]
}

// volumes does the work of the binder, the protection controller and the provisioner for one PV.
func (m *model) volumes() {
	volume := one(m, list[*corev1.PersistentVolume](m.cluster))
	if volume == nil {
		return
	}
	claim := get[*corev1.PersistentVolumeClaim](m.cluster, volume.Spec.ClaimRef.Name)
	owned := claim != nil && heldBy(volume, claim.UID)
	switch {
	case volume.DeletionTimestamp == nil && len(volume.Finalizers) == 0:
		edit(m.cluster, volume, func(v *corev1.PersistentVolume) { v.Finalizers = []string{protection.VolumeFinalizer} })
	case volume.Spec.ClaimRef.UID == "":
		if claim != nil && claim.Status.Phase == "" && cmp.Or(claim.Spec.VolumeName, volume.Name) == volume.Name {
			edit(m.cluster, volume, func(v *corev1.PersistentVolume) { v.Spec.ClaimRef.UID = claim.UID })
		}
	case owned && volume.Status.Phase != corev1.VolumeBound:
		edit(m.cluster, volume, func(v *corev1.PersistentVolume) { v.Status.Phase = corev1.VolumeBound })
	case owned && claim.Status.Phase != corev1.ClaimBound:
		edit(m.cluster, claim, func(c *corev1.PersistentVolumeClaim) {
			c.Spec.VolumeName, c.Status.Phase, c.Status.Capacity = volume.Name, corev1.ClaimBound, volume.Spec.Capacity
		})
	case owned && inspect.WantsMore(claim):
		if d := m.disks[diskOf(volume)]; d != nil && d.usable && m.up(d.node) {
			edit(m.cluster, volume, func(v *corev1.PersistentVolume) { v.Spec.Capacity = claim.Spec.Resources.Requests })
			edit(m.cluster, claim, func(c *corev1.PersistentVolumeClaim) { c.Status.Capacity = c.Spec.Resources.Requests })
			d.size = 2 * gibibyte
		}
	case !owned && policyOf(volume) != retain && m.up(homeOf(volume)):
		m.destroy(diskOf(volume))
		delete(m.objects, keyOf(volume))
	}
}

// claim does the same for one claim.
func (m *model) claim() {
	claim := one(m, list[*corev1.PersistentVolumeClaim](m.cluster))
	if claim == nil {
		return
	}
	pod := get[*corev1.Pod](m.cluster, "app")
	switch volume := get[*corev1.PersistentVolume](m.cluster, claim.Spec.VolumeName); {
	case claim.DeletionTimestamp != nil && (pod == nil || pod.Spec.NodeName == "") &&
		slices.Contains(claim.Finalizers, protection.ClaimFinalizer):
		edit(m.cluster, claim, func(c *corev1.PersistentVolumeClaim) { c.Finalizers = without(c.Finalizers, protection.ClaimFinalizer) })
	case claim.Status.Phase == corev1.ClaimBound && !heldBy(volume, claim.UID):
		edit(m.cluster, claim, func(c *corev1.PersistentVolumeClaim) { c.Status.Phase = corev1.ClaimLost })
	}
}

// usableVolumes returns the PVs of the pod's claims, or nil unless a new pod may have them all.
func (m *model) usableVolumes() (volumes []*corev1.PersistentVolume) {
	for _, name := range m.claims {
		claim := get[*corev1.PersistentVolumeClaim](m.cluster, name)
		if claim == nil || claim.DeletionTimestamp != nil {
			return nil
		}
		volumes = append(volumes, get[*corev1.PersistentVolume](m.cluster, claim.Spec.VolumeName))
		if !inspect.Bound(claim, volumes[len(volumes)-1]) {
			return nil
		}
	}
	return volumes
}

// workload does the work of the StatefulSet's controller, the scheduler, the kubelet and the application.
func (m *model) workload() {
	pod, volumes := get[*corev1.Pod](m.cluster, "app"), m.usableVolumes()
	for _, d := range m.disks {
		if m.up(d.node) && (pod == nil || d.user != pod.UID || pod.DeletionTimestamp != nil) {
			d.user = ""
		}
	}
	m.notice(pod)
	switch {
	case pod == nil && !m.retired:
		for _, name := range m.claims {
			if claim := get[*corev1.PersistentVolumeClaim](m.cluster, name); claim == nil {
				m.create(newClaim(name, m.class))
			} else if claim.DeletionTimestamp != nil {
				return
			}
		}
		m.create(newPod("app", "", m.claims...))
	case pod == nil, pod.Spec.NodeName != "" && !m.up(pod.Spec.NodeName):
	case pod.DeletionTimestamp != nil:
		delete(m.objects, keyOf(pod))
	case pod.Status.Phase == corev1.PodRunning:
		for _, d := range m.disks {
			if d.user == pod.UID {
				d.writes++
				m.acknowledged[d.claim]++
			}
		}
	case volumes == nil:
	case pod.Spec.NodeName == "":
		if homeOf(volumes[0]) == homeOf(volumes[len(volumes)-1]) {
			edit(m.cluster, pod, func(p *corev1.Pod) { p.Spec.NodeName = homeOf(volumes[0]) })
		}
	default:
		m.mount(pod, volumes)
	}
}

// notice fails the test if a kubelet would set up two disks for one pod under the name of one PV.
func (m *model) notice(pod *corev1.Pod) {
	for _, volume := range list[*corev1.PersistentVolume](m.cluster) {
		if pod == nil || pod.Spec.NodeName != homeOf(volume) {
			continue
		}
		key := string(pod.UID) + volume.Name
		if m.known[key] = cmp.Or(m.known[key], diskOf(volume)); m.known[key] != diskOf(volume) {
			m.fail("a kubelet has seen two disks as volume " + volume.Name + " of one pod")
		}
	}
}

func (m *model) mount(pod *corev1.Pod, volumes []*corev1.PersistentVolume) {
	for _, volume := range volumes {
		if d := m.disks[diskOf(volume)]; d == nil || !d.usable || d.node != pod.Spec.NodeName {
			return
		}
	}
	for _, volume := range volumes {
		d := m.disks[diskOf(volume)]
		if d.user = pod.UID; d.writes != m.acknowledged[d.claim] {
			m.fail("a pod started without every acknowledged write of claim " + d.claim)
		}
	}
	edit(m.cluster, pod, func(p *corev1.Pod) { p.Status.Phase = corev1.PodRunning })
}
