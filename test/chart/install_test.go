//go:build linux

package chart

import (
	"os"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"golang.org/x/sys/unix"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/localcluster"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

// The steps follow docs/install.md, and each builds on those before it.
func TestFromInstallationToTheWayBack(t *testing.T) {
	t.Parallel()
	// The default reserve would leave nothing of a disk that is four fifths full.
	values := "driver.reserve=1%,agents={" + strings.Join(nodes, ",") + "}"
	if os.Geteuid() == 0 {
		testenv.RequireRoot(t)
		// As on a node of kind. With MS_BIND this changes only the mount of the tests' own namespace.
		must.Do(t, unix.Mount("", "/sys", "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
	} else {
		values += ",driver.mode=directory"
	}
	s := newSite(t)
	s.StartScheduler(t)
	startStockControllers := func() *testenv.Process {
		return s.StartControllerManager(t, "--controllers=statefulset-controller,clusterrole-aggregation-controller,"+
			strings.Join(localcluster.VolumeControllers, ","))
	}
	stock := startStockControllers()
	step := func(name string, run func(*testing.T)) {
		if !t.Run(name, run) {
			t.FailNow()
		}
	}

	var kept *workload
	var snapshot *snapshotv1.VolumeSnapshot
	step("the driver serves claims beside the stock controllers", func(t *testing.T) {
		s.helm(t, "install", "stowage", chartDir, "--create-namespace", "--set="+values)
		s.startAgents(t)
		for _, node := range nodes {
			s.await(t, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}, "register", func() bool { return true })
		}
		s.startPods(t)
		kept = s.deploy(t, testhost.Claim(s.Namespace(t), "kept", "stowage", size))
		kept.write(t, "precious")
		s.exerciseVolume(t)
	})
	step("snapshots work beside the stock controllers", func(t *testing.T) {
		s.upgrade(t, "snapshots.enabled=true,"+s.prepareBackups(t))
		s.exerciseSnapshot(t, kept)
		s.exerciseGroup(t, kept)
		snapshot = s.snapshot(t, "kept", kept)
	})
	step("a backup is restored on the other node", func(t *testing.T) { s.exerciseBackup(t, kept) })
	step("copies draw their pods to the source's node", func(t *testing.T) {
		s.exerciseStatefulSet(t, kept, snapshot)
		s.exerciseStrandedPod(t, kept)
	})
	step("claims are restored beside the stock controllers", func(t *testing.T) {
		s.exerciseRollback(t)
		s.exerciseKeptVolume(t)
	})
	step("a volume is moved beside the stock controllers", s.exerciseMove)
	step("a node's credentials are confined to that node", func(t *testing.T) { s.checkConfinement(t, kept, snapshot) })
	step("Stowage's controllers take over", func(t *testing.T) {
		stock.Kill()
		s.upgrade(t, "controller.enabled=true,controller.recycle=true,monitoring.enabled=true")
		s.exerciseVolume(t)
		s.exerciseSnapshot(t, kept)
		s.exerciseEphemeralClaim(t)
		s.exerciseAttachment(t)
		s.exerciseRecycling(t)
		s.exerciseAttributesClass(t)
	})
	step("alerts and the dashboard use metrics that exist", func(t *testing.T) {
		s.wishStandby(t, kept.claim)
		s.checkMonitoring(t)
	})
	step("the standby takes over from the leader", s.checkFailover)
	step("the stock controllers take back", func(t *testing.T) {
		s.upgrade(t, "controller.enabled=false")
		startStockControllers()
		s.restart(t, kept)
		kept.require(t, "precious")
		s.discard(t, s.deploy(t, testhost.Claim(s.Namespace(t), "data", "stowage", size)))
	})
	step("uninstalling keeps volumes and snapshots", func(t *testing.T) {
		s.stopPods(t)
		s.helm(t, "uninstall", "stowage")
		s.await(t, snapshot, "stay", func() bool { return snapshot.DeletionTimestamp == nil })
		s.await(t, kept.claim, "stay", func() bool { return kept.claim.Status.Phase == corev1.ClaimBound })
		kept.require(t, "precious")
	})
}

func (s *site) checkFailover(t *testing.T) {
	if len(s.replicas) != 2 {
		t.Fatalf("there are %d replicas, want 2", len(s.replicas))
	}
	lease := &coordinationv1.Lease{}
	must.Do(t, s.Client.Get(t.Context(), client.ObjectKey{Namespace: namespace, Name: "stowage-controller"}, lease))
	first := ptr.Deref(lease.Spec.HolderIdentity, "")
	var leaders []int
	for i, replica := range s.replicas {
		if s.scrape(t, replica)["leader_election_master_status"].GetMetric()[0].GetGauge().GetValue() == 1 {
			leaders = append(leaders, i)
		}
	}
	if len(leaders) != 1 {
		t.Fatalf("the replicas %v lead, want one", leaders)
	}
	s.replicas[leaders[0]].stop(t)
	s.await(t, lease, "change hands", func() bool {
		holder := ptr.Deref(lease.Spec.HolderIdentity, "")
		return holder != "" && holder != first
	})
	s.discard(t, s.deploy(t, testhost.Claim(s.Namespace(t), "data", "stowage", size)))
}
