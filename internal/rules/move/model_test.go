package move

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/api"
)

var seeds = flag.Int("seeds", 12, "how many histories the model tries for each kind of move and fault")

func newModel(t *testing.T, seed int, class string, claims ...string) *model {
	m := &model{
		cluster: newCluster(), t: t, random: rand.New(rand.NewPCG(uint64(seed), 0)), class: class, claims: claims,
		disks: map[string]*disk{}, acknowledged: map[string]int{}, known: map[string]string{},
		story: []string{fmt.Sprint("seed ", seed)},
	}
	for _, claim := range claims {
		m.addClaim(claim, class)
		m.disks["/"+claim] = &disk{claim: claim, node: "a", usable: true, size: gibibyte}
	}
	m.runUntil("the pod runs", m.running)
	return m
}

func (m *model) fail(problem string) {
	m.t.Helper()
	for _, t := range list[*api.VolumeTransfer](m.cluster) {
		m.story = append(m.story, fmt.Sprintf("left in %s: %s; %+v", t.Spec.Stage, m.world(t.Spec.Claim.Name).Next(t).Reason, t.Status))
	}
	m.t.Fatalf("%s\n%s", problem, strings.Join(m.story[:min(len(m.story), 80)], "\n"))
}

// turn lets one actor act. The controller may die after any write.
func (m *model) turn() {
	actors := []func(){m.controller, m.controller, m.controller, m.controller, m.source, m.target, m.volumes, m.claim, m.workload}
	one(m, actors)()
	if m.random.IntN(12) == 0 {
		m.pending = nil
	}
}

func (m *model) runUntil(what string, reached func() bool) {
	m.t.Helper()
	for turns := 0; !reached(); turns++ {
		if m.turn(); turns > 20000 {
			m.fail("it never came to pass that " + what)
		}
	}
}

func (m *model) run(turns int) {
	for range turns {
		m.turn()
	}
}

func (m *model) running() bool {
	pod := get[*corev1.Pod](m.cluster, "app")
	return pod != nil && pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil
}

func (m *model) quiet() bool {
	for _, move := range list[*api.VolumeMove](m.cluster) {
		if !move.Status.Phase.Ended() || held(move) {
			return false
		}
	}
	return len(m.pending) == 0 && len(list[*api.VolumeTransfer](m.cluster)) == 0
}

func (m *model) cancel() {
	if move := get[*api.VolumeMove](m.cluster, m.claims[0]); move != nil {
		m.remove(move)
	}
}

// faults each return what ends them.
var faults = map[string]func(*model) (mend func()){
	"nothing":     func(*model) func() { return func() {} },
	"cancelled":   func(m *model) func() { m.cancel(); return func() {} },
	"target full": func(m *model) func() { m.full = true; return func() { m.full = false } },
	"a budget":    func(m *model) func() { m.guarded = true; return func() { m.guarded = false } },
	"source down": func(m *model) func() { m.power("a", false); return func() { m.power("a", true) } },
	"target down": func(m *model) func() { m.power("b", false); return func() { m.power("b", true) } },
	"source down and cancelled": func(m *model) func() {
		m.power("a", false)
		m.cancel()
		return func() { m.power("a", true) }
	},
	"target down and cancelled": func(m *model) func() {
		m.power("b", false)
		m.cancel()
		return func() { m.power("b", true) }
	},
	"pod deleted": func(m *model) func() {
		if pod := get[*corev1.Pod](m.cluster, "app"); pod != nil {
			m.remove(pod)
		}
		return func() {}
	},
	"claim grown": func(m *model) func() {
		if claim := get[*corev1.PersistentVolumeClaim](m.cluster, m.claims[0]); m.class == "stowage" {
			edit(m.cluster, claim, func(c *corev1.PersistentVolumeClaim) { c.Spec.Resources.Requests = sized(2 * gibibyte) })
		}
		return func() {}
	},
	"claim deleted": func(m *model) func() {
		if m.retired = m.class == "stowage"; m.retired {
			for _, claim := range list[*corev1.PersistentVolumeClaim](m.cluster) {
				m.remove(claim)
			}
			if pod := get[*corev1.Pod](m.cluster, "app"); pod != nil {
				m.remove(pod)
			}
		}
		return func() {}
	},
}

func TestAMoveLosesAndLeaksNothingWhateverHappensBetweenTwoWrites(t *testing.T) {
	for kind, c := range map[string]struct {
		class  string
		claims []string
		spec   api.MoveSpec
	}{
		"node":   {"stowage", []string{"data"}, api.MoveSpec{ToNode: "b"}},
		"pool":   {"stowage", []string{"data"}, api.MoveSpec{ToPool: "fast"}},
		"pair":   {"stowage", []string{"data", "logs"}, api.MoveSpec{}},
		"import": {"local-path", []string{"data"}, api.MoveSpec{ToClass: "stowage"}},
	} {
		for name, fault := range faults {
			t.Run(kind+"/"+name, func(t *testing.T) {
				t.Parallel()
				for seed := range *seeds {
					m := newModel(t, seed, c.class, c.claims...)
					for _, claim := range c.claims {
						m.ask(claim, c.spec)
					}
					m.run(m.random.IntN(250 * len(c.claims)))
					m.story = append(m.story, "FAULT")
					mend := fault(m)
					m.run(m.random.IntN(300))
					mend()
					m.runUntil("the move ended", m.quiet)
					move := get[*api.VolumeMove](m.cluster, "data")
					harmless := strings.Contains("nothing, a budget, pod deleted, claim grown", name)
					if harmless && move.Status.Phase != api.MoveSucceeded {
						m.fail("the move failed: " + move.Status.Message)
					}
					m.checkOutcome()
				}
			})
		}
	}
}

