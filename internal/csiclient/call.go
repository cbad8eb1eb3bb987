package csiclient

import (
	"context"
	"log/slog"
	"path"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var callSeconds = prometheus.NewHistogramVec(prometheus.HistogramOpts{
	Name:    "stowage_csi_call_seconds",
	Help:    "Time that a CSI driver took to answer, by method and gRPC code.",
	Buckets: prometheus.ExponentialBuckets(0.001, 3, 12),
}, []string{"driver", "method", "code"})

// Metrics returns the measurements of all calls in this process, for the caller to register.
func Metrics() prometheus.Collector { return callSeconds }

var controllerNeeds = map[string]csi.ControllerServiceCapability_RPC_Type{
	"CreateVolume":              csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
	"DeleteVolume":              csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
	"ControllerPublishVolume":   csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME,
	"ControllerUnpublishVolume": csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME,
	"ControllerExpandVolume":    csi.ControllerServiceCapability_RPC_EXPAND_VOLUME,
	"ControllerModifyVolume":    csi.ControllerServiceCapability_RPC_MODIFY_VOLUME,
	"ControllerGetVolume":       csi.ControllerServiceCapability_RPC_GET_VOLUME,
	"ListVolumes":               csi.ControllerServiceCapability_RPC_LIST_VOLUMES,
	"GetCapacity":               csi.ControllerServiceCapability_RPC_GET_CAPACITY,
	"CreateSnapshot":            csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
	"DeleteSnapshot":            csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
	"ListSnapshots":             csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
	"GetSnapshot":               csi.ControllerServiceCapability_RPC_GET_SNAPSHOT,
}

var nodeNeeds = map[string]csi.NodeServiceCapability_RPC_Type{
	"NodeStageVolume":     csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME,
	"NodeUnstageVolume":   csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME,
	"NodeExpandVolume":    csi.NodeServiceCapability_RPC_EXPAND_VOLUME,
	"NodeGetVolumeStats":  csi.NodeServiceCapability_RPC_GET_VOLUME_STATS,
	"NodeGetVolumeHealth": csi.NodeServiceCapability_RPC_GET_VOLUME_HEALTH,
}

// call is the gRPC interceptor through which every request passes.
func (d *Driver) call(
	ctx context.Context, fullMethod string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	method := path.Base(fullMethod)
	if need, ok := controllerNeeds[method]; ok && !d.ControllerCan(need) {
		return newError(method, status.Errorf(codes.Unimplemented, "driver %s lacks the capability %s", d.Name, need), nil)
	}
	if need, ok := nodeNeeds[method]; ok && !d.NodeCan(need) {
		return newError(method, status.Errorf(codes.Unimplemented, "driver %s lacks the capability %s", d.Name, need), nil)
	}

	subject := subjectOf(req)
	if subject != "" {
		done, err := d.busy.Take(ctx, subject)
		if err != nil {
			return newError(method, status.FromContextError(err).Err(), nil)
		}
		defer done()
		if d.permit != nil {
			if err := d.permit(); err != nil {
				return newError(method, status.Error(codes.Unavailable, err.Error()), nil)
			}
		}
	}

	start := time.Now()
	ctx, cancel := context.WithTimeout(ctx, d.patience.limit(method))
	defer cancel()
	err := invoke(ctx, fullMethod, req, reply, conn, opts...)
	took, code := time.Since(start), status.Code(err)
	advice := d.patience.advise(method, subject, code, took)
	// A call beyond CSI may be a long poll, which would pass for a slow driver.
	if d.Name != "" && strings.HasPrefix(fullMethod, "/csi.") {
		callSeconds.WithLabelValues(d.Name, method, code.String()).Observe(took.Seconds())
		slog.DebugContext(ctx, "called the CSI driver",
			"driver", d.Name, "method", method, "subject", subject, "code", code.String(), "took", took)
	}
	if err == nil {
		return nil
	}
	var secrets map[string]string
	if r, ok := req.(interface{ GetSecrets() map[string]string }); ok {
		secrets = r.GetSecrets()
	}
	failure := newError(method, err, secrets)
	failure.Message += advice
	return failure
}

// subjectOf names the volume or snapshot that a request changes, if any.
func subjectOf(req any) string {
	switch r := req.(type) {
	case *csi.NodeGetVolumeStatsRequest, *csi.NodeGetVolumeHealthRequest, *csi.ControllerGetVolumeRequest:
		// A reading that hangs on a sick disk must not hold up its unmounting.
		return ""
	case *csi.CreateVolumeRequest:
		return "new volume " + r.GetName()
	case *csi.CreateSnapshotRequest:
		return "volume " + r.GetSourceVolumeId()
	case *csi.DeleteSnapshotRequest:
		return "snapshot " + r.GetSnapshotId()
	case *csi.CreateVolumeGroupSnapshotRequest:
		return "new group snapshot " + r.GetName()
	case *csi.DeleteVolumeGroupSnapshotRequest:
		return "group snapshot " + r.GetGroupSnapshotId()
	case interface{ GetVolumeId() string }:
		return "volume " + r.GetVolumeId()
	}
	return ""
}
