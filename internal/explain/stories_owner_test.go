package explain

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// workload is the object "db" of a kind, whose pods have the given fields.
func workload(kind, spec, fields string) string {
	group, selector := "apps", "selector: {matchLabels: {app: db}}, "
	if kind == input.KindJob {
		group, selector, spec = "batch", "", spec+", restartPolicy: Never"
	}
	return fmt.Sprintf(`{apiVersion: %s/v1, kind: %s, metadata: {name: db},
  spec: {%stemplate: {metadata: {labels: {app: db}}, spec: {%s}}, %s}}`, group, kind, selector, podSpec(spec), fields)
}

// database is a StatefulSet with the claim v-db-0.
func database(claimSpec string) string {
	return workload(input.KindStatefulSet, "volumes: []", "volumeClaimTemplates: ["+claim("v", claimSpec)+"]")
}

func (s scene) noCommands(finding *report.Finding) {
	s.Helper()
	for _, fix := range finding.Fixes {
		if fix.Command != "" {
			s.Errorf("%q has the command %s", fix.Description, fix.Command)
		}
	}
}

// awaitPod waits for a scheduled pod that passes a test.
func (s scene) awaitPod(passes func(*corev1.Pod) bool) {
	s.Helper()
	testenv.Eventually(s, "a pod", func() error {
		var pods corev1.PodList
		if err := s.cluster.Client.List(s.Context(), &pods, client.InNamespace(s.name)); err != nil {
			return err
		}
		for _, pod := range pods.Items {
			if pod.Spec.NodeName != "" && passes(&pod) {
				return nil
			}
		}
		return fmt.Errorf("none of %d pods is right", len(pods.Items))
	})
}

func anyPod(*corev1.Pod) bool { return true }

// ownerStories apply fixes to objects that a controller would create again. Those
// whose data matters are played on real volumes, in test/e2e.
func ownerStories() map[string]func(scene) {
	stories := map[string]func(scene){
		"a Job's template cannot be edited": func(s scene) {
			s.create(claim("data", ""), workload(input.KindJob, misspeltClaim, ""))
			s.noCommands(s.expect("", report.ClaimMissing, "Delete job/db"))
		},
		"a StatefulSet's class is misspelt, and the fix is run again too late": func(s scene) {
			s.node("a")
			s.create(class("@-standard", byHand, ""), volume("@", "storageClassName: '@-standard'"),
				database("storageClassName: '@-standrad'"))
			s.await("pvc/v-db-0", "Pending", "status", "phase")
			finding := s.expect("statefulset/db", report.ClassMissing, "correct the template")
			s.apply(finding, "correct the template")
			s.bound("v-db-0")
			s.awaitPod(anyPod)

			state := s.expand("kubectl get -n @ statefulset/db pvc/v-db-0 -o jsonpath={..uid}")
			before, _ := s.shell(state)
			output, err := s.shell(finding.Fixes[0].Command)
			if after, _ := s.shell(state); err == nil || after != before {
				s.Errorf("a stale fix went through: %s", output)
			}
		},
		"a replica gets its earlier volume while it waits for a provisioner": func(s scene) {
			s.node("a")
			s.released("v-db-0", "")
			s.await("pv/@", "Released", "status", "phase")
			s.create(class("@", "csi.@", ""), database(""))
			s.await("pvc/v-db-0", "csi.@", "metadata", "annotations", "volume.kubernetes.io/storage-provisioner")
			s.apply(s.expect("pvc/v-db-0", report.ClaimReplaced), "the data of @ again")
			s.await("pvc/v-db-0", "@", "spec", "volumeName")
			s.clear("")
		},
		"a deleted volume under a StatefulSet has no command that ends the claim": func(s scene) {
			s.node("a")
			s.create(volume("@", ""), database(""))
			s.awaitPod(anyPod)
			s.delete("pv/@")
			s.noCommands(s.expect("pvc/v-db-0", report.Terminating, "StatefulSet db then starts over"))
		},
		"a DaemonSet's pod cannot follow its volume": func(s scene) {
			s.node("a")
			s.node("b")
			s.create(volume("@", onNodeA), claim("data", ""), workload(input.KindDaemonSet, "", ""))
			s.noCommands(s.expect("", report.NodeAffinity, "tied to its own node"))
		},
	}
	for _, kind := range []string{input.KindDeployment, input.KindStatefulSet, input.KindDaemonSet} {
		stories["block under volumeMounts of a "+kind] = func(s scene) {
			s.node("a")
			s.create(volume("@", "volumeMode: Block"), claim("data", "volumeMode: Block"), workload(kind, "", ""))
			s.apply(s.expect("", report.WrongVolumeMode), "under volumeDevices")
			s.awaitPod(func(pod *corev1.Pod) bool { return len(pod.Spec.Containers[0].VolumeDevices) == 1 })
		}
		stories["nodeName in a "+kind] = func(s scene) {
			s.node("a")
			s.create(class("@", byHand, late), volume("@", ""), claim("data", ""), workload(kind, "nodeName: '@-a'", ""))
			s.apply(s.expect("", report.SchedulerBypassed), "a nodeSelector for @-a")
			s.bound("data")
		}
		stories["expansion of a volume in use by a "+kind] = func(s scene) {
			s.driver(faultdriver.Options{OfflineExpansion: true}, "")
			s.node("a", "csi.@")
			s.create(claim("data", ""), workload(kind, "", ""))
			s.awaitPod(anyPod)
			s.clear("")
			s.patch("pvc/data", grow)
			finding := s.expect("pvc/data", report.ExpansionInUse)
			old := s.field("pod/"+finding.Chain[0].Name, "metadata", "uid")
			s.apply(finding, "until the volume has grown")
			if size := s.field("pv/"+s.field("pvc/data", "spec", "volumeName"), "spec", "capacity", "storage"); size != "3Gi" {
				s.Errorf("the volume has %s", size)
			}
			s.awaitPod(func(pod *corev1.Pod) bool { return string(pod.UID) != old })
		}
	}
	stories["a StatefulSet's selector rules out its volume"] = func(s scene) {
		s.node("a")
		s.node("b")
		elsewhere := strings.Replace(database(""), "nodeSelector: {scene: '@'}", "nodeSelector: {kubernetes.io/hostname: '@-b'}", 1)
		s.create(volume("@", onNodeA), elsewhere)
		s.apply(s.expect("", report.NodeAffinity, "own node selector"), "no node selector")
		s.await("pod/db-0", "@-a", "spec", "nodeName")
	}
	return stories
}
