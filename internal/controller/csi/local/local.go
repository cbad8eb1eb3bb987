// Package local does for the driver stowage.local what CSI has no call for: it performs VolumeRestores,
// tells users of the driver's copies and warnings, and stops the copies that nobody wants any more.
package local

import (
	"context"
	"errors"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/csiclient"
)

// beside is what the parts of this package share.
type beside struct {
	node   string
	driver grpc.ClientConnInterface
	cache  client.Client
	live   client.Reader
	events record.EventRecorder
}

// Setup adds nothing for any other driver.
func Setup(ctx context.Context, mgr manager.Manager, driver *csiclient.Driver) error {
	if driver.Name != api.Driver {
		return nil
	}
	info, err := driver.NodeGetInfo(ctx, &csi.NodeGetInfoRequest{})
	if err != nil {
		return err
	}
	if err := index.Add(ctx, mgr, filledClaims, index.VolumesByDisk); err != nil {
		return err
	}
	b := &beside{
		node: info.GetNodeId(), driver: driver.Conn(),
		cache: mgr.GetClient(), live: mgr.GetAPIReader(), events: events.Recorder(mgr, driver.Name),
	}
	return errors.Join(b.setUpRestores(mgr), b.setUpFilling(mgr),
		mgr.Add(manager.RunnableFunc(b.relayNotices)), mgr.Add(manager.RunnableFunc(b.watchCopies)))
}
