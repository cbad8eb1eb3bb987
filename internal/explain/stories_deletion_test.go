package explain

import (
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
)

const snapshotClass = "{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotClass, metadata: {name: '@'}, " +
	"driver: 'csi.@', deletionPolicy: Delete}"

// snapshotted gives a scene the claim "data" and its snapshot "nightly".
func (s scene) snapshotted(ready bool) *faultdriver.Driver {
	driver := s.driver(faultdriver.Options{}, "")
	driver.SetSnapshotsReady(ready)
	s.create(claim("data", ""), snapshotClass)
	s.bound("data")
	s.create("{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: nightly}, " +
		"spec: {volumeSnapshotClassName: '@', source: {persistentVolumeClaimName: data}}}")
	return driver
}

var deletionStories = map[string]func(scene){
	"a driver refuses to delete a snapshot": func(s scene) {
		driver := s.snapshotted(true)
		s.clear("")
		driver.Inject("DeleteSnapshot", faultdriver.Fault{Code: codes.Internal, Message: "it has clones"})
		s.run("kubectl delete -n @ volumesnapshot/nightly --wait=false")
		s.cure(s.expect("vs/nightly", report.Terminating, "it has clones"), "remove the finalizer")
	},
	"a snapshot that never ends holds its claim": func(s scene) {
		driver := s.snapshotted(false)
		s.expect("vs/nightly", report.SnapshotNotReady, "has not reported")
		s.delete("pvc/data")
		s.apply(s.expect("pvc/data", report.Terminating, "In turn, for volumesnapshot/nightly"), "keep the volume's data, then give up")
		if s.expect("", report.Released, "keeps the data"); len(driver.Disks()) != 1 {
			s.Error("the disk is gone")
		}
	},
	"a restore that never begins holds its snapshot": func(s scene) {
		s.snapshotted(true)
		s.clear("")
		s.create(claim("copy", "storageClassName: absent, "+fmt.Sprintf(fromSnapshot, "nightly")))
		s.expect("pvc/copy", report.ClassMissing)
		s.run("kubectl delete -n @ volumesnapshot/nightly --wait=false")
		s.cure(s.expect("vs/nightly", report.Terminating, "In turn, for pvc/copy"), "give up claim copy")
	},
	"a disk cannot be detached from a deleted node": func(s scene) {
		driver := s.attached()
		// kube-controller-manager learns of an attachment by polling, and must have it on record before the node goes.
		s.run("kubectl wait node/@-a '--for=jsonpath={.status.volumesAttached[0].name}' --timeout=2m")
		driver.Inject("ControllerUnpublishVolume", faultdriver.Fault{Code: codes.Internal, Message: "no such machine"})
		s.delete("pod/old")
		s.delete("node/@-a")
		s.cure(s.expect("pvc/data", report.Terminating, "no such machine", "no longer exists"), "remove the finalizer")
	},
	"an attachment that nobody asked for holds a volume": func(s scene) {
		driver := s.driver(faultdriver.Options{}, "")
		s.node("a", "csi.@")
		s.create(volume("@", "csi: {driver: 'csi.@', volumeHandle: "+driver.AddDisk("d", 1<<30)+"}"),
			"{apiVersion: storage.k8s.io/v1, kind: VolumeAttachment, metadata: {name: '@'}, "+
				"spec: {attacher: 'csi.@', nodeName: '@-a', source: {persistentVolumeName: '@'}}}")
		s.run("kubectl wait volumeattachment/@ --for=jsonpath={.status.attached}=true --timeout=2m")
		s.delete("pv/@")
		s.apply(s.expect("pv/@", report.Terminating, "nothing has asked to detach"), "delete the attachment")
		s.await("pv/@", "not found")
	},
	"a volume outlives its node": func(s scene) {
		s.node("b")
		s.create(strings.Replace(volume("@", "persistentVolumeReclaimPolicy: Delete, csi: {driver: 'csi.@', volumeHandle: h}, "+onNodeA),
			"metadata: {", "metadata: {finalizers: ["+provisioning.VolumeFinalizer+"], ", 1), claim("data", ""))
		s.expect("pvc/data", report.NodeDown, "@-a, which no longer exists")
		s.delete("pvc/data")
		s.apply(s.expect("pv/@", report.ReclaimFailed, "will ever delete it"), "delete the volume object")
		s.await("pv/@", "not found")
	},
}

func abandonedRestoreStory(s scene) {
	s.create("{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: nightly, finalizers: " +
		"[example.com/keep, " + provisioning.RestoreFinalizer + "]}, spec: {source: {persistentVolumeClaimName: gone}}}")
	s.run("kubectl delete -n @ volumesnapshot/nightly --wait=false")
	s.apply(s.expect("namespace/@", report.Terminating, "no claim is being restored"), "since no claim")
	s.apply(s.expect("vs/nightly", report.Terminating, "waits for a controller to clean up (finalizer example.com/keep)."),
		"gone for good")
	s.clear("")
}
