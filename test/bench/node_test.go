//go:build linux

package bench

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

var (
	nodeMode   = flag.String("node-driver-mode", "loop", "the mode of the driver under the node benchmark: loop or directory")
	nodeRounds = flag.Int("node-rounds", 3, "how often the node benchmark repeats each burst")
)

// BenchmarkNode compares the agent with the same driver calls made directly, on the same volumes.
func BenchmarkNode(b *testing.B) {
	const many, few, singles = 250, 25, 40
	n := newNodeBench(b, 2*many)
	ms := func(d time.Duration) string { return fmt.Sprintf("%.1f ms", d.Seconds()*1000) }
	mib := func(bytes int64) string { return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20)) }

	uncachePrograms(b)
	agent := n.startAgent()
	var direct, fromArrival, fromRequest []time.Duration
	for i := range singles {
		direct = append(direct, n.direct(i, 1))
		request, arrival := n.single(i)
		fromRequest, fromArrival = append(fromRequest, request), append(fromArrival, arrival)
	}
	must.Do(n, agent.Stop())
	report(b, "One pod with one volume, on a "+*nodeMode+" driver",
		fmt.Sprintf("medians of %d pods, one at a time, alternating with the direct "+
			"NodeStageVolume and NodePublishVolume of the same volume. "+
			"A pod has arrived when the API server answers its creation, "+
			"and is mounted when a client that was already waiting hears so.", singles),
		[]string{"from", "direct calls", "agent", "added", "ratio"},
		[][]string{
			{
				"the pod's arrival", ms(median(direct)), ms(median(fromArrival)), ms(median(fromArrival) - median(direct)),
				ratio(median(fromArrival), median(direct)),
			},
			{
				"the request to create it", ms(median(direct)), ms(median(fromRequest)), ms(median(fromRequest) - median(direct)),
				ratio(median(fromRequest), median(direct)),
			},
		})

	var rows [][]string
	for _, pods := range []int{few, many} {
		var direct, wall, cpu, serverCPU []time.Duration
		var memory, private int64
		for range *nodeRounds {
			direct = append(direct, n.direct(0, 2*pods))
			round := n.burst(pods)
			wall, cpu, serverCPU = append(wall, round.wall), append(cpu, round.cpu), append(serverCPU, round.serverCPU)
			memory, private = max(memory, round.memory), max(private, round.private)
		}
		each := func(samples []time.Duration) string { return ms(median(samples) / time.Duration(pods)) }
		b.Logf("%d pods: direct %v, agent %v", pods, direct, wall)
		rows = append(rows, []string{
			fmt.Sprint(pods), ms(median(direct)), ms(median(wall)), ratio(median(wall), median(direct)),
			each(wall), each(cpu), each(serverCPU), mib(private), mib(memory),
		})
	}
	report(b, "Pods with two volumes each, all at once, on a "+*nodeMode+" driver",
		fmt.Sprintf("medians of %d rounds, alternating with the direct calls for all volumes in parallel. "+
			"A fresh agent is paused while the pods are created, "+
			"and timed from when it resumes until every pod has its directory. CPU runs until every pod is Running. "+
			"Private memory is the anonymous RSS at that point; peak RSS also counts the pages of the binary. "+
			"Both are the highest of the rounds.", *nodeRounds),
		[]string{
			"pods", "direct calls", "agent", "ratio", "time a pod", "agent CPU a pod", "API server CPU a pod", "private memory", "peak RSS",
		}, rows)
}

type nodeBench struct {
	*testing.B
	cluster    *testcluster.Cluster
	dir, ns    string
	kubeconfig string
	driver     *csiclient.Driver
	capability *csi.VolumeCapability
}

const nodeBenchName = "bench"

