package sidecar

import (
	"context"
	"errors"
	"log/slog"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stowage/stowage/internal/controller/csi/attacher"
	"github.com/stowage/stowage/internal/controller/csi/capacity"
	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/csi/local"
	"github.com/stowage/stowage/internal/controller/csi/modifier"
	"github.com/stowage/stowage/internal/controller/csi/provisioner"
	"github.com/stowage/stowage/internal/controller/csi/resizer"
	"github.com/stowage/stowage/internal/controller/csi/snapshotter"
	"github.com/stowage/stowage/internal/controller/csi/transfers"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/rules/snapshot"
	"github.com/stowage/stowage/internal/rules/stock"
)

// standIn sets up the reconcilers that do one sidecar's work for one driver.
type standIn struct {
	Options
	mgr    manager.Manager
	driver *csiclient.Driver
	// node is set in per-node mode, and home wherever the driver has the disks of one node only.
	node, home *locality.Node
}

var setUps = map[stock.Sidecar]func(standIn, context.Context) error{
	stock.Provisioner: standIn.provisioner,
	stock.Attacher:    standIn.attacher,
	stock.Resizer:     standIn.resizer,
	stock.Snapshotter: standIn.snapshotter,
}

func (s *sidecars) addReconcilers(ctx context.Context, driver *csiclient.Driver) error {
	if driver.Name == locality.LocalDriver && !s.usualNames() {
		return errors.New("it finds the claim or snapshot of a copy by the usual name, so names cannot be changed")
	}
	home, err := s.home(ctx, driver)
	if err != nil {
		return err
	}
	var node *locality.Node
	if s.NodeName != "" {
		node = home
	}
	// An attachment to this node can name a volume that is elsewhere, and must still be undone.
	if s.Narrow != nil && !driver.ControllerCan(csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME) {
		s.Narrow(driver.Name, node)
	}
	for _, sidecar := range s.Running() {
		if err := setUps[sidecar](standIn{s.of(sidecar), s.mgr, driver, node, home}, ctx); err != nil {
			return err
		}
	}
	return errors.Join(local.Setup(ctx, s.mgr, driver), transfers.Setup(ctx, s.mgr, driver))
}

func (o Options) usualNames() bool {
	return o.VolumeNames.Usual("pvc") && o.SnapshotNames.Usual("snapshot") && o.GroupSnapshotNames.Usual("groupsnapshot")
}

func (s standIn) provisioner(ctx context.Context) (err error) {
	var refresh func([]provisioning.Segment)
	if s.Capacity && s.driver.ControllerCan(csi.ControllerServiceCapability_RPC_GET_CAPACITY) {
		refresh, err = capacity.Setup(s.mgr, s.driver, capacity.Options{
			Node: s.node, Namespace: s.Namespace, PollInterval: s.CapacityPollInterval, Immediate: s.CapacityForImmediate,
			Migration: s.Migration,
		})
	} else if s.Capacity {
		slog.Warn("the CSI driver does not report its capacity", "driver", s.driver.Name)
	}
	if err != nil || !s.driver.ControllerCan(csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME) {
		return err
	}
	return provisioner.Setup(ctx, s.mgr, s.driver, provisioner.Options{
		Settings: provisioning.Settings{
			DefaultFSType: s.DefaultFSType, ExtraCreateMetadata: s.ExtraCreateMetadata,
			PublishReadOnly: s.PublishReadOnly, Names: s.VolumeNames,
		},
		Node: s.node, Home: s.home, Namespace: s.Namespace, Journal: s.Journal, Migration: s.Migration,
		StrictTopology: s.StrictTopology, NoImmediateTopology: s.NoImmediateTopology, NoVolunteering: s.NoVolunteering,
		Workers: s.Workers, Backoff: s.backoff(), Exhausted: refresh,
	})
}

func (s standIn) attacher(ctx context.Context) error {
	return attacher.Setup(ctx, s.mgr, s.driver, attacher.Options{
		Node: s.node, DefaultFSType: s.DefaultFSType, Migration: s.Migration,
		Workers: s.Workers, Backoff: s.backoff(), AuditPeriod: s.AuditPeriod, AuditPage: s.AuditPage,
	})
}

func (s standIn) resizer(ctx context.Context) error {
	if err := resizer.Setup(ctx, s.mgr, s.driver, s.driven()); err != nil || s.NoModifying {
		return err
	}
	return modifier.Setup(ctx, s.mgr, s.driver, s.driven())
}

func (s standIn) snapshotter(ctx context.Context) error {
	return snapshotter.Setup(ctx, s.mgr, s.driver, s.driven())
}

func (s standIn) backoff() driven.Backoff {
	return driven.Backoff{First: s.FirstRetry, Longest: s.LongestRetry}
}

func (s standIn) driven() driven.Options {
	return driven.Options{
		Home: s.home, Migration: s.Migration, Workers: s.Workers, Backoff: s.backoff(),
		ExtraCreateMetadata: s.ExtraCreateMetadata, ExtraModifyMetadata: s.ExtraModifyMetadata, ExpandInUse: s.ExpandInUse,
		SnapshotNames: snapshot.Naming(s.SnapshotNames), GroupNames: snapshot.Naming(s.GroupSnapshotNames),
	}
}
