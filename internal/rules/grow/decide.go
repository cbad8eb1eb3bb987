package grow

import (
	"encoding/json"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// Step is what to do next. From Grow on, it is also the reason of an event.
type Step string

// The steps.
const (
	// Ignore is for a claim that has no policy, or no volume to grow.
	Ignore Step = "Ignore"
	// Watch means to decide again at the next reading.
	Watch Step = "Watch"
	// Grow means to call Plan.Apply.
	Grow Step = "AutoGrow"

	AtLimit     Step = "AutoGrowAtLimit"
	Invalid     Step = "AutoGrowInvalid"
	Unsupported Step = "AutoGrowUnsupported"
	Failed      Step = "AutoGrowFailed"
	// OverQuota is what Grow turns into if the API server refuses it for that.
	OverQuota Step = "AutoGrowQuota"
)

// kubeletPatience is well past the two minutes within which a kubelet measures a volume again.
const kubeletPatience = 5 * time.Minute

// Facts are what Decide looks at. Volume and Class may be nil.
type Facts struct {
	Claim  *corev1.PersistentVolumeClaim
	Volume *corev1.PersistentVolume
	Class  *storagev1.StorageClass

	// Kubelet is the latest reading of another driver's volume, if there is one.
	Kubelet Reading
	// Unread says why a volume in use has none, and UnreadFor for how long.
	Unread    error
	UnreadFor time.Duration
	// Forbidden means that the kubelet may not be asked, which no waiting mends.
	Forbidden bool
	// Since is when the claim was first seen with its present capacity. An earlier reading may be of a smaller volume.
	Since time.Time
}

// Plan is a step and its reason.
type Plan struct {
	Step   Step
	Reason string
	// Size is the new request.
	Size resource.Quantity
	mark grown
}

// Decide returns the next step for a claim.
func Decide(f Facts) Plan {
	claim := f.Claim
	policy, err := PolicyOf(claim, f.Class)
	switch {
	case claim.DeletionTimestamp != nil || policy == nil && err == nil:
		return Plan{Step: Ignore}
	case err != nil:
		return Plan{Step: Invalid, Reason: "Auto-grow is off, since " + err.Error()}
	case !inspect.Bound(claim, f.Volume):
		return Plan{Step: Ignore}
	case f.Class == nil:
		return Plan{Step: Unsupported, Reason: "Auto-grow needs a StorageClass with allowVolumeExpansion: true, and the PVC has none"}
	case !ptr.Deref(f.Class.AllowVolumeExpansion, false):
		return Plan{Step: Unsupported, Reason: "Auto-grow needs allowVolumeExpansion: true in StorageClass " + f.Class.Name}
	case inspect.VolumeMode(claim.Spec.VolumeMode) == corev1.PersistentVolumeBlock:
		return Plan{Step: Unsupported, Reason: "Auto-grow cannot tell how full a raw block volume is"}
	case expansion.Growing(claim):
		return Plan{Step: Watch}
	case IsLocal(f.Volume):
		return policy.act(f, posted(claim, f.Volume))
	case f.Forbidden:
		return Plan{Step: Failed, Reason: "Auto-grow needs the right to get nodes/proxy to measure another driver's volume: " +
			"set autoGrow.otherDrivers=true in the chart, which lets the controller reach every kubelet"}
	case f.Unread != nil && f.UnreadFor > kubeletPatience:
		return Plan{Step: Failed, Reason: "Auto-grow cannot tell how full the volume is: " + f.Unread.Error()}
	case !f.Kubelet.Time.After(f.Since):
		return Plan{Step: Watch}
	case policy.Reached(f.Kubelet) && spent(claim, f.Volume, f.Kubelet):
		return Plan{Step: Failed, Reason: "The PVC has grown, but its filesystem shows no more room. Auto-grow waits until it does"}
	}
	return policy.act(f, f.Kubelet)
}

func (p *Policy) act(f Facts, r Reading) Plan {
	size := *f.Claim.Status.Capacity.Storage()
	switch {
	case !p.Reached(r):
		return Plan{Step: Watch}
	case amount.Compare(size, p.Limit) >= 0:
		return Plan{Step: AtLimit, Reason: fmt.Sprintf("The volume is %g%% full or more, and has reached its limit of %s: "+
			"free some space, or raise %s", p.At, &p.Limit, LimitAnnotation)}
	}
	what, fill := "bytes", r.Bytes
	if r.Inodes.Percent() > fill.Percent() {
		what, fill = "inodes", r.Inodes
	}
	next := p.after(amount.Bytes(size))
	return Plan{
		Step: Grow, Size: next, mark: grown{formatVersion, f.Volume.UID, r.Bytes.Total},
		Reason: fmt.Sprintf("Growing from %s to %s, since %.0f%% of the %s are used", &size, &next, fill.Percent(), what),
	}
}

// Apply raises the claim's request.
func (p Plan) Apply(claim *corev1.PersistentVolumeClaim) {
	text, _ := json.Marshal(p.mark)
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, GrownAnnotation, string(text))
	claim.Spec.Resources.Requests[corev1.ResourceStorage] = p.Size
}
