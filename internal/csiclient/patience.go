package csiclient

import (
	"cmp"
	"fmt"
	"sync"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/rules/stock"
)

// callers says whose timeout a method has.
var callers = map[string]stock.Sidecar{
	"CreateVolume":              stock.Provisioner,
	"DeleteVolume":              stock.Provisioner,
	"GetCapacity":               stock.Provisioner,
	"ControllerPublishVolume":   stock.Attacher,
	"ControllerUnpublishVolume": stock.Attacher,
	"ListVolumes":               stock.Attacher,
	"ControllerExpandVolume":    stock.Resizer,
	"ControllerModifyVolume":    stock.Resizer,
	"CreateSnapshot":            stock.Snapshotter,
	"DeleteSnapshot":            stock.Snapshotter,
	"ListSnapshots":             stock.Snapshotter,
	"GetSnapshot":               stock.Snapshotter,
	"CreateVolumeGroupSnapshot": stock.Snapshotter,
	"DeleteVolumeGroupSnapshot": stock.Snapshotter,
	"GetVolumeGroupSnapshot":    stock.Snapshotter,
}

// mostRemembered bounds the memory of calls that timed out and were never repeated.
const mostRemembered = 4096

// patience knows how long each call may take, and which have already run out of time.
type patience struct {
	usual    time.Duration
	separate map[stock.Sidecar]time.Duration

	mu       sync.Mutex
	timedOut map[[2]string]bool
}

func (p *patience) limit(method string) time.Duration {
	return cmp.Or(p.separate[callers[method]], p.usual)
}

// advise notes how a call ended, and returns advice if it has run out of time before and still has no answer.
func (p *patience) advise(method, subject string, code codes.Code, took time.Duration) string {
	caller, limit, call := callers[method], p.limit(method), [2]string{method, subject}
	if caller == "" {
		return ""
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	before := p.timedOut[call]
	switch {
	// The driver is told the deadline, and may report it a moment early.
	case code == codes.DeadlineExceeded && took > limit/10*9:
		if p.timedOut == nil || len(p.timedOut) == mostRemembered {
			p.timedOut = map[[2]string]bool{}
		}
		p.timedOut[call] = true
	case code == codes.Aborted:
		// The driver is still busy with the earlier call, which it may yet give up.
	default:
		delete(p.timedOut, call)
		return ""
	}
	if !before {
		return ""
	}
	return fmt.Sprintf("; an earlier call got no answer in %s. "+
		"If the driver starts over each time, give stowage controller --csi-timeout=%s=%s", limit, caller, 5*limit)
}
