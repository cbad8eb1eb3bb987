//go:build linux

package setup

import (
	"context"
	"fmt"
	"maps"
	"os"
	"strconv"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/node/engine"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// Connected reports whether a CSI driver can be called.
func (h *Host) Connected(name string) bool { return h.drivers.Driver(name) != nil }

func (h *Host) driver(m podvolumes.Mount) (*csiclient.Driver, error) {
	if driver := h.drivers.Driver(m.Driver); driver != nil {
		return driver, nil
	}
	return nil, fmt.Errorf("CSI driver %s is no longer registered", m.Driver)
}

// stagingFor returns the staging path to tell a driver, which is empty if the volume is not staged.
func (h *Host) stagingFor(driver *csiclient.Driver, m podvolumes.Mount) string {
	if m.Inline || !driver.NodeCan(csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME) {
		return ""
	}
	return h.Staging(m)
}

func appliesGroup(driver *csiclient.Driver) bool {
	return driver.NodeCan(csi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP)
}

func (h *Host) driverAndCapability(want *podvolumes.Want) (*csiclient.Driver, *csi.VolumeCapability, error) {
	driver, err := h.driver(want.Mount)
	if err != nil {
		return nil, nil, err
	}
	use := csiclient.Use{AccessModes: want.AccessModes, Block: want.Block, FSType: want.FSType, MountOptions: want.MountOptions}
	if want.MountGroup != nil && appliesGroup(driver) {
		use.MountGroup = strconv.FormatInt(*want.MountGroup, 10)
	}
	capability, err := driver.NodeCapability(use)
	return driver, capability, err
}

func (h *Host) stageCSI(ctx context.Context, want *podvolumes.Want) error {
	driver, capability, err := h.driverAndCapability(want)
	if err != nil {
		return err
	}
	staging := h.stagingFor(driver, want.Mount)
	if staging == "" {
		return nil
	}
	secrets, err := h.cluster.ReadSecret(ctx, want.StageSecret)
	if err != nil {
		return err
	}
	if err := os.Mkdir(staging, 0o700); err != nil && !os.IsExist(err) {
		return err
	}
	_, err = driver.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{
		VolumeId: want.Handle, StagingTargetPath: staging, VolumeCapability: capability,
		PublishContext: want.PublishContext, VolumeContext: want.Attributes, Secrets: secrets,
	})
	return err
}

func (h *Host) publishCSI(ctx context.Context, want *podvolumes.Want) error {
	driver, capability, err := h.driverAndCapability(want)
	if err != nil {
		return err
	}
	secrets, err := h.cluster.ReadSecret(ctx, want.PublishSecret)
	if err != nil {
		return err
	}
	attributes := map[string]string{}
	maps.Copy(attributes, want.Attributes)
	maps.Copy(attributes, want.PodInfo)
	_, err = driver.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{
		VolumeId: want.Handle, StagingTargetPath: h.stagingFor(driver, want.Mount), TargetPath: h.Target(want.Mount),
		VolumeCapability: capability, Readonly: want.ReadOnly,
		PublishContext: want.PublishContext, VolumeContext: attributes, Secrets: secrets,
	})
	if status.Code(err) == codes.FailedPrecondition && want.Stages() {
		return fmt.Errorf("%w; %w", err, engine.ErrNotStaged)
	}
	if err == nil {
		err = h.sealCSI(want)
	}
	if err != nil || appliesGroup(driver) {
		return err
	}
	return h.applyFSGroup(want)
}

// Expand grows a mounted volume to the size of its disk.
func (h *Host) Expand(ctx context.Context, want *podvolumes.Want) error {
	driver, capability, err := h.driverAndCapability(want)
	if err != nil {
		return err
	}
	return h.cluster.Expand(ctx, want, func(bytes int64) error {
		if !driver.NodeCan(csi.NodeServiceCapability_RPC_EXPAND_VOLUME) {
			return nil
		}
		secrets, err := h.cluster.ReadSecret(ctx, want.ExpandSecret)
		if err != nil {
			return err
		}
		_, err = driver.NodeExpandVolume(ctx, &csi.NodeExpandVolumeRequest{
			VolumeId: want.Handle, VolumePath: h.Target(want.Mount), StagingTargetPath: h.stagingFor(driver, want.Mount),
			CapacityRange: &csi.CapacityRange{RequiredBytes: bytes}, VolumeCapability: capability, Secrets: secrets,
		})
		return err
	})
}

func (h *Host) unpublishCSI(ctx context.Context, m podvolumes.Mount) error {
	driver, err := h.driver(m)
	if err != nil {
		return err
	}
	_, err = driver.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: m.Handle, TargetPath: h.Target(m)})
	return released(h.Target(m), err)
}

func (h *Host) unstageCSI(ctx context.Context, m podvolumes.Mount) error {
	driver, err := h.driver(m)
	if err != nil {
		return err
	}
	if h.stagingFor(driver, m) != "" {
		_, err = driver.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: m.Handle, StagingTargetPath: h.Staging(m)})
	}
	return released(h.Staging(m), err)
}

// released takes a volume that the driver does not know as released, and believes neither that nor a
// success until the path can be removed.
func released(path string, answer error) error {
	if answer != nil && status.Code(answer) != codes.NotFound {
		return answer
	}
	return vacate(path)
}