func newNodeBench(b *testing.B, volumes int) *nodeBench {
	testenv.RequireRoot(b)
	n := &nodeBench{B: b, cluster: testcluster.Start(b, testcluster.Options{}), dir: b.TempDir()}
	n.ns = n.cluster.Namespace(b)
	n.kubeconfig = n.cluster.WriteKubeconfig(b, n.cluster.ConfigFor(b, "system:node:"+nodeBenchName, "system:nodes"))
	role := metav1.ObjectMeta{Name: "stowage-node"}
	for _, object := range []client.Object{
		&rbacv1.ClusterRole{ObjectMeta: role, Rules: []rbacv1.PolicyRule{{
			APIGroups: []string{"", storagev1.GroupName}, Verbs: []string{"get", "list", "watch"},
			Resources: []string{"persistentvolumeclaims", "persistentvolumes", "volumeattachments"},
		}}},
		&rbacv1.ClusterRoleBinding{
			ObjectMeta: role, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: role.Name},
			Subjects: []rbacv1.Subject{{Kind: "Group", Name: "system:nodes"}},
		},
		&storagev1.CSIDriver{
			ObjectMeta: metav1.ObjectMeta{Name: driver.Name}, Spec: storagev1.CSIDriverSpec{AttachRequired: ptr.To(false)},
		},
	} {
		must.Do(n, n.cluster.Client.Create(b.Context(), object))
	}

	store, socket := filepath.Join(n.dir, "store"), filepath.Join(n.dir, "csi.sock")
	b.Cleanup(func() { must.Do(n, driver.Release(store)) })
	testenv.Start(b, testenv.Binary(b), "driver", "--csi-address", socket, "--store",
		store, "--node-name", nodeBenchName, "--mode", *nodeMode, "--reserve=0")
	n.driver = must.Value(csiclient.Connect(b.Context(), socket, csiclient.Options{}))
	b.Cleanup(func() { must.Do(n, n.driver.Close()) })
	n.capability = must.Value(n.driver.NodeCapability(csiclient.Use{}))
	n.each(volumes, 8, n.provision)
	// A volume's first mount may format it, which neither side is to pay for.
	n.direct(0, volumes)
	return n
}

func (n *nodeBench) each(count, atOnce int, do func(i int) error) {
	n.Helper()
	var group errgroup.Group
	group.SetLimit(atOnce)
	for i := range count {
		group.Go(func() error { return do(i) })
	}
	must.Do(n, group.Wait())
}

func (n *nodeBench) volume(i int) string { return fmt.Sprint("volume-", i) }

func (n *nodeBench) provision(i int) error {
	ctx, name := n.Context(), n.volume(i)
	size := corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("16Mi")}
	modes := []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	_, err := n.driver.CreateVolume(ctx, &csi.CreateVolumeRequest{
		Name: name, CapacityRange: &csi.CapacityRange{RequiredBytes: size.Storage().Value()},
		VolumeCapabilities: []*csi.VolumeCapability{n.capability}, Parameters: map[string]string{"thin": "true"},
	})
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: n.ns, Name: name, Annotations: map[string]string{storagehelpers.AnnSelectedNode: nodeBenchName},
		},
		Spec: corev1.PersistentVolumeClaimSpec{
			VolumeName: name, AccessModes: modes, Resources: corev1.VolumeResourceRequirements{Requests: size},
		},
	}
	if err := errors.Join(err, n.cluster.Client.Create(ctx, claim)); err != nil {
		return err
	}
	claim.Status = corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound, Capacity: size}
	return errors.Join(n.cluster.Client.Status().Update(ctx, claim), n.cluster.Client.Create(ctx, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: size, AccessModes: modes, ClaimRef: &corev1.ObjectReference{Namespace: n.ns, Name: name, UID: claim.UID},
			NodeAffinity: pinnedTo(nodeBenchName),
			PersistentVolumeSource: corev1.PersistentVolumeSource{
				CSI: &corev1.CSIPersistentVolumeSource{Driver: driver.Name, VolumeHandle: name},
			},
		},
	}))
}

func pinnedTo(node string) *corev1.VolumeNodeAffinity { return testworld.Affinity(api.NodeKey, node) }

// direct times the staging and publishing of volumes in parallel, and then undoes it.
func (n *nodeBench) direct(first, count int) time.Duration {
	ctx := n.Context()
	paths := func(i int) (id, staging, target string) {
		id = n.volume(first + i)
		return id, filepath.Join(n.dir, "direct", id, "staging"), filepath.Join(n.dir, "direct", id, "target")
	}
	n.each(count, 1, func(i int) error {
		_, staging, _ := paths(i)
		return os.MkdirAll(staging, 0o700)
	})
	syscall.Sync()
	start := time.Now()
	n.each(count, count, func(i int) error {
		id, staging, target := paths(i)
		if _, err := n.driver.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{
			VolumeId: id, StagingTargetPath: staging, VolumeCapability: n.capability,
		}); err != nil {
			return err
		}
		_, err := n.driver.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{
			VolumeId: id, StagingTargetPath: staging, TargetPath: target, VolumeCapability: n.capability,
		})
		return err
	})
	took := time.Since(start)
	n.each(count, count, func(i int) error {
		id, staging, target := paths(i)
		_, unpublished := n.driver.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: target})
		_, unstaged := n.driver.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: id, StagingTargetPath: staging})
		return errors.Join(unpublished, unstaged)
	})
	return took
}

