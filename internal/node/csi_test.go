//go:build linux

package node_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
)

func TestAVolumeIsStagedOnceAndUnstagedAfterItsLastPod(t *testing.T) {
	r := newRig(t).withDriver().start()
	disk := r.disk("data")
	first, second := r.podWith("first", "data"), r.podWith("second", "data")
	volume := r.mounted("first").Volumes[0]
	r.mounted("second")
	r.check(volume.Claim == "data" && volume.PersistentVolume == disk.volume.Name && volume.Capacity == "16Mi", "got %+v", volume)
	r.check(slices.Contains(r.mounts(r.state), volume.Path), "%s is not a mount point", volume.Path)
	verify := r.fill(r.at("first", "data", "file"))
	r.eventually("the pod runs", func() error {
		r.get(first)
		return expect(first.Status.Phase == corev1.PodRunning && isReady(first), "%+v", first.Status)
	})

	r.delete(first)
	r.gone(first)
	verify(r.at("second", "data", "file"))
	r.check(r.tap.count("NodeUnstageVolume", disk.id()) == 0, "the volume was unstaged under its second pod")
	r.delete(second)
	r.gone(second)
	must.Do(r, r.leaks())
	for method, want := range map[string]int{
		"NodeStageVolume": 1, "NodePublishVolume": 2, "NodeUnpublishVolume": 2, "NodeUnstageVolume": 1,
	} {
		r.check(r.tap.count(method, disk.id()) == want, "%s was called %d times, want %d", method, r.tap.count(method, disk.id()), want)
	}

	r.pod("reader", `volumes: [{name: data, persistentVolumeClaim: {claimName: data, readOnly: true}}]`)
	r.mounted("reader")
	verify(r.at("reader", "data", "file"))
	err := os.WriteFile(r.at("reader", "data", "file"), nil, 0o644)
	r.check(errors.Is(err, syscall.EROFS), "writing to a read-only claim: %v", err)
	r.finish()
}

func isReady(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

func TestReadWriteOncePodAdmitsTheNextPodWhenTheFirstHasGone(t *testing.T) {
	r := newRig(t).withDriver().start()
	r.disk("data", "accessModes: [ReadWriteOncePod]")
	first := r.podWith("first", "data")
	r.mounted("first")
	verify := r.fill(r.at("first", "data", "file"))
	r.podWith("second", "data")
	r.stuck("second", "data", "ReadWriteOncePod, and pod "+r.ns+"/first has it")
	r.event("second", "FailedMount", "ReadWriteOncePod")
	r.delete(first)
	r.mounted("second")
	verify(r.at("second", "data", "file"))
	r.finish()
}

func TestBlockInlineAndEphemeralVolumes(t *testing.T) {
	r := newRig(t).withDriver().start()
	r.disk("raw", "volumeMode: Block")
	const mapped = `
volumes: [{name: raw, persistentVolumeClaim: {claimName: raw}}]
containers: [{name: app, volumeDevices: [{name: raw, devicePath: /dev/raw}]}]`
	writer := r.pod("writer", mapped)
	r.mounted("writer")
	info, err := os.Stat(r.at("writer", "raw"))
	must.Do(r, err)
	r.check(info.Mode().Type() == fs.ModeDevice, "a block volume is %v", info.Mode())
	verify := r.fill(r.at("writer", "raw"))
	r.delete(writer)
	r.gone(writer)
	r.pod("reader", mapped)
	r.mounted("reader")
	verify(r.at("reader", "raw"))
	r.podWith("confused", "raw")
	r.event("confused", "FailedMount", "volumeMode Block, but is listed under volumeMounts")

	r.pod("inline", `volumes: [{name: data, csi: {driver: stowage.local, volumeAttributes: {size: 16Mi}}}]`)
	r.mounted("inline")
	r.fill(r.at("inline", "data", "file"))

	squatter := r.disk("owner-data")
	owner := r.pod("owner", `
volumes: [{name: data, ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}}}}]`)
	r.stuck("owner", "data", "does not own it")
	r.check(r.tap.count("NodeStageVolume", squatter.id()) == 0, "a claim that the pod does not own was staged")
	reference := fmt.Sprintf(`{"apiVersion":"v1","kind":"Pod","name":"owner","uid":%q,"controller":true}`, owner.UID)
	r.patch(squatter.claim, `{"metadata":{"ownerReferences":[`+reference+`]}}`)
	r.mounted("owner")
	r.finish()
}

func TestFSGroupFollowsItsChangePolicy(t *testing.T) {
	r := newRig(t).withDriver().start()
	disk := r.disk("data")
	r.patch(disk.volume, `{"metadata":{"annotations":{"pv.beta.kubernetes.io/gid":"777"}}}`)
	r.podWith("plain", "data")
	r.mounted("plain")
	file, outside := r.at("plain", "data", "deep", "not-utf8-\xff"), r.path("outside")
	must.Do(r, os.Mkdir(r.at("plain", "data", "deep"), 0o700))
	must.Do(r, errors.Join(
		os.WriteFile(file, nil, 0o600),
		os.WriteFile(outside, nil, 0o600),
		os.Symlink(outside, r.at("plain", "data", "link")),
	))

	const spec = "securityContext: {fsGroup: 2000, fsGroupChangePolicy: %s}\n" +
		"volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]"
	r.pod("first", spec, "OnRootMismatch")
	groups := r.mounted("first").SupplementalGroups
	r.check(slices.Equal(groups, []int64{777, 2000}), "the supplemental groups are %v", groups)
	r.owned(file, 0, 2000, 0o660)
	r.owned(r.at("first", "data", "deep"), 0, 2000, fs.ModeDir|fs.ModeSetgid|0o770)
	r.owned(outside, 0, 0, 0o600)

	must.Do(r, os.Chown(file, 0, 0))
	r.pod("second", spec, "OnRootMismatch")
	r.mounted("second")
	r.owned(file, 0, 0, 0o660)
	r.pod("third", spec, "Always")
	r.mounted("third")
	r.owned(file, 0, 2000, 0o660)
	r.finish()
}

func (r *rig) owned(path string, uid, gid uint32, mode fs.FileMode) {
	r.Helper()
	info, err := os.Stat(path)
	must.Do(r, err)
	stat := info.Sys().(*syscall.Stat_t)
	r.check(stat.Uid == uid && stat.Gid == gid && info.Mode() == mode,
		"%s is %d:%d %v, want %d:%d %v", path, stat.Uid, stat.Gid, info.Mode(), uid, gid, mode)
}

// attachable starts a driver that needs attachment, and fails the test if it is called out of order.
func (r *rig) attachable(name string) (*faultdriver.Driver, string) {
	d := faultdriver.Start(r.T, faultdriver.Options{Name: name, NodeID: r.node})
	r.args = append(r.args, "--csi-address", d.Address)
	return d, d.AddDisk("disk", 16<<20)
}

func (r *rig) attach(d *faultdriver.Driver, id string, volume *corev1.PersistentVolume) {
	controller, err := csiclient.Connect(r.Context(), d.Address, csiclient.Options{})
	must.Do(r, err)
	capability, err := controller.ControllerCapability(csiclient.UseOf(&volume.Spec))
	must.Do(r, err)
	_, err = controller.ControllerPublishVolume(r.Context(), &csi.ControllerPublishVolumeRequest{
		VolumeId: id, NodeId: r.node, VolumeCapability: capability,
	})
	must.Do(r, errors.Join(err, controller.Close()))
	attachment := &storagev1.VolumeAttachment{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("csi-%x", sha256.Sum256([]byte(id+d.Name+r.node)))},
		Spec: storagev1.VolumeAttachmentSpec{
			Attacher: d.Name, NodeName: r.node, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &volume.Name},
		},
	}
	r.create(attachment)
	r.patchStatus(attachment, `{"attached":true,"attachmentMetadata":{"device":"/dev/xvdf"}}`)
	r.ready()
	r.patchStatus(r.nodeObject(), `{"volumesAttached":[{"name":"kubernetes.io/csi/`+d.Name+`^`+id+`","devicePath":""}]}`)
}

