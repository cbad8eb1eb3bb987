//go:build linux

package driver_test

import (
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
)

func TestAFilesystemInUseGrowsWithoutWaitingForItsKubelet(t *testing.T) {
	t.Parallel()
	v := start(t, driver.ModeLoop).claim("data", "xfs", 300*mib)
	needsNode := func(size int64) bool {
		request := &csi.ControllerExpandVolumeRequest{VolumeId: v.id, CapacityRange: &csi.CapacityRange{RequiredBytes: size}}
		return must.Get(v.ControllerExpandVolume(t.Context(), request))(t).GetNodeExpansionRequired()
	}
	must.Do(t, v.create())
	if !needsNode(310 * mib) {
		t.Error("a filesystem that is not mounted counts as grown")
	}
	dir := v.up()
	before := filesystemSize(t, dir)
	if needs, after := needsNode(410*mib), filesystemSize(t, dir); needs || after < before+90*mib {
		t.Errorf("it grew from %d to %d bytes, and needs its node: %t", before, after, needs)
	}
}

func TestALimitThatCannotBeKeptIsRefusedInTheClaimsWords(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeLoop)
	for _, c := range []struct {
		request, limit int64
		code           codes.Code
		message        string
	}{
		{10e6, 10e6, codes.OutOfRange, "the limit of 10M is below the minimum of 16 MiB"},
		{20e6 + 1, 20e6 + 1, codes.OutOfRange, "write the sizes in Mi or Gi"},
		{32 * mib, 20e6, codes.InvalidArgument, "a request of 32Mi with a limit of 20M"},
	} {
		v := r.claim("capped", "ext4", c.request)
		v.request.CapacityRange.LimitBytes = c.limit
		wantCode(t, v.create(), c.code, c.message)
	}
}
