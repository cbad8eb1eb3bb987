//go:build linux

package soak

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/driver"
	snapshotrules "github.com/stowage/stowage/internal/rules/snapshot"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

// world is a cluster with two replicas of the controller and two nodes.
type world struct {
	*testcluster.Cluster
	dir       string
	network   network
	nodes     map[string]*node
	processes []*process
	classes   []class
	counts    counts
	// owners has the UID of the claim that each disk was ever bound to.
	owners sync.Map
	// earlierDevices are the loop devices that the machine had to begin with.
	earlierDevices []string
}

type node struct {
	name, dir, store, stateDir string
	processes                  []*process
	// power is held for reading while a tenant uses a mount, so that a reboot does
	// not send its writes to the directory underneath.
	power sync.RWMutex
}

type class struct {
	name  string
	bytes int64
	block bool
	// growsMounted is false for ext4, whose growth needs a capability that root may lack.
	growsMounted bool
	parameters   map[string]string
}

func newWorld(t *testing.T) *world {
	testenv.Binary(t)
	w := &world{
		Cluster: testcluster.Start(t, testcluster.Options{}), dir: t.TempDir(), nodes: map[string]*node{},
		counts: counts{of: map[string]int{}},
	}
	w.earlierDevices = loopDevices()
	w.install(t)
	w.network.counts = &w.counts
	kubeconfig := "--kubeconfig=" + w.WriteKubeconfig(t, w.Proxy(t, w.network.carry))

	for i := range 2 {
		w.processes = append(w.processes, supervise(t, w, "controller", fmt.Sprint("replica ", i), "controller", kubeconfig,
			"--leader-elect-lease-duration=8s", "--leader-elect-renew-deadline=6s"))
	}
	for _, name := range []string{"node-a", "node-b"} {
		dir := filepath.Join(w.dir, name)
		n := &node{name: name, dir: dir, store: filepath.Join(dir, "store"), stateDir: filepath.Join(dir, "state")}
		t.Cleanup(func() { n.powerOff(t) })
		at := []string{"--node-name=" + name, "--csi-address=" + filepath.Join(dir, "csi.sock")}
		n.processes = []*process{
			supervise(t, w, "driver", name, append([]string{"driver", "--mode=loop", "--store=" + n.store, "--reserve=0"}, at...)...),
			supervise(t, w, "agent", name, append([]string{"node", kubeconfig, "--state-dir=" + n.stateDir}, at...)...),
			supervise(t, w, "driver's controller", name, append([]string{
				"controller", kubeconfig, "--controllers=", "--leader-elect=false", "--enable-capacity",
			}, at...)...),
		}
		w.nodes[name], w.processes = n, append(w.processes, n.processes...)
	}
	return w
}

// powerOff tries until it succeeds, because a filesystem tool may outlive its
// driver and hold a device.
func (n *node) powerOff(t *testing.T) {
	testenv.Eventually(t, n.name+" to lose its mounts", func() error { return testhost.PowerOff(n.dir, n.store) })
}

func (w *world) install(t *testing.T) {
	w.InstallDefinitions(t)
	must.Do(t, w.Client.Create(t.Context(), &storagev1.CSIDriver{
		ObjectMeta: metav1.ObjectMeta{Name: driver.Name},
		Spec:       storagev1.CSIDriverSpec{AttachRequired: ptr.To(false), PodInfoOnMount: ptr.To(true), StorageCapacity: ptr.To(true)},
	}))
	must.Do(t, w.Client.Create(t.Context(), &snapshotv1.VolumeSnapshotClass{
		ObjectMeta: metav1.ObjectMeta{Name: "default", Annotations: map[string]string{snapshotrules.DefaultClassAnnotation: "true"}},
		Driver:     driver.Name, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete,
	}))
	w.classes = []class{
		{name: "ext4", bytes: 32 << 20},
		{name: "thin", bytes: 32 << 20, parameters: map[string]string{"thin": "true"}},
		{name: "block", bytes: 16 << 20, block: true, growsMounted: true},
	}
	if _, err := exec.LookPath("mkfs.xfs"); err == nil {
		w.classes = append(w.classes, class{name: "xfs", bytes: 300 << 20, growsMounted: true,
			parameters: map[string]string{"thin": "true", "csi.storage.k8s.io/fstype": "xfs"}})
	} else {
		t.Log("leaving out xfs, because xfsprogs is not installed")
	}
	for _, c := range w.classes {
		must.Do(t, w.Client.Create(t.Context(), &storagev1.StorageClass{
			ObjectMeta:  metav1.ObjectMeta{Name: c.name},
			Provisioner: driver.Name, Parameters: c.parameters, AllowVolumeExpansion: ptr.To(true),
		}))
	}
}
