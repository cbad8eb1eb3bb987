package explain

import (
	"context"
	"errors"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func holdUntil(release <-chan struct{}) func(context.Context, proto.Message) {
	return func(ctx context.Context, _ proto.Message) {
		select {
		case <-release:
		case <-ctx.Done():
		}
	}
}

var onNodeA = "nodeAffinity: " + affinity(corev1.LabelHostname, "@-a")

const (
	running         = `{"phase":"Running"}`
	ephemeralVolume = "volumes: [{name: v, ephemeral: {volumeClaimTemplate: {spec: " +
		"{storageClassName: '@', accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}}}]"
)

// attached gives a scene two nodes, and the claim "data" attached to the first for the pod "old".
func (s scene) attached() *faultdriver.Driver {
	driver := s.driver(faultdriver.Options{}, "")
	s.node("a", "csi.@")
	s.node("b", "csi.@")
	s.create(claim("data", ""), pod("old", "nodeName: '@-a'"))
	s.clear("")
	s.status("pod/old", running)
	return driver
}

var podStories = map[string]func(scene){
	"healthy": func(s scene) {
		s.attached()
		s.create(volume("@-spare", "storageClassName: '@-spare'"), pod("plain", "volumes: [{name: v, emptyDir: {}}]"))
		bound := s.field("pvc/data", "spec", "volumeName")
		for _, target := range []string{"", "pod/old", "pod/plain", "pvc/data", "pv/@-spare", "pv/" + bound} {
			result, err := Cluster(s.Context(), s.cluster.Config, s.query(target))
			must.Do(s, err)
			drawn := text(result)
			if len(result.Findings) > 0 || len(result.Unseen) > 0 ||
				target == "pod/old" && !strings.Contains(drawn, s.expand("attached to @-a")) {
				s.Errorf("%q gives\n%s", target, text(result))
			}
		}
	},
	"misspelt claim": func(s scene) {
		s.node("a")
		s.create(volume("@", ""), claim("data", ""), pod("web", misspeltClaim))
		s.cure(s.expect("pod/web", report.ClaimMissing, "did you mean data?"), "claimName data")
	},
	"node affinity against nodeName": func(s scene) {
		s.node("a")
		s.node("b")
		s.create(volume("@", onNodeA), claim("data", ""))
		// No kubelet confirms the deletion of this pod, as on a node that is down.
		s.create(pod("web", "nodeName: '@-b', terminationGracePeriodSeconds: 30"))
		s.cure(s.expect("pod/web", report.NodeAffinity, "but the pod is on @-b"), "no nodeName")
		s.await("pod/web", "@-a", "spec", "nodeName")
	},
	"node affinity against a selector": func(s scene) {
		s.node("a")
		s.node("b")
		s.create(class("@", byHand, late), volume("@", onNodeA), claim("data", ""),
			pod("web", "nodeSelector: {kubernetes.io/hostname: '@-b'}"))
		s.cure(s.expect("pod/web", report.NodeAffinity, "own node selector"), "no node selector")
	},
	"node affinity to a cordoned node": func(s scene) {
		s.node("a")
		s.patch("node/@-a", `{"spec":{"unschedulable":true}}`)
		s.create(volume("@", onNodeA), claim("data", ""))
		s.bound("data")
		s.create(pod("web", ""))
		s.cure(s.expect("pvc/data", report.NodeAffinity, "@-a is cordoned"), "take pods again")
		s.await("pod/web", "@-a", "spec", "nodeName")
	},
	"attached to another node": func(s scene) {
		s.attached()
		s.create(pod("web", "nodeName: '@-b'"))
		s.cure(s.expect("pod/web", report.AttachedElsewhere, "node @-a has it, for pod old"), "delete pod old")
	},
	"attached to a dead node": func(s scene) {
		s.attached()
		s.status("node/@-a", `{"conditions":[{"type":"Ready","status":"Unknown"}],"volumesInUse":["kubernetes.io/csi/csi.@^`+
			s.field("pv/"+s.field("pvc/data", "spec", "volumeName"), "spec", "csi", "volumeHandle")+`"]}`)
		s.delete("pod/old")
		s.create(pod("web", "nodeName: '@-b'"))
		s.cure(s.expect("pod/web", report.AttachedElsewhere, "not Ready", "corrupt"), "powered off")
	},
	"attaching fails": func(s scene) {
		denied := faultdriver.Fault{Code: codes.PermissionDenied, Message: "bad credentials"}
		heal := s.driver(faultdriver.Options{}, "").Inject("ControllerPublishVolume", denied)
		s.node("a", "csi.@")
		s.create(claim("data", ""), pod("web", ""))
		s.apply(s.expect("pod/web", report.NotAttached, "bad credentials"), "put right")
		heal()
		s.clear("")
	},
	"ReadWriteOncePod in use": func(s scene) {
		s.node("a")
		s.create(volume("@", "accessModes: [ReadWriteOncePod]"), claim("data", "accessModes: [ReadWriteOncePod]"),
			pod("old", "nodeName: '@-a'"))
		s.bound("data")
		s.create(pod("web", ""))
		s.cure(s.expect("pod/web", report.ReadWriteOncePodInUse, "pod @/old has it"), "delete pod old")
		s.await("pod/web", "@-a", "spec", "nodeName")
	},
	"ReadWriteOncePod in a rollout": func(s scene) {
		s.node("a")
		s.create(volume("@", "accessModes: [ReadWriteOncePod]"), claim("data", "accessModes: [ReadWriteOncePod]"))
		s.bound("data")
		s.create(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {selector: {matchLabels: {app: web}},
  template: {metadata: {labels: {app: web}}, spec: {` + podSpec("") + `}}}}`)
		testenv.Eventually(s, "the first pod", func() error {
			var pods corev1.PodList
			err := s.cluster.Client.List(s.Context(), &pods, client.InNamespace(s.name))
			if err != nil || len(pods.Items) == 0 || pods.Items[0].Spec.NodeName == "" {
				return errors.Join(err, errors.New("not scheduled"))
			}
			s.status("pod/"+pods.Items[0].Name, `{"phase":"Running","conditions":[{"type":"Ready","status":"True"}]}`)
			return nil
		})
		deployment := new(appsv1.Deployment)
		deployment.Namespace, deployment.Name = s.name, "web"
		patch := client.RawPatch(types.MergePatchType, []byte(`{"spec":{"template":{"metadata":{"labels":{"v":"2"}}}}}`))
		must.Do(s, s.cluster.Client.Patch(s.Context(), deployment, patch))
		s.cure(s.expect("", report.ReadWriteOncePodInUse), "have deployment/web stop its old pod")
	},
	"driver missing from the node": func(s scene) {
		s.create(`{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: 'csi.@'}, spec: {attachRequired: false}}`)
		s.node("a", "csi.@")
		s.node("b")
		s.create(volume("@", "csi: {driver: 'csi.@', volumeHandle: h}"), claim("data", ""), pod("web", "nodeName: '@-b'"))
		finding := s.expect("pod/web", report.DriverNotOnNode, "Node @-b cannot mount the volume: it is waiting for CSI driver csi.@")
		s.apply(finding, "run the node plugin")
		s.cure(finding, "nodeName @-a")
	},
	"block under volumeMounts": func(s scene) {
		s.node("a")
		s.create(volume("@", "volumeMode: Block"), claim("data", "volumeMode: Block"),
			pod("web", "initContainers: [{name: i, image: none, volumeMounts: [{name: v, mountPath: /v}]}]"))
		s.cure(s.expect("pod/web", report.WrongVolumeMode, "raw device"), "under volumeDevices")
	},
	"filesystem under volumeDevices": func(s scene) {
		s.node("a")
		s.create(volume("@", ""), claim("data", ""),
			pod("web", "containers: [{name: c, image: none, volumeDevices: [{name: v, devicePath: /v}]}]"))
		s.cure(s.expect("pod/web", report.WrongVolumeMode, "volumeMode Filesystem"), "under volumeMounts")
	},
	"ephemeral claim of another owner": func(s scene) {
		s.node("a")
		s.create(volume("@-0", ""), volume("@-1", ""), claim("web-v", ""), pod("web", ephemeralVolume))
		s.apply(s.expect("pod/web", report.EphemeralClaimNotOwned, "someone else's"), "another name")
		s.bound("web-2-v")
		s.bound("web-v")
		s.clear("")
	},
	"mounting fails": func(s scene) {
		s.node("a")
		s.create(volume("@", ""), claim("data", ""), pod("web", "nodeName: '@-a'"))
		// No kubelet runs here, so the story plays its part.
		s.create(`{apiVersion: v1, kind: Event, metadata: {name: e}, type: Warning, reason: FailedMount,
  message: 'MountVolume.NewMounter initialization failed for volume "@" : path does not exist',
  involvedObject: {kind: Pod, namespace: '@', name: web, uid: ` + s.field("pod/web", "metadata", "uid") + `}}`)
		s.apply(s.expect("pvc/data", report.MountFailed, "path does not exist", "→ volume       @"), "put right")
		s.status("pod/web", running)
		s.clear("")
	},
}