func (r *rig) inUse(names ...corev1.UniqueVolumeName) {
	r.Helper()
	r.eventually(fmt.Sprintf("volumesInUse is %q", names), func() error {
		node := r.nodeObject()
		r.get(node)
		return expect(slices.Equal(node.Status.VolumesInUse, names), "it is %q", node.Status.VolumesInUse)
	})
}

func anyUser(*rig) {}

func TestAnAttachedVolumeIsInUseFromBeforeStagingUntilAfterUnstaging(t *testing.T) {
	r := newRig(t, anyUser)
	d, id := r.attachable(r.ns + ".example.com")
	r.create(&storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: d.Name}, Spec: storagev1.CSIDriverSpec{PodInfoOnMount: ptr.To(true)}},
		&corev1.Secret{ObjectMeta: r.meta("stage"), StringData: map[string]string{"key": "stage-hunter2"}},
		&corev1.Secret{ObjectMeta: r.meta("publish"), StringData: map[string]string{"key": "publish-hunter2"}})
	disk := r.bind("data", `
mountOptions: [noatime]
csi: {driver: %s, volumeHandle: %s, volumeAttributes: {tier: fast},
  nodeStageSecretRef: {namespace: %s, name: stage}, nodePublishSecretRef: {namespace: %[3]s, name: publish}}`, d.Name, id, r.ns)
	d.Inject("NodeStageVolume", faultdriver.Fault{Code: codes.Internal, Message: "bad key stage-hunter2", Times: 1})
	r.start()
	pod := r.podWith("app", "data")
	r.stuck("app", "data", "there is no VolumeAttachment")
	name := corev1.UniqueVolumeName("kubernetes.io/csi/" + d.Name + "^" + id)
	r.inUse(name)
	r.check(d.Calls("NodeStageVolume") == 0, "the volume was staged before it was attached")

	r.attach(d, id, disk.volume)
	r.mounted("app")
	stage, publish := faultdriver.Requests[*csi.NodeStageVolumeRequest](d)[0], faultdriver.Requests[*csi.NodePublishVolumeRequest](d)[0]
	r.check(stage.GetSecrets()["key"] == "stage-hunter2" && stage.GetPublishContext()["device"] == "/dev/xvdf" &&
		slices.Equal(stage.GetVolumeCapability().GetMount().GetMountFlags(), []string{"noatime"}), "staged with %v", stage)
	r.check(publish.GetSecrets()["key"] == "publish-hunter2" && publish.GetVolumeContext()["tier"] == "fast" &&
		publish.GetVolumeContext()["csi.storage.k8s.io/pod.uid"] == string(pod.UID), "published with %v", publish)
	r.event("app", "FailedMount", "bad key [secret]")
	r.check(!strings.Contains(r.agent.Output(), "hunter2"), "a secret is in the log: %s", r.agent.Output())

	mend := d.Inject("NodeUnstageVolume", faultdriver.Fault{Code: codes.Internal})
	r.agent.Kill()
	r.delete(pod)
	r.start()
	r.stuck("app", "data", "NodeUnstageVolume")
	r.inUse(name)
	r.check(r.exists(pod), "the pod was removed while its volume was staged")
	mend()
	r.inUse()
	r.finish()
}

