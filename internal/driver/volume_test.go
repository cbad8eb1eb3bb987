//go:build linux

package driver_test

import (
	"os"
	"path/filepath"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/testkit/must"
)

// volume makes the calls that Kubernetes makes for one claim.
type volume struct {
	*rig
	request *csi.CreateVolumeRequest
	id      string
}

// claim describes a volume. kind is "block" or a filesystem.
func (r *rig) claim(name, kind string, size int64, mountOptions ...string) *volume {
	c := &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: kind, MountFlags: mountOptions}},
	}
	if kind == "block" {
		c.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	}
	return &volume{rig: r, id: store.IDFor(name), request: &csi.CreateVolumeRequest{
		Name: name, CapacityRange: &csi.CapacityRange{RequiredBytes: size}, VolumeCapabilities: []*csi.VolumeCapability{c},
	}}
}

// with sets a parameter of the volume's class.
func (v *volume) with(parameter, value string) *volume {
	if v.request.Parameters == nil {
		v.request.Parameters = map[string]string{}
	}
	v.request.Parameters[parameter] = value
	return v
}

func (v *volume) thin() *volume { return v.with("thin", "true") }

func (v *volume) restoring(snapshot string) *volume {
	v.request.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
		Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: snapshot},
	}}
	return v
}

func (v *volume) cloning(source string) *volume {
	v.request.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
		Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: source},
	}}
	return v
}

func (v *volume) capability() *csi.VolumeCapability { return v.request.VolumeCapabilities[0] }
func (v *volume) staging() string                   { return v.path("mnt", v.id+" staged") }
func (v *volume) target(pod string) string          { return v.path("mnt", v.id+" "+pod) }
func (v *volume) file(name string) string {
	return filepath.Join(v.options.Store, "volumes", v.id, name)
}

func (v *volume) create() error {
	_, err := v.CreateVolume(v.t.Context(), v.request)
	return err
}

func (v *volume) stage() error {
	must.Do(v.t, os.MkdirAll(v.staging(), 0o750))
	_, err := v.NodeStageVolume(v.t.Context(), &csi.NodeStageVolumeRequest{
		VolumeId: v.id, StagingTargetPath: v.staging(), VolumeCapability: v.capability(),
	})
	return err
}

func (v *volume) publish(pod string, readOnly bool) error {
	_, err := v.NodePublishVolume(v.t.Context(), &csi.NodePublishVolumeRequest{
		VolumeId: v.id, StagingTargetPath: v.staging(), TargetPath: v.target(pod), VolumeCapability: v.capability(), Readonly: readOnly,
	})
	return err
}

func (v *volume) unpublish(pod string) error {
	_, err := v.NodeUnpublishVolume(v.t.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: v.id, TargetPath: v.target(pod)})
	return err
}

func (v *volume) unstage() error {
	_, err := v.NodeUnstageVolume(v.t.Context(), &csi.NodeUnstageVolumeRequest{VolumeId: v.id, StagingTargetPath: v.staging()})
	return err
}

func (v *volume) delete() error {
	_, err := v.DeleteVolume(v.t.Context(), &csi.DeleteVolumeRequest{VolumeId: v.id})
	return err
}

func (v *volume) snapshot(name string) error {
	_, err := v.CreateSnapshot(v.t.Context(), &csi.CreateSnapshotRequest{Name: name, SourceVolumeId: v.id})
	return err
}

func (v *volume) expand(size int64) error {
	_, err := v.ControllerExpandVolume(v.t.Context(), &csi.ControllerExpandVolumeRequest{
		VolumeId: v.id, CapacityRange: &csi.CapacityRange{RequiredBytes: size},
	})
	return err
}

func (v *volume) expandOnNode() error {
	_, err := v.NodeExpandVolume(v.t.Context(), &csi.NodeExpandVolumeRequest{VolumeId: v.id, VolumePath: v.target("pod")})
	return err
}

// problems returns the reasons in the volume's health report.
func (v *volume) problems() (reasons []string) {
	v.t.Helper()
	response, err := v.NodeGetVolumeHealth(v.t.Context(), &csi.NodeGetVolumeHealthRequest{VolumeId: v.id})
	must.Do(v.t, err)
	for _, entry := range response.GetVolumeHealth().GetHealthStatuses() {
		reasons = append(reasons, entry.GetReason())
	}
	return reasons
}

// up takes the volume all the way to a pod, and returns the pod's path.
func (v *volume) up() string {
	v.t.Helper()
	must.Do(v.t, v.create())
	must.Do(v.t, v.stage())
	must.Do(v.t, v.publish("pod", false))
	return v.target("pod")
}

func (v *volume) down() {
	v.t.Helper()
	must.Do(v.t, v.unpublish("pod"))
	must.Do(v.t, v.unstage())
}
