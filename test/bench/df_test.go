//go:build linux

package bench

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

// BenchmarkDf times df beside kubectl merely fetching the objects. The kubelets are played in front of the API server.
func BenchmarkDf(b *testing.B) {
	const claims, nodes, runs, kubeletTakes = 5_000, 100, 3, 100 * time.Millisecond
	cluster := testcluster.Start(b, testcluster.Options{})
	namespace := cluster.Namespace(b)
	summaries := map[string]*statsapi.Summary{}
	cluster.Seed(b, func(yield func(client.Object) bool) {
		for i := range claims {
			name, node := fmt.Sprint("data-", i), fmt.Sprint("node-", i%nodes)
			claim, volume := testworld.Claim(namespace, name, "disks"), testworld.Volume(name, "disks")
			claim.Spec.VolumeName = name
			claim.Status = corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound, Capacity: volume.Spec.Capacity}
			volume.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "disks.example.com", VolumeHandle: name}
			volume.Spec.ClaimRef, volume.Status.Phase = &corev1.ObjectReference{Namespace: namespace, Name: name}, corev1.VolumeBound
			pod := testworld.Pod(namespace, name, node, testworld.Using(name))
			pod.Status.Phase = corev1.PodRunning
			if summaries[node] == nil {
				summaries[node] = &statsapi.Summary{}
			}
			summaries[node].Pods = append(summaries[node].Pods, podStatistics(namespace, name, uint64(i)<<17))
			if !yield(claim) || !yield(volume) || !yield(pod) {
				return
			}
		}
	})
	answers := map[string][]byte{}
	for node, summary := range summaries {
		answers["/api/v1/nodes/"+node+"/proxy/stats/summary"] = must.Get(json.MarshalIndent(summary, "", " "))(b)
	}
	var oneSilent atomic.Bool
	kubeconfig := cluster.WriteKubeconfig(b, cluster.Proxy(b, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch answer := answers[r.URL.Path]; {
			case answer == nil:
				next.ServeHTTP(w, r)
			case oneSilent.Load() && strings.Contains(r.URL.Path, "/node-7/"):
				<-r.Context().Done()
			default:
				time.Sleep(kubeletTakes)
				_, _ = w.Write(answer)
			}
		})
	}))

	var rows [][]string
	var peer time.Duration
	for _, c := range []struct {
		name, program string
		args          []string
		silent        bool
		bars          int
	}{
		{"kubectl get pvc,pv,pods", testenv.Program(b, "kubectl"), []string{"get", "pvc,pv,pods"}, false, 0},
		{"stowage df", testenv.Binary(b), []string{"df"}, false, claims},
		{"stowage df, one node silent", testenv.Binary(b), []string{"df"}, true, claims - claims/nodes},
	} {
		oneSilent.Store(c.silent)
		var times, cpu []time.Duration
		for range runs {
			// The proxy needs no token, but without one both programs ask for a password.
			cmd := exec.Command(c.program,
				append(c.args, "-A", "--kubeconfig", kubeconfig, "--token=unused", "--cache-dir", b.TempDir())...)
			start := time.Now()
			output, err := cmd.CombinedOutput()
			times = append(times, time.Since(start))
			text := string(output)
			if err != nil || strings.Count(text, "░  ") != c.bars || strings.Contains(text, "node node-7 gave no") != c.silent {
				b.Fatalf("%s: %v\n%s", c.name, err, text[max(0, len(text)-2000):])
			}
			cpu = append(cpu, cmd.ProcessState.UserTime()+cmd.ProcessState.SystemTime())
		}
		if peer == 0 {
			peer = median(times)
		}
		rows = append(rows, []string{
			c.name, median(times).Round(10 * time.Millisecond).String(), ratio(median(times), peer),
			median(cpu).Round(10 * time.Millisecond).String(),
		})
	}
	report(b, fmt.Sprintf("Listing %d claims, each with a volume and a pod, on %d nodes", claims, nodes),
		fmt.Sprintf("each program from start to exit, through a proxy that answers for each kubelet with %d KB after %s; "+
			"median of %d runs.",
			len(answers["/api/v1/nodes/node-0/proxy/stats/summary"])/1000, kubeletTakes, runs),
		[]string{"COMMAND", "TIME", "TO KUBECTL", "OWN CPU"}, rows)
}

// podStatistics has the other figures of a pod too, which a reader must get past.
func podStatistics(namespace, name string, used uint64) statsapi.PodStats {
	now, n := metav1.Now(), new(uint64(1<<30))
	fs := statsapi.FsStats{
		Time: now, CapacityBytes: n, UsedBytes: &used, AvailableBytes: new(*n - used),
		Inodes: n, InodesFree: n, InodesUsed: new(uint64(12)),
	}
	cpu := &statsapi.CPUStats{Time: now, UsageNanoCores: n, UsageCoreNanoSeconds: n}
	memory := &statsapi.MemoryStats{Time: now, UsageBytes: n, WorkingSetBytes: n, RSSBytes: n, PageFaults: n, MajorPageFaults: n}
	network := statsapi.InterfaceStats{Name: "eth0", RxBytes: n, RxErrors: n, TxBytes: n, TxErrors: n}
	return statsapi.PodStats{
		PodRef: statsapi.PodReference{Namespace: namespace, Name: name}, StartTime: now, CPU: cpu, Memory: memory, EphemeralStorage: &fs,
		Containers: []statsapi.ContainerStats{{Name: "app", StartTime: now, CPU: cpu, Memory: memory, Rootfs: &fs, Logs: &fs}},
		Network:    &statsapi.NetworkStats{Time: now, InterfaceStats: network, Interfaces: []statsapi.InterfaceStats{network}},
		VolumeStats: []statsapi.VolumeStats{
			{Name: "token", FsStats: fs}, {Name: "data", FsStats: fs, PVCRef: &statsapi.PVCReference{Namespace: namespace, Name: name}},
		},
	}
}
