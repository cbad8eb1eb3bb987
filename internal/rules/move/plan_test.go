package move

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/api"
)

func onNode(name string, change func(*corev1.Node)) func(*cluster) {
	return func(c *cluster) { edit(c, get[*corev1.Node](c, name), change) }
}

func onPod(change func(*corev1.Pod)) func(*cluster) {
	return func(c *cluster) { edit(c, get[*corev1.Pod](c, "app"), change) }
}

func withRoom(b, c int64) func(*cluster) {
	return func(in *cluster) {
		for node, bytes := range map[string]int64{"b": b, "c": c} {
			in.create(&storagev1.CSIStorageCapacity{
				ObjectMeta: named(node), StorageClassName: "stowage", Capacity: quantity(bytes),
				NodeTopology: &metav1.LabelSelector{MatchLabels: map[string]string{api.NodeKey: node}},
			})
		}
	}
}

func withSecondClaim(class string) func(*cluster) {
	return func(c *cluster) {
		c.addClaim("logs", class)
		c.create(newPod("other", "a", "data", "logs"))
	}
}

func TestPlan(t *testing.T) {
	taint := onNode("b", func(n *corev1.Node) {
		n.Spec.Taints = []corev1.Taint{{Key: "gpu", Effect: corev1.TaintEffectNoSchedule}}
	})
	bare := onPod(func(p *corev1.Pod) { p.OwnerReferences = nil })
	anywhere := func(c *cluster) {
		edit(c, get[*corev1.PersistentVolume](c, "pv-data"), func(v *corev1.PersistentVolume) { v.Spec.NodeAffinity = nil })
	}
	unused := func(c *cluster) { delete(c.objects, keyOf(newPod("app", ""))) }
	lost := func(c *cluster) { c.power("a", false) }
	type changes = []func(*cluster)
	imported := api.MoveSpec{ToClass: "stowage"}
	for name, c := range map[string]struct {
		class   string
		spec    api.MoveSpec
		changes changes
		want    string
	}{
		"the most room wins": {changes: changes{withRoom(2*gibibyte, 3*gibibyte)}, want: "to c/default"},
		"no room":            {changes: changes{withRoom(1<<20, 0)}, want: "pool default of node b has room for 1Mi, not for 1Gi; pool"},
		"a taint":            {changes: changes{taint}, want: "to c/default"},
		"a taint, no pod":    {changes: changes{taint, unused}, want: "to c/default"},
		"a taint, by name":   {spec: api.MoveSpec{ToNode: "b"}, changes: changes{taint}, want: "does not tolerate the taint gpu"},
		"a cordon":           {changes: changes{onNode("b", func(n *corev1.Node) { n.Spec.Unschedulable = true })}, want: "to c/default"},
		"no driver":          {changes: changes{onNode("b", func(n *corev1.Node) { n.Labels = nil })}, want: "to c/default"},
		"a selector": {
			changes: changes{onPod(func(p *corev1.Pod) { p.Spec.NodeSelector = map[string]string{corev1.LabelHostname: "a"} })},
			want:    "no other node will do: the node selector or affinity of pod app rules out node b",
		},
		"an absent node":       {spec: api.MoveSpec{ToNode: "d"}, want: "node d does not exist"},
		"its own node":         {spec: api.MoveSpec{ToNode: "a"}, want: "in pool default of node a already"},
		"a pool":               {spec: api.MoveSpec{ToPool: "fast"}, changes: changes{withSecondClaim("stowage")}, want: "to a/fast"},
		"a lost source":        {changes: changes{lost}, want: "node a, which has the volume, is not ready"},
		"a bare pod":           {changes: changes{bare}, want: "nothing would recreate pod app"},
		"a bare pod, forced":   {spec: api.MoveSpec{Force: true}, changes: changes{bare}, want: "to b/default"},
		"one of a pair":        {changes: changes{withSecondClaim("stowage")}, want: "shares a pod with claim logs, and both must move"},
		"beside a host path":   {changes: changes{withSecondClaim("local-path")}, want: "volume pv-logs is out of the reach of node b"},
		"no failover while up": {spec: api.MoveSpec{FromStandby: true}, want: "a move without --from-standby loses nothing"},
		"no standby": {
			spec: api.MoveSpec{FromStandby: true}, changes: changes{lost}, want: "claim data has no standby",
		},
		"a host path must be imported": {class: "local-path", want: "bring it in first"},
		"an import":                    {class: "local-path", spec: imported, want: "to a/default"},
		"an import of our own":         {spec: imported, want: "neither a hostPath nor a local volume"},
		"an import to no class":        {class: "local-path", spec: api.MoveSpec{ToClass: "x"}, want: "class x does not exist"},
		"an import elsewhere":          {class: "local-path", spec: api.MoveSpec{ToClass: "stowage", ToNode: "b"}, want: "not on node b"},
		"an import where its pod is":   {class: "local-path", spec: imported, changes: changes{anywhere}, want: "to a/default"},
		"an import from nowhere":       {class: "local-path", spec: imported, changes: changes{anywhere, unused}, want: "name that node"},
		"a volume of another claim": {class: "local-path", spec: imported, want: "is not bound", changes: changes{func(c *cluster) {
			edit(c, get[*corev1.PersistentVolume](c, "pv-data"), func(v *corev1.PersistentVolume) { v.Spec.ClaimRef.UID = "another" })
		}}},
	} {
		t.Run(name, func(t *testing.T) {
			in := newCluster()
			in.addClaim("data", map[bool]string{true: "stowage", false: c.class}[c.class == ""])
			in.create(newPod("app", "a", "data"))
			for _, change := range c.changes {
				change(in)
			}
			in.ask("data", c.spec)
			w := in.world("data")
			transfer, err := w.Plan(w.Moves["data"])
			got := fmt.Sprint(err)
			if err == nil {
				got = "to " + transfer.Spec.ToNode + "/" + transfer.Spec.ToPool
			}
			if !strings.Contains(got, c.want) {
				t.Errorf("the plan is %q, want %q", got, c.want)
			}
		})
	}
}

