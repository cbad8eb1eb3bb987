package explain

import (
	"fmt"

	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
)

const (
	fromSnapshot = "dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: %s}"
	grow         = `{"spec":{"resources":{"requests":{"storage":"3Gi"}}}}`
)

var provisioningStories = map[string]func(scene){
	"provisioner that nothing runs": func(s scene) {
		s.node("a")
		s.create(class("@", "csi.@", ""), claim("data", ""))
		s.apply(s.expect("pvc/data", report.ProvisionerAbsent, "Nothing seems to run provisioner csi.@"), "install csi.@")
		s.serve(faultdriver.Start(s, faultdriver.Options{Name: s.expand("csi.@")}))
		s.bound("data")
		s.clear("")
	},
	"provisioner that is slow, then fails": func(s scene) {
		driver := s.driver(faultdriver.Options{}, "")
		s.node("a", "csi.@")
		fault, release := faultdriver.Fault{Code: codes.InvalidArgument, Message: "no such pool"}, make(chan struct{})
		fault.Hook = holdUntil(release)
		heal := driver.Inject("CreateVolume", fault)
		s.create(claim("data", ""))
		s.expect("pvc/data", report.WaitsForProvisioner, "has begun to create the volume")
		close(release)
		s.apply(s.expect("pvc/data", report.ProvisioningFailed, "no such pool"), "put right")
		heal()
		s.bound("data")
		s.clear("")
	},
	"provisioner with no room": func(s scene) {
		full := faultdriver.Fault{Code: codes.ResourceExhausted, Message: "pool is full"}
		heal := s.driver(faultdriver.Options{}, "").Inject("CreateVolume", full)
		s.create(claim("data", ""))
		s.expect("pvc/data", report.NoCapacity, "pool is full")
		heal()
		s.bound("data")
		s.clear("")
	},
	"selector on a provisioned claim": func(s scene) {
		s.driver(faultdriver.Options{}, "")
		s.create(claim("data", "selector: {matchLabels: {a: b}}"))
		s.cure(s.expect("pvc/data", report.ProvisioningFailed, "spec.selector"), "no selector")
	},
	"no node has capacity": func(s scene) {
		s.create(`{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: 'csi.@'},
  spec: {storageCapacity: true, attachRequired: false}}`,
			`{apiVersion: storage.k8s.io/v1, kind: CSIStorageCapacity, metadata: {name: c},
  storageClassName: '@', capacity: 600Mi, nodeTopology: {matchLabels: {scene: '@'}}}`)
		s.driver(faultdriver.Options{}, late)
		s.node("a", "csi.@")
		s.create(claim("data", ""), pod("web", ""))
		finding := s.expect("pod/web", report.NoCapacity, "600Mi, on @-a")
		s.apply(finding, "free or add storage")
		s.cure(finding, "a request of 600Mi")
	},
	"waiting for a consumer": func(s scene) {
		s.node("a")
		s.create(class("@", byHand, late), volume("@", ""), claim("data", ""))
		s.cure(s.expect("pvc/data", report.WaitsForConsumer, "no pod uses this one"), "throwaway pod")
	},
	"waiting for the scheduler": func(s scene) {
		s.driver(faultdriver.Options{}, late)
		s.create(claim("data", ""), pod("web", ""))
		s.apply(s.expect("pvc/data", report.WaitsForScheduler, "the scheduler says: "), "clear what keeps")
		s.node("a", "csi.@")
		s.bound("data")
		s.clear("")
	},
	"nodeName, with a provisioner": func(s scene) {
		s.driver(faultdriver.Options{}, late)
		s.node("a", "csi.@")
		s.create(claim("data", ""), pod("web", "nodeName: '@-a'"))
		s.cure(s.expect("pod/web", report.SchedulerBypassed, "waits for ever"), "choose node @-a")
	},
	"nodeName, with a local volume": func(s scene) {
		s.node("a")
		s.create(class("@", byHand, late), volume("@", ""), claim("data", ""), pod("web", "nodeName: '@-a'"))
		s.await("pv/@", "Available", "status", "phase")
		s.cure(s.expect("pvc/data", report.SchedulerBypassed), "reserve @")
	},
	"nodeName, replaced by a selector": func(s scene) {
		s.node("a")
		s.create(class("@", byHand, late), volume("@", ""), claim("data", ""), pod("web", "nodeName: '@-a'"))
		s.cure(s.expect("pvc/data", report.SchedulerBypassed), "a nodeSelector for @-a")
	},
	"snapshot that is not ready": func(s scene) {
		driver := s.driver(faultdriver.Options{}, "")
		driver.SetSnapshotsReady(false)
		s.create(claim("origin", "resources: {requests: {storage: 2Gi}}"),
			`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotClass, metadata: {name: '@'},
  driver: 'csi.@', deletionPolicy: Delete}`)
		s.bound("origin")
		s.create(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: nightly},
  spec: {source: {persistentVolumeClaimName: origin}}}`,
			claim("data", fmt.Sprintf(fromSnapshot, "nigthly")))
		s.apply(s.expect("pvc/data", report.SourceUnusable, "did you mean nightly?"), "the source nightly")
		s.apply(s.expect("pvc/data", report.SnapshotNotReady, "no default VolumeSnapshotClass"), "volumeSnapshotClassName @")
		s.expect("volumesnapshot/nightly", report.SnapshotNotReady, "has not reported the snapshot ready")
		driver.SetSnapshotsReady(true)
		s.cure(s.expect("pvc/data", report.SourceUnusable, "less than the 2Gi"), "a request of 2Gi")
	},
	"clone that is misspelt, then too small": func(s scene) {
		s.driver(faultdriver.Options{}, "")
		s.create(claim("origin", "resources: {requests: {storage: 2Gi}}"),
			claim("data", "dataSource: {kind: PersistentVolumeClaim, name: orgin}"))
		s.apply(s.expect("pvc/data", report.SourceUnusable, "did you mean origin?"), "the source origin")
		s.cure(s.expect("pvc/data", report.SourceUnusable, "less than the 2Gi"), "a request of 2Gi")
	},
}

var lifecycleStories = map[string]func(scene){
	"terminating claim that a pod holds": func(s scene) {
		driver := s.driver(faultdriver.Options{}, "")
		s.node("a", "csi.@")
		s.create(claim("data", ""), pod("web", "nodeName: '@-a'"))
		s.bound("data")
		s.delete("pvc/data")
		finding := s.expect("pvc/data", report.Terminating, "pod web to be deleted (finalizer kubernetes.io/pvc-protection)",
			"is destroyed")
		s.apply(finding, "keep the volume's data")
		s.await("pvc/data", "not found")
		s.expect("", report.Released)
		if len(driver.Disks()) != 1 {
			s.Error("the disk is gone")
		}
	},
	"terminating claim that a finalizer holds": func(s scene) {
		s.create(claim("data", ""))
		s.patch("pvc/data", `{"metadata":{"finalizers":["example.com/backup"]}}`)
		s.await("pvc/data", "Pending", "status", "phase")
		s.delete("pvc/data")
		s.apply(s.expect("pvc/data", report.Terminating, "finalizer example.com/backup"), "remove the finalizer")
		s.clear("")
	},
	"terminating volume that is bound": func(s scene) {
		s.create(volume("@", ""), claim("data", ""))
		s.bound("data")
		s.delete("pv/@")
		s.apply(s.expect("pvc/data", report.Terminating, "claim @/data to be deleted"), "delete the claim")
		s.clear("")
	},
	"disk that cannot be deleted": func(s scene) {
		locked := faultdriver.Fault{Code: codes.FailedPrecondition, Message: "disk is locked"}
		heal := s.driver(faultdriver.Options{}, "").Inject("DeleteVolume", locked)
		s.create(claim("data", ""))
		s.bound("data")
		s.delete("pvc/data")
		s.expect("", report.ReclaimFailed, "disk is locked")
		heal()
		s.clear("")
	},
	"expansion that waits for a pod": func(s scene) {
		s.driver(faultdriver.Options{NodeExpansion: true}, "")
		s.node("a", "csi.@")
		s.create(claim("data", ""))
		s.bound("data")
		s.patch("pvc/data", grow)
		s.apply(s.expect("pvc/data", report.ExpansionWaitsForPod, "no pod does"), "throwaway pod")
		s.expect("pvc/data", report.ExpansionWaitsForNode, "has 1Gi")
		// No kubelet runs here, so the story plays its part.
		s.status("pvc/data", `{"capacity":{"storage":"3Gi"},"conditions":null,"allocatedResourceStatuses":null}`)
		s.delete("pod/use-data-once") // It may have landed on the node of another story.
		s.clear("pvc/data")
	},
	"expansion of a volume in use": func(s scene) {
		s.driver(faultdriver.Options{OfflineExpansion: true}, "")
		s.node("a", "csi.@")
		s.create(claim("data", ""), pod("web", "nodeName: '@-a'"))
		s.clear("")
		s.patch("pvc/data", grow)
		s.cure(s.expect("pvc/data", report.ExpansionInUse), "delete pod web")
	},
	"expansion of a volume that is not CSI": func(s scene) {
		s.create(class("@", byHand, "allowVolumeExpansion: true"), volume("@", ""), claim("data", ""))
		s.bound("data")
		s.patch("pvc/data", grow)
		s.cure(s.expect("pvc/data", report.ExpansionNoResizer, "not a CSI volume"), "record its new size")
	},
	"expansion with no resizer": func(s scene) {
		driver := faultdriver.Start(s, faultdriver.Options{Name: s.expand("csi.@")})
		s.create(volume("@", "csi: {driver: 'csi.@', volumeHandle: "+driver.AddDisk("d", 1<<30)+"}"),
			class("@", "csi.@", "allowVolumeExpansion: true"), claim("data", "volumeName: '@'"))
		s.bound("data")
		s.patch("pvc/data", grow)
		s.apply(s.expect("pvc/data", report.ExpansionNoResizer, "driver csi.@ runs without one"), "run a resizer")
		heal := driver.Inject("ControllerExpandVolume", faultdriver.Fault{Code: codes.Internal, Message: "array is busy"})
		s.serve(driver)
		s.expect("pvc/data", report.ExpansionUnfinished, "array is busy")
		heal()
		s.clear("")
	},
	"expansion that cannot be met": func(s scene) {
		s.driver(faultdriver.Options{MaxBytes: 2 << 30}, "")
		s.create(claim("data", ""))
		s.bound("data")
		s.patch("pvc/data", grow)
		s.cure(s.expect("pvc/data", report.ExpansionInfeasible, "cannot grow the volume to 3Gi"), "ask for less")
	},
	"attributes class that is missing": func(s scene) {
		s.driver(faultdriver.Options{}, "")
		s.create(claim("data", ""))
		s.bound("data")
		s.patch("pvc/data", `{"spec":{"volumeAttributesClassName":"@-gold"}}`)
		s.cure(s.expect("pvc/data", report.ModificationStuck, "@-gold"), "go back")
	},
	"quota": func(s scene) {
		s.node("a")
		s.create(`{apiVersion: v1, kind: ResourceQuota, metadata: {name: q}, spec: {hard: {requests.storage: 1500Mi}}}`,
			volume("@-0", ""), volume("@-1", ""),
			`{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db},
  spec: {replicas: 2, podManagementPolicy: Parallel, selector: {matchLabels: {app: db}},
  template: {metadata: {labels: {app: db}}, spec: {`+podSpec("volumes: []")+`}}, volumeClaimTemplates: [`+claim("v", "")+`]}}`)
		s.apply(s.expect("", report.QuotaExceeded, "with 1Gi used and 1Gi more needed"), "raise the quota")
		s.bound("v-db-0")
		s.bound("v-db-1")
		s.clear("statefulset/db")
	},
}
