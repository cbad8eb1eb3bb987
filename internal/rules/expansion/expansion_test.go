package expansion

import (
	"flag"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"
)

var noon = time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)

type pair struct {
	claim  *corev1.PersistentVolumeClaim
	volume *corev1.PersistentVolume
}

func size(n int64) resource.Quantity { return *resource.NewQuantity(n, resource.DecimalSI) }

// newPair returns a bound claim and volume of one byte.
func newPair() pair {
	p := pair{
		&corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "data", UID: "uid"}},
		&corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}},
	}
	p.claim.Spec.VolumeName, p.claim.Status.Phase = "pv", corev1.ClaimBound
	p.volume.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "ns", Name: "data", UID: "uid"}
	setStorage(&p.claim.Status.Capacity, size(1))
	setStorage(&p.volume.Spec.Capacity, size(1))
	return p.ask(1)
}

func (p pair) ask(n int64) pair {
	setStorage(&p.claim.Spec.Resources.Requests, size(n))
	return p
}

func (p pair) start(n int64) pair {
	MarkStarted(p.ask(n).claim, size(n), noon)
	return p
}

func (p pair) fail(failure Failure) pair {
	MarkFailed(p.claim, failure, "no", noon)
	return p
}

func (p pair) grow(n int64) pair {
	MarkVolumeGrown(p.volume, p.claim, size(n), true)
	return p
}

func (p pair) handOver() pair {
	MarkNodePending(p.claim, noon)
	return p
}

func (p pair) failOnNode(infeasible bool) pair {
	MarkNodeStarted(p.claim)
	MarkNodeFailed(p.claim, "no", infeasible, noon)
	return p
}

func (p pair) with(change func(pair)) pair {
	change(p)
	return p
}

func TestBothHalvesKnowWhoseTurnItIs(t *testing.T) {
	noState := func(p pair) { p.claim.Status.AllocatedResourceStatuses = nil }
	for name, c := range map[string]struct {
		pair
		facts      Facts
		later      time.Duration
		controller Step
		size       int64
		node       Step
	}{
		"nothing is asked": {pair: newPair(), controller: None, node: None},
		"more is asked":    {pair: newPair().ask(5), controller: Expand, size: 5, node: None},
		"the volume is another's": {pair: newPair().ask(5).grow(5).with(func(p pair) { p.volume.Spec.ClaimRef.UID = "old" }),
			controller: None, node: None},
		"in use, offline": {pair: newPair().ask(5), facts: Facts{MustBeUnused: true},
			controller: WaitUntilUnused, size: 5, node: None},
		"lowered with no answer": {pair: newPair().start(5).fail(Failed).fail(Unanswered).ask(2),
			controller: Expand, size: 5, node: None},
		"lowered after a failure": {pair: newPair().start(5).fail(Failed).ask(2), controller: Expand, size: 2, node: None},
		"refused":                 {pair: newPair().start(5).fail(Refused), controller: Infeasible, size: 5, node: None},
		"refused long ago": {pair: newPair().start(5).fail(Refused),
			later: InfeasibleRetry, controller: Expand, size: 5, node: None},
		"refused, then lowered":      {pair: newPair().start(5).fail(Refused).ask(2), controller: Expand, size: 2, node: None},
		"refused, then withdrawn":    {pair: newPair().start(5).fail(Refused).ask(1), controller: Finish, size: 1, node: None},
		"only the volume is written": {pair: newPair().start(5).grow(5), controller: Expand, size: 5, node: WaitForController},
		"handed over":                {pair: newPair().start(5).grow(5).handOver(), controller: WaitForNode, size: 5, node: Expand},
		"the node's volume is stale": {pair: newPair().start(5).grow(3).handOver(),
			controller: WaitForNode, size: 3, node: WaitForController},
		"an older resizer's turn": {pair: newPair().start(5).grow(5).handOver().with(noState),
			controller: WaitForNode, size: 5, node: Expand},
		"an older kubelet finished": {
			pair:       newPair().start(5).grow(5).handOver().with(func(p pair) { setStorage(&p.claim.Status.Capacity, size(5)) }),
			controller: Finish, size: 5, node: None,
		},
		"the node failed": {pair: newPair().start(5).grow(5).handOver().failOnNode(false),
			controller: WaitForNode, size: 5, node: Expand},
		"a grown disk cannot shrink": {pair: newPair().start(5).grow(5).handOver().failOnNode(true).ask(2),
			controller: Infeasible, size: 5, node: Infeasible},
		"the node refused long ago": {pair: newPair().start(5).grow(5).handOver().failOnNode(true),
			later: InfeasibleRetry, controller: Infeasible, size: 5, node: Expand},
		"a node-only size is lowered": {pair: newPair().start(5).grow(5).handOver().failOnNode(true).ask(2),
			facts: Facts{NodeOnly: true}, controller: Expand, size: 2, node: Infeasible},
		"a state of the future": {pair: newPair().ask(5).with(func(p pair) { setState(p.claim, "New") }),
			controller: None, node: None},
	} {
		c.facts.Now = noon.Add(c.later)
		if plan := Decide(c.claim, c.volume, c.facts); plan.Step != c.controller || plan.Size.Value() != c.size || plan.Reason == "" {
			t.Errorf("%s: the controller plans %+v, want %s to %d", name, plan, c.controller, c.size)
		}
		if plan := DecideNode(c.claim, c.volume, c.facts.Now); plan.Step != c.node || plan.Reason == "" {
			t.Errorf("%s: the node plans %+v, want %s", name, plan, c.node)
		}
	}
}