func TestARollbackHoldsTheSwitch(t *testing.T) {
	m := newModel(t, 1, "stowage", "data")
	m.create(&api.VolumeRestore{ObjectMeta: named("data")})
	m.ask("data", api.MoveSpec{})
	m.runUntil("the move waited", func() bool {
		return strings.Contains(get[*api.VolumeMove](m.cluster, "data").Status.Message, "rollback")
	})
	m.remove(get[*api.VolumeRestore](m.cluster, "data"))
	m.runUntil("the move ended", m.quiet)
}

func TestACancelNeedsOnlyOneNode(t *testing.T) {
	for _, down := range []string{"a", "b"} {
		m := newModel(t, 1, "stowage", "data")
		m.ask("data", api.MoveSpec{ToNode: "b"})
		m.runUntil("the hand-over was ordered", func() bool {
			transfers := list[*api.VolumeTransfer](m.cluster)
			return len(transfers) > 0 && at(transfers[0], api.HandingOver)
		})
		m.power(down, false)
		m.cancel()
		m.runUntil("the move went", func() bool { return get[*api.VolumeMove](m.cluster, "data") == nil })
		if volume := get[*corev1.PersistentVolume](m.cluster, "pv-data"); handleOf(volume) != "/data" || policyOf(volume) == retain {
			t.Errorf("with node %s down, the volume is left as %+v", down, volume.Spec)
		}
	}
}

func TestANodeActsOnlyOnWhatTheVolumeConfirms(t *testing.T) {
	c := newCluster()
	c.addClaim("mine", "stowage")
	c.addClaim("theirs", "stowage")
	c.addClaim("host", "local-path")
	claim, mine := get[*corev1.PersistentVolumeClaim](c, "mine"), get[*corev1.PersistentVolume](c, "pv-mine")
	order := func(stage api.Stage, volume *corev1.PersistentVolume, targetPhase string) *api.VolumeTransfer {
		t := newTransfer("copy", claim, volume)
		t.Spec.Stage, t.Spec.FromNode, t.Status.Target = stage, "a", api.End{Key: "key", Phase: targetPhase}
		return t
	}
	theirs, host := get[*corev1.PersistentVolume](c, "pv-theirs"), get[*corev1.PersistentVolume](c, "pv-host")
	imported, _ := ImportCall(order(api.Copying, host, Waiting), claim, host, get[*corev1.Node](c, "a"))
	for what, call := range map[string]Call{
		"send another claim's volume":         SourceCall(order(api.Copying, theirs, Waiting), theirs),
		"give up a volume that its PV names":  SourceCall(order(api.HandingOver, mine, Waiting), mine),
		"delete a volume that its PV names":   SourceCall(order(api.Finishing, mine, Live), mine),
		"delete a volume with no live copy":   SourceCall(order(api.Finishing, mine, Waiting), nil),
		"read the directory of another claim": imported,
	} {
		if call != NoCall {
			t.Errorf("asked to %s, a node calls %s", what, call)
		}
	}
	if call := SourceCall(order(api.Copying, mine, Waiting), mine); call != Follow {
		t.Errorf("asked to send the claim's own volume, a node calls %q", call)
	}
	if call := SourceCall(order(api.Copying, mine, ""), mine); call != Introduce {
		t.Errorf("before the target has accepted its key, a node calls %q", call)
	}
}
