package explain

import (
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
)

func annotated(object, annotations string) string {
	return strings.Replace(object, "metadata: {", "metadata: {annotations: {"+annotations+"}, ", 1)
}

const misspeltClaim = "volumes: [{name: v, persistentVolumeClaim: {claimName: dtaa}}]"

// laterFixStories apply the fixes that the story of each cause passes over.
var laterFixStories = map[string]func(scene){
	"a volume that holds the claim's UID outlives the claim's change": func(s scene) {
		s.create(claim("data", ""))
		s.create(volume("@", "volumeMode: Block, persistentVolumeReclaimPolicy: Delete, "+
			"claimRef: {namespace: '@', name: data, uid: "+s.field("pvc/data", "metadata", "uid")+"}"))
		s.cure(s.expect("pvc/data", report.NoVolumeFits, "has volume mode Block"), "volumeMode Block")
	},
	"a failed volume is taken by a smaller claim": func(s scene) {
		s.released("old", "persistentVolumeReclaimPolicy: Delete")
		s.await("pv/@", "Failed", "status", "phase")
		s.create(claim("data", "resources: {requests: {storage: 2Gi}}"))
		s.cure(s.expect("pvc/data", report.NoVolumeFits, "may already be gone"), "then reserve @")
		s.await("pv/@", "Retain", "spec", "persistentVolumeReclaimPolicy")
	},
	"a claim takes the volume's attributes class": func(s scene) {
		s.create(volume("@", "volumeAttributesClassName: gold, csi: {driver: 'csi.@', volumeHandle: h}"), claim("data", ""))
		s.cure(s.expect("pvc/data", report.NoVolumeFits), "volumeAttributesClassName gold")
	},
	"a class is misspelt in the old annotation": func(s scene) {
		s.create(volume("@", "storageClassName: '@-standard'"),
			annotated(claim("data", "storageClassName: null"), "volume.beta.kubernetes.io/storage-class: '@-standrad'"))
		s.cure(s.expect("pvc/data", report.ClassMissing), `storageClassName "@-standard"`)
	},
	"a throwaway pod binds a block claim": func(s scene) {
		s.node("a")
		s.create(class("@", byHand, late), volume("@", "volumeMode: Block"), claim("data", "volumeMode: Block"))
		s.cure(s.expect("pvc/data", report.WaitsForConsumer), "throwaway pod")
	},
	"the chosen node is gone": func(s scene) {
		s.node("a", "csi.@")
		s.create(class("@", "csi.@", late), annotated(claim("data", ""), "volume.kubernetes.io/selected-node: '@-gone'"), pod("web", ""))
		s.apply(s.expect("pvc/data", report.ProvisioningFailed, "node @-gone, which does not exist"), "choose again")
		s.await("pvc/data", "@-a", "metadata", "annotations", "volume.kubernetes.io/selected-node")
	},
	"a pod moves beside its volume": func(s scene) {
		s.attached()
		s.create(pod("web", "nodeName: '@-b'"))
		s.cure(s.expect("pod/web", report.AttachedElsewhere), "beside the volume")
	},
	"a volume's node is absent, then tainted, then ruled out": func(s scene) {
		s.node("b")
		s.create(volume("@", onNodeA), claim("data", ""))
		s.bound("data")
		s.create(pod("web", "affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: "+
			"{nodeSelectorTerms: [{matchExpressions: [{key: absent, operator: Exists}]}]}}}"))
		s.apply(s.expect("pod/web", report.NodeAffinity, "the cluster has none"), "bring that node back")
		s.node("a")
		s.patch("node/@-a", `{"spec":{"taints":[{"key":"repair","effect":"NoSchedule"}]}}`)
		s.apply(s.expect("pod/web", report.NodeAffinity, "own node selector or affinity"), "no node selector or affinity")
		s.apply(s.expect("pod/web", report.NodeAffinity, "the taint repair"), "clear the reason")
	},
	"the claim in an ephemeral volume's way is deleted": func(s scene) {
		s.driver(faultdriver.Options{}, "")
		s.node("a", "csi.@")
		s.create(claim("web-v", ""))
		s.bound("web-v")
		s.create(pod("web", ephemeralVolume))
		s.apply(s.expect("pod/web", report.EphemeralClaimNotOwned, "is destroyed"), "in the way")
		s.await("pod/web", "@-a", "spec", "nodeName")
		s.clear("")
	},
	"a disk that cannot be deleted is kept": func(s scene) {
		locked := faultdriver.Fault{Code: codes.FailedPrecondition, Message: "disk is locked"}
		s.driver(faultdriver.Options{}, "").Inject("DeleteVolume", locked)
		s.create(claim("data", ""))
		s.bound("data")
		s.delete("pvc/data")
		s.apply(s.expect("", report.ReclaimFailed, "disk is locked"), "keep the data")
		s.expect("", report.Released, "keeps the data")
	},
	"a finalizer goes and the data stays": func(s scene) {
		driver := s.driver(faultdriver.Options{}, "")
		s.create(claim("data", ""))
		s.bound("data")
		s.patch("pvc/data", `{"metadata":{"finalizers":["example.com/backup"]}}`)
		s.delete("pvc/data")
		finding := s.expect("pvc/data", report.Terminating, "waits for a controller to clean up (finalizer example.com/backup).")
		s.apply(finding, "keep the volume's data")
		if s.expect("", report.Released, "keeps the data"); len(driver.Disks()) != 1 {
			s.Error("the disk is gone")
		}
	},
	"a volume that was deleted by mistake keeps its disk": func(s scene) {
		driver := s.driver(faultdriver.Options{}, "")
		s.create(claim("data", ""))
		s.bound("data")
		volume := "pv/" + s.field("pvc/data", "spec", "volumeName")
		s.delete(volume)
		s.apply(s.expect("pvc/data", report.Terminating), "make the data safe")
		s.apply(s.expect("pvc/data", report.Terminating, "forgets where its data is"), "delete the claim")
		if s.await(volume, "not found"); len(driver.Disks()) != 1 {
			s.Error("the disk is gone")
		}
	},
	"pods stop so that a filesystem can grow": func(s scene) {
		s.driver(faultdriver.Options{NodeExpansion: true}, "")
		s.node("a", "csi.@")
		s.create(claim("data", ""), pod("one", "nodeName: '@-a'"), pod("two", "nodeName: '@-a'"))
		s.bound("data")
		s.patch("pvc/data", grow)
		s.apply(s.expect("pvc/data", report.ExpansionWaitsForNode), "delete pods one and two")
		s.expect("pvc/data", report.ExpansionWaitsForPod)
	},
	"a claim goes back to its attributes class": func(s scene) {
		s.driver(faultdriver.Options{}, "")
		s.create(`{apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: '@'},
  driverName: 'csi.@', parameters: {iops: '1'}}`,
			claim("data", "volumeAttributesClassName: '@'"))
		s.await("pvc/data", "@", "status", "currentVolumeAttributesClassName")
		s.patch("pvc/data", `{"spec":{"volumeAttributesClassName":"@-gold"}}`)
		finding := s.expect("pvc/data", report.ModificationStuck)
		s.apply(finding, "if it is missing")
		s.cure(finding, "go back")
	},
}