// A user changes the request while calls fail and the controller dies between
// writes. The claim never shows space that is not there, and ends with what it asks for.
func TestExpansionIsHonestAndConverges(t *testing.T) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		if err := seed.Value.Set("1"); err != nil {
			t.Fatal(err)
		}
	}
	const largest = 10
	rapid.Check(t, func(t *rapid.T) {
		p, disk, filesystem := newPair(), int64(1), int64(1)
		controller := func(fault string) {
			plan := Decide(p.claim, p.volume, Facts{Now: noon})
			if plan.Step == Finish {
				MarkFinished(p.claim, plan.Size)
			}
			if plan.Step != Expand {
				return
			}
			MarkStarted(p.claim, plan.Size, noon)
			switch {
			case fault == "dies before the call":
				return
			case fault == "fails":
				p.fail(Failed)
				return
			case plan.Size.Value() > largest:
				p.fail(Refused)
				return
			}
			disk = max(disk, plan.Size.Value())
			if fault == "times out" {
				p.fail(Unanswered)
			} else if p.grow(disk); fault != "dies between writes" {
				p.handOver()
			}
		}
		node := func() {
			if plan := DecideNode(p.claim, p.volume, noon); plan.Step == Expand {
				filesystem = disk
				MarkFinished(p.claim, plan.Size)
			}
		}
		have := func() int64 { return p.claim.Status.Capacity.Storage().Value() }
		t.Repeat(map[string]func(*rapid.T){
			"ask": func(t *rapid.T) { p.ask(rapid.Int64Range(have()+1, 2*largest).Draw(t, "size")) },
			"controller": func(t *rapid.T) {
				controller(rapid.SampledFrom([]string{"", "dies before the call", "fails",
					"times out", "dies between writes"}).Draw(t, "fault"))
			},
			"node": func(*rapid.T) { node() },
			"": func(t *rapid.T) {
				if have() > filesystem || p.volume.Spec.Capacity.Storage().Value() > disk {
					t.Fatalf("claim %d, filesystem %d, volume %v, disk %d", have(), filesystem, p.volume.Spec.Capacity.Storage(), disk)
				}
			},
		})

		p.ask(largest)
		for range 4 {
			controller("")
			node()
		}
		if have() != largest || State(p.claim) != "" || len(p.claim.Status.Conditions) > 0 {
			t.Fatalf("the claim ends as %+v", p.claim.Status)
		}
	})
}