func (m *model) checkOutcome() {
	m.t.Helper()
	if m.retired {
		m.runUntil("the deleted claims' data went", func() bool { return len(m.disks)+len(list[*corev1.PersistentVolume](m.cluster)) == 0 })
		return
	}
	m.runUntil("the claims were bound", func() bool { return m.usableVolumes() != nil })
	volumes := m.usableVolumes()
	if homeOf(volumes[0]) != homeOf(volumes[len(volumes)-1]) {
		m.fail("the pod's volumes are on two nodes")
	}
	m.runUntil("the pod ran again", func() bool { return m.running() && m.usableVolumes() != nil })
	kept := 0
	for _, volume := range m.usableVolumes() {
		claim, d := get[*corev1.PersistentVolumeClaim](m.cluster, volume.Spec.ClaimRef.Name), m.disks[diskOf(volume)]
		switch selected := claim.Annotations[storagehelpers.AnnSelectedNode]; {
		case d == nil || !d.usable || d.writes != m.acknowledged[claim.Name] || d.size < SizeOf(volume):
			m.fail(fmt.Sprintf("claim %s has the disk %+v after %d writes", claim.Name, d, m.acknowledged[claim.Name]))
		case policyOf(volume) == retain || held(claim) || selected != "" && selected != d.node:
			m.fail(fmt.Sprintf("claim %s is left with %+v, and its volume with %s", claim.Name, claim.ObjectMeta, policyOf(volume)))
		case volume.Name == "pv-"+claim.Name && m.specs[volume.UID] != "of "+volume.Name,
			claim.Annotations != nil && m.specs[claim.UID] != "of claim "+claim.Name:
			m.fail(fmt.Sprintf("claim %s or its volume has lost the fields that we do not know", claim.Name))
		case m.class == "local-path" && handleOf(volume) != "":
			if kept++; m.disks["/data"] == nil || policyOf(get[*corev1.PersistentVolume](m.cluster, "pv-data")) != retain {
				m.fail("the old data of an import is not kept")
			}
		}
	}
	if len(m.disks) != len(m.claims)+kept {
		m.fail(fmt.Sprintf("%d disks are left for %d claims", len(m.disks), len(m.claims)))
	}
}

func (m *model) wishStandby(interval string) {
	for _, claim := range list[*corev1.PersistentVolumeClaim](m.cluster) {
		edit(m.cluster, claim, func(c *corev1.PersistentVolumeClaim) { c.Annotations[StandbyAnnotation] = interval })
	}
}

// standing waits for a whole standby of each claim, and returns the last.
func (m *model) standing() (standby *api.VolumeTransfer) {
	m.runUntil("the standbys were whole", func() bool {
		for _, claim := range m.claims {
			w := m.world(claim)
			standby = w.StandbyOf(w.Claims[claim])
			if standby == nil || standby.Status.Target.AsOf.IsZero() || standby.Spec.Handle != handleOf(w.VolumeOf(claim)) {
				return false
			}
		}
		return true
	})
	return standby
}

func TestAStandbyFollowsItsVolumeAndGoesWithItsAnnotation(t *testing.T) {
	for seed := range *seeds {
		m := newModel(t, seed, "stowage", "data")
		m.wishStandby("1m")
		first := m.standing()
		m.ask("data", api.MoveSpec{})
		m.runUntil("the move began", func() bool { return len(list[*api.VolumeTransfer](m.cluster)) == 2 })
		if spec := list[*api.VolumeTransfer](m.cluster)[0].Spec; spec.Base != first.Name || spec.ToNode != first.Spec.ToNode {
			m.fail(fmt.Sprintf("the move is %+v, and makes no use of the standby", spec))
		}
		m.runUntil("the move ended", func() bool { return get[*api.VolumeMove](m.cluster, "data").Status.Phase == api.MoveSucceeded })
		if next := m.standing(); next.Spec.FromNode != first.Spec.ToNode {
			m.fail("the next standby is of node " + next.Spec.FromNode)
		}
		m.wishStandby("off")
		m.runUntil("the standby went", m.quiet)
		m.checkOutcome()
	}
}

func TestALostNodesCopiesAreKeptAndNeverUsed(t *testing.T) {
	for seed := range *seeds {
		m := newModel(t, seed, "stowage", "data", "logs")
		m.wishStandby("1m")
		m.standing()
		m.power("a", false)
		m.wishStandby("off")
		m.run(300)
		if pod := get[*corev1.Pod](m.cluster, "app"); pod.Spec.NodeName != "a" {
			m.fail("the pod left the lost node unasked")
		}
		for _, t := range list[*api.VolumeTransfer](m.cluster) {
			m.acknowledged[t.Spec.Claim.Name] = m.disks[t.Name].writes
			m.ask(t.Spec.Claim.Name, api.MoveSpec{FromStandby: true})
		}
		m.runUntil("the pod ran elsewhere", func() bool { return m.running() && get[*corev1.Pod](m.cluster, "app").Spec.NodeName != "a" })
		m.power("a", true)
		for _, t := range list[*api.VolumeTransfer](m.cluster) {
			m.runUntil("the copy was retired", func() bool { return at(get[*api.VolumeTransfer](m.cluster, t.Name), api.Retired) })
			m.run(100)
			if stale := m.disks[t.Spec.Handle]; stale == nil || stale.usable {
				m.fail(fmt.Sprintf("the stale copy is %+v", stale))
			}
			m.remove(get[*api.VolumeTransfer](m.cluster, t.Name))
		}
		m.runUntil("the stale copies went", m.quiet)
		m.checkOutcome()
	}
}