func TestAMigratedVolumeGoesToItsCSIDriver(t *testing.T) {
	r := newRig(t, anyUser)
	d, id := r.attachable("ebs.csi.aws.com")
	r.start()
	disk := r.bind("data", `awsElasticBlockStore: {volumeID: %s, fsType: xfs}`, id)
	r.attach(d, id, disk.volume)
	r.podWith("claimed", "data")
	r.pod("inline", `volumes: [{name: data, awsElasticBlockStore: {volumeID: %s, fsType: xfs}}]`, id)
	r.mounted("claimed")
	r.mounted("inline")
	stages := faultdriver.Requests[*csi.NodeStageVolumeRequest](d)
	r.check(len(stages) == 1 && stages[0].GetVolumeId() == id && stages[0].GetVolumeCapability().GetMount().GetFsType() == "xfs",
		"staged with %v", stages)
	r.finish()
}

func (r *rig) grow(disk pair, size string) {
	r.patch(disk.volume, `{"spec":{"capacity":{"storage":"`+size+`"}}}`)
	r.patchStatus(disk.claim, `{"allocatedResources":{"storage":"`+size+`"},"allocatedResourceStatuses":{"storage":"NodeResizePending"},
		"conditions":[{"type":"FileSystemResizePending","status":"True"}]}`)
}

func (r *rig) grown(disk pair, size string) {
	r.Helper()
	r.eventually("the claim has "+size, func() error {
		claim := &corev1.PersistentVolumeClaim{ObjectMeta: r.meta(disk.claim.Name)}
		r.get(claim)
		s := claim.Status
		return expect(s.Capacity.Storage().String() == size && len(s.Conditions)+len(s.AllocatedResourceStatuses) == 0, "%+v", s)
	})
}

func TestAVolumeGrowsWhileMountedOrElseAtItsNextMount(t *testing.T) {
	r := newRig(t, anyUser)
	d, id := r.attachable(r.ns + ".example.com")
	r.start()
	disk := r.bind("data", `csi: {driver: %s, volumeHandle: %s}`, d.Name, id)
	r.attach(d, id, disk.volume)
	first := r.podWith("first", "data")
	path := r.mounted("first").Volumes[0].Path
	d.Inject("NodeExpandVolume", faultdriver.Fault{Code: codes.Internal, Times: 1})
	r.grow(disk, "32Mi")
	r.grown(disk, "32Mi")
	request := faultdriver.Requests[*csi.NodeExpandVolumeRequest](d)[0]
	r.check(request.GetVolumePath() == path && request.GetCapacityRange().GetRequiredBytes() == 32<<20, "expanded with %v", request)

	mend := d.Inject("NodeExpandVolume", faultdriver.Fault{Code: codes.FailedPrecondition})
	r.grow(disk, "48Mi")
	r.event("data", "FileSystemResizeFailed", "at its next mount")
	r.delete(first)
	r.gone(first)
	mend()
	r.podWith("second", "data")
	r.grown(disk, "48Mi")
	r.finish()
}

func TestARealFilesystemGrowsAndKeepsItsData(t *testing.T) {
	r := newRig(t).withDriver().start()
	disk := r.disk("data")
	first := r.podWith("first", "data")
	r.mounted("first")
	verify := r.fill(r.at("first", "data", "file"))
	r.delete(first)
	r.gone(first)
	_, err := r.csi.ControllerExpandVolume(r.Context(), &csi.ControllerExpandVolumeRequest{
		VolumeId: disk.id(), CapacityRange: &csi.CapacityRange{RequiredBytes: 64 << 20},
	})
	must.Do(r, err)
	r.grow(disk, "64Mi")
	r.podWith("second", "data")
	r.mounted("second")
	r.grown(disk, "64Mi")
	verify(r.at("second", "data", "file"))
	must.Do(r, os.WriteFile(r.at("second", "data", "large"), make([]byte, 32<<20), 0o644))
	r.finish()
}
