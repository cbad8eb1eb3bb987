//go:build linux

package bench

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

// BenchmarkElsewhere shows what a node's agent and controller pay for the volumes of other nodes.
func BenchmarkElsewhere(b *testing.B) {
	const own, nodes = 10, 500
	foreign := scaled(50_000)
	n := newNodeBench(b, own)
	alone := n.footprints()

	claim, volume := &corev1.PersistentVolumeClaim{}, &corev1.PersistentVolume{}
	must.Do(b, n.cluster.Client.Get(b.Context(), client.ObjectKey{Namespace: n.ns, Name: n.volume(0)}, claim))
	must.Do(b, n.cluster.Client.Get(b.Context(), client.ObjectKey{Name: n.volume(0)}, volume))
	n.cluster.Seed(b, func(yield func(client.Object) bool) {
		for i := range foreign {
			c, v := clonePair(claim, volume, i)
			node := fmt.Sprint("node-", i%nodes)
			c.Annotations[storagehelpers.AnnSelectedNode], v.Spec.NodeAffinity = node, pinnedTo(node)
			_ = yield(c) && yield(v)
		}
	})
	crowded := n.footprints()

	var rows [][]string
	for _, part := range []string{"agent", "controller"} {
		was, is := alone[part], crowded[part]
		rows = append(rows,
			[]string{part + ": peak memory", figure(was.memory), figure(is.memory), ratio(is.memory, was.memory)},
			[]string{"  without the program's file", figure(was.data), figure(is.data), ratio(is.data, was.data)},
			[]string{"  CPU for the start", figure(was.cpu), figure(is.cpu), ratio(is.cpu, was.cpu)})
	}
	report(b, "A node among others",
		fmt.Sprintf("The node has %d volumes. The others are copies of its own for %d other nodes, stored straight in etcd. "+
			"Each part is started afresh, and measured once it has served a claim or a pod.", own, nodes),
		[]string{"", "alone", fmt.Sprint(foreign, " volumes elsewhere"), "ratio"}, rows)
}

type footprint struct {
	memory, data int64
	cpu          time.Duration
}

func (n *nodeBench) footprints() map[string]footprint {
	uncachePrograms(n.B)
	measure := func(p *testenv.Process) footprint {
		defer func() { must.Do(n, p.Stop()) }()
		return footprint{peakRSS(p.Pid()), peakData(p.Pid()), cpuTime(p.Pid())}
	}
	agent := measure(n.startAgent())
	controller := testenv.Start(n.B, testenv.Binary(n.B), "controller", "--kubeconfig", n.cluster.Kubeconfig, "--controllers=",
		"--leader-elect=false", "--node-name", nodeBenchName, "--csi-address", filepath.Join(n.dir, "csi.sock"), "--enable-capacity")
	n.awaitProvisioning()
	return map[string]footprint{"agent": agent, "controller": measure(controller)}
}

func (n *nodeBench) awaitProvisioning() {
	class := &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{GenerateName: "class-"}, Provisioner: driver.Name}
	must.Do(n, n.cluster.Client.Create(n.Context(), class))
	claim := testworld.Claim(n.ns, class.Name, class.Name)
	claim.Spec.Resources.Requests = testworld.Storage("16Mi")
	claim.Annotations = map[string]string{storagehelpers.AnnStorageProvisioner: driver.Name, storagehelpers.AnnSelectedNode: nodeBenchName}
	must.Do(n, n.cluster.Client.Create(n.Context(), claim))
	testenv.Eventually(n.B, "the claim has a volume", func() error {
		return n.cluster.Client.Get(n.Context(), client.ObjectKey{Name: "pvc-" + string(claim.UID)}, &corev1.PersistentVolume{})
	})
}
