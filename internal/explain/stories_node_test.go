package explain

import (
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/usage"
)

const longAgo = `"2020-01-01T00:00:00Z"`

// warn plays the part of a kubelet or a driver, since none runs here.
func (s scene) warn(target, reason, message string) {
	s.Helper()
	object := s.object(target)
	s.create(fmt.Sprintf(`{apiVersion: v1, kind: Event, metadata: {generateName: e}, type: Warning, reason: %s, message: %q,
  involvedObject: {kind: %s, namespace: '@', name: '%s'}}`, reason, message, object.GetKind(), object.GetName()))
}

func (s scene) run(command string) string {
	s.Helper()
	output, err := s.shell(s.expand(command))
	if err != nil {
		s.Fatal(command, err, output)
	}
	return output
}

// measured has every node report a reading for the claim "data".
func (s scene) measured(reading usage.Reading) scene {
	proxied := *s.cluster
	proxied.Config = s.cluster.Proxy(s.T, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !strings.HasSuffix(r.URL.Path, usage.SummaryPath) {
				next.ServeHTTP(w, r)
				return
			}
			_ = json.NewEncoder(w).Encode(usage.Summarize(map[input.Key]usage.Reading{{Namespace: s.name, Name: "data"}: reading}))
		})
	})
	s.cluster = &proxied
	return s
}

// aPod returns the name of a workload's pod, once it has a node.
func (s scene) aPod() (target string) {
	s.Helper()
	s.awaitPod(func(pod *corev1.Pod) bool {
		target = "pod/" + pod.Name
		return true
	})
	return target
}

var nodeStories = map[string]func(scene){
	"a Deployment has one claim under two names": func(s scene) {
		s.node("a")
		readOnly := strings.Replace(twoClaims("data"), "data}}]", "data, readOnly: true}}]", 1)
		s.create(volume("@", ""), claim("data", ""), workload(input.KindDeployment, readOnly, ""))
		s.apply(s.expect("deployment/db", report.SameVolumeTwice), "one volume")
		s.awaitPod(func(pod *corev1.Pod) bool {
			want := []corev1.VolumeMount{{Name: "v", MountPath: "/v"}, {Name: "v", MountPath: "/w", ReadOnly: true}}
			return reflect.DeepEqual(pod.Spec.Containers[0].VolumeMounts[:2], want) && len(protection.ClaimsOf(pod)) == 1
		})
	},
	"another namespace fills the volume's node": func(s scene) {
		s.node("a")
		s.status("node/@-a", `{"allocatable":{"memory":"4Gi"}}`)
		other := s
		other.name = s.cluster.Namespace(s.T)
		other.create(pod("hog",
			"nodeName: "+s.name+"-a, volumes: [], containers: [{name: c, image: none, resources: {requests: {memory: 3Gi}}}]"))
		s.create(volume("@", onNodeA), claim("data", ""), workload(input.KindDaemonSet, wantsMemory("2Gi"), ""))
		s.apply(s.expect("daemonset/db", report.NodeLimit, "other pods request 3Gi of the node's 4Gi"), "a request of 1Gi")
		s.awaitPod(anyPod)
	},
	"a replica's node goes down": func(s scene) {
		s.driver(faultdriver.Options{}, "")
		s.node("a", "csi.@")
		s.create(database(""))
		s.awaitPod(anyPod)
		s.status("node/@-a", `{"conditions":[{"type":"Ready","status":"Unknown"}]}`)
		s.apply(s.expect("node/@-a", report.NodeDown, "is not Ready"), "powered off")
		s.expect("statefulset/db", report.NodeDown, "check that kube-controller-manager")
		s.delete("node/@-a")
		s.node("b", "csi.@")
		s.apply(s.expect("statefulset/db", report.NodeDown, "no longer exists"), "without waiting")
		s.await("pod/db-0", "@-b", "spec", "nodeName")
	},
	"a Job's pod waits for its files' owners": func(s scene) {
		s.node("a")
		s.create(volume("@", ""), claim("data", ""), workload(input.KindJob, "securityContext: {fsGroup: 7}", ""))
		s.status(s.aPod(), `{"startTime":`+longAgo+`}`)
		s.apply(s.expect("job/db", report.PodNotStarting, "Delete job/db", "OnRootMismatch"), "kubelet's log")
	},
	"a StatefulSet's pod waits for its files' owners": func(s scene) {
		s.node("a")
		s.create(volume("@", ""), claim("data", ""), workload(input.KindStatefulSet, "securityContext: {fsGroup: 7}", ""))
		s.warn(s.aPod(), "VolumePermissionChangeInProgress", "processed 5 files")
		s.apply(s.expect("statefulset/db", report.ChangingOwnership), "OnRootMismatch")
		s.awaitPod(func(pod *corev1.Pod) bool { return pod.Spec.SecurityContext.FSGroupChangePolicy != nil })
	},
	"a running volume is measured, or said not to be": func(s scene) {
		s.attached()
		drawn := func(s scene) string { return text(must.Get(s.poll("pvc/data"))(s)) }
		roomy := usage.Reading{Bytes: amount.Fill{Total: 1 << 30, Used: 1, Available: 1 << 29}}
		sound := roomy
		sound.HealthKnown = true
		for want, got := range map[string]string{
			"node @-a gave no statistics": drawn(s), "reports no health": drawn(s.measured(roomy)), "✓": drawn(s.measured(sound)),
		} {
			if !strings.Contains(got, s.expand(want)) || strings.Contains(got, "✓") != (want == "✓") {
				s.Errorf("want %q in\n%s", want, got)
			}
		}

		noInodes := usage.Reading{Bytes: roomy.Bytes, Inodes: amount.Fill{Total: 64, Used: 64}}
		s.measured(noInodes).expect("pod/old", report.OutOfInodes, "64 of 64", "xfs")
		s.measured(usage.Reading{Bytes: amount.Fill{Total: 1 << 40, Used: 1 << 40}}).expect("", report.VolumeFull, "would not help")
		s.warn("pvc/data", "AutoGrowAtLimit", "at its ceiling")
		s.expect("", report.AutoGrowStopped)
		s.apply(s.measured(usage.Reading{Bytes: amount.Fill{Total: 1 << 30, Used: 1 << 30}}).expect("", report.VolumeFull,
			"at its ceiling"), "grow")
		s.await("pvc/data", "2Gi", "status", "capacity", "storage")

		s.warn("pvc/data", "FilesystemErrors", "3 errors")
		s.expect("", report.VolumeUnhealthy, "3 errors")
		s.measured(sound).clear("")
		s.status("pod/old", `{"containerStatuses":[{"name":"c","image":"none","imageID":"","ready":false,"restartCount":1,`+
			`"lastState":{"terminated":{"exitCode":1,"message":"mkdir /v/db: permission denied"}}}]}`)
		s.measured(sound).expect("", report.PermissionDenied, "fsGroup")
		sound.Problems = []usage.Problem{{Reason: "FailedUnmount", Message: "held by process 7"}}
		s.apply(s.measured(sound).expect("", report.UnmountHeld, "process 7"), "end the process")
	},
}