func (n *nodeBench) state() string { return filepath.Join(n.dir, "state") }

// startAgent returns once the agent has mounted a pod and released it, so its caches are full.
func (n *nodeBench) startAgent() *testenv.Process {
	agent := testenv.Start(n.B, testenv.Binary(n.B), "node", "--kubeconfig", n.kubeconfig, "--node-name", nodeBenchName,
		"--state-dir", n.state(), "--csi-address", filepath.Join(n.dir, "csi.sock"))
	n.single(0)
	return agent
}

func (n *nodeBench) createPod(name string, volumes ...int) error {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: n.ns, Name: name},
		Spec:       corev1.PodSpec{NodeName: nodeBenchName, Containers: []corev1.Container{{Name: "app", Image: "none"}}},
	}
	for _, i := range volumes {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: n.volume(i), VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: n.volume(i)},
		}})
		pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, corev1.VolumeMount{
			Name: n.volume(i), MountPath: "/" + n.volume(i),
		})
	}
	return n.cluster.Client.Create(n.Context(), pod)
}

func (n *nodeBench) deletePods() {
	must.Do(n, n.cluster.Client.DeleteAllOf(n.Context(), &corev1.Pod{}, client.InNamespace(n.ns), client.GracePeriodSeconds(0)))
	n.waitForEntries(filepath.Join(n.state(), "pods"), 0)
}

func (n *nodeBench) waitForEntries(directory string, count int) {
	for start := time.Now(); ; time.Sleep(5 * time.Millisecond) {
		if entries, _ := os.ReadDir(directory); len(entries) == count {
			return
		} else if time.Since(start) > testenv.Patience {
			n.Fatalf("%s has %d entries, want %d", directory, len(entries), count)
		}
	}
}

func (n *nodeBench) single(volume int) (fromRequest, fromArrival time.Duration) {
	ctx, cancel := context.WithTimeout(n.Context(), testenv.Patience)
	defer cancel()
	var waiter errgroup.Group
	var mounted time.Time
	waiter.Go(func() error {
		_, err := status.Wait(ctx, n.state(), n.ns, "single")
		mounted = time.Now()
		return err
	})
	syscall.Sync()
	requested := time.Now()
	must.Do(n, n.createPod("single", volume))
	arrived := time.Now()
	must.Do(n, waiter.Wait())
	n.deletePods()
	return mounted.Sub(requested), mounted.Sub(arrived)
}

type nodeRound struct {
	wall, cpu, serverCPU time.Duration
	memory, private      int64
}

func (n *nodeBench) burst(pods int) (round nodeRound) {
	agent := n.startAgent()
	must.Do(n, syscall.Kill(agent.Pid(), syscall.SIGSTOP))
	n.each(pods, 8, func(i int) error { return n.createPod(fmt.Sprint("pod-", i), 2*i, 2*i+1) })
	syscall.Sync()
	cpu, serverCPU, start := cpuTime(agent.Pid()), cpuTime(n.cluster.APIServerPid()), time.Now()
	must.Do(n, syscall.Kill(agent.Pid(), syscall.SIGCONT))
	n.waitForEntries(filepath.Join(n.state(), "volumes", n.ns), pods)
	round.wall = time.Since(start)
	testenv.Eventually(n.B, "every pod is Running", func() error {
		var pending corev1.PodList
		if err := n.cluster.Client.List(n.Context(), &pending, client.InNamespace(n.ns),
			client.MatchingFields{"status.phase": "Pending"}); err != nil || len(pending.Items) > 0 {
			return fmt.Errorf("%d are not: %w", len(pending.Items), err)
		}
		return nil
	})
	round.cpu, round.serverCPU = cpuTime(agent.Pid())-cpu, cpuTime(n.cluster.APIServerPid())-serverCPU
	round.private = int64(must.Value(must.Value(procfs.NewProc(agent.Pid())).NewStatus()).RssAnon)
	n.deletePods()
	round.memory = peakRSS(agent.Pid())
	must.Do(n, agent.Stop())
	return round
}
