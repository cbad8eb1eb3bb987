package grow

import (
	"encoding/json"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/amount"
)

const (
	// FillingAnnotation is on a volume of the local driver while its node finds it past its claim's threshold. A node may
	// write its own volumes and no claim's request, so this is how it asks, and the limit is out of its reach.
	FillingAnnotation = api.Driver + "/filling"
	// GrownAnnotation on a claim remembers the reading on which it last grew. It is written together with the request.
	GrownAnnotation = api.Driver + "/grown"

	// formatVersion is that of both. Any other counts as no annotation.
	formatVersion = 1
)

// Reading is how full a volume was found.
type Reading struct {
	Bytes  amount.Fill `json:"bytes"`
	Inodes amount.Fill `json:"inodes"`
	// Time is by a kubelet's clock. The local driver's readings need none.
	Time time.Time `json:"-"`
}

// IsLocal reports whether a volume's own node measures it, so that its kubelet need not be asked.
func IsLocal(volume *corev1.PersistentVolume) bool {
	return volume.Spec.CSI != nil && volume.Spec.CSI.Driver == api.Driver
}

type filling struct {
	Version int       `json:"version"`
	Claim   types.UID `json:"claim"`
	// Capacity is what the claim had reached before the reading was taken, so a later expansion voids the reading.
	Capacity int64 `json:"capacity"`
	Reading
}

func fillingOf(claim *corev1.PersistentVolumeClaim, r Reading) filling {
	return filling{formatVersion, claim.UID, amount.Bytes(*claim.Status.Capacity.Storage()), r}
}

// posted returns the reading on a volume, if that is of the claim at its present size.
func posted(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) Reading {
	var found filling
	if json.Unmarshal([]byte(volume.Annotations[FillingAnnotation]), &found) != nil || found != fillingOf(claim, found.Reading) {
		return Reading{}
	}
	return found.Reading
}

// Post puts a reading on a volume, or takes the last one off. It leaves one that calls for the same step,
// so a volume that stays full costs no writes. The claim must have been read before the volume was measured.
func (p *Policy) Post(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, r Reading) {
	switch {
	case !p.Reached(r):
		delete(volume.Annotations, FillingAnnotation)
	case !p.Reached(posted(claim, volume)):
		text, _ := json.Marshal(fillingOf(claim, r))
		metav1.SetMetaDataAnnotation(&volume.ObjectMeta, FillingAnnotation, string(text))
	}
}

// Pause returns how long a volume may go unmeasured: the time in which a fast writer would reach the threshold.
func (p *Policy) Pause(r Reading) time.Duration {
	const bytesPerSecond, inodesPerSecond = 200e6, 50e3
	left := func(f amount.Fill) float64 { return (p.At - f.Percent()) / 100 * float64(f.Used+f.Available) }
	if !r.Bytes.Known() {
		// No pod has it yet.
		return 3 * time.Second
	}
	seconds := left(r.Bytes) / bytesPerSecond
	if r.Inodes.Known() {
		seconds = min(seconds, left(r.Inodes)/inodesPerSecond)
	}
	return time.Duration(min(max(seconds, 0.5), 30) * float64(time.Second))
}

type grown struct {
	Version int       `json:"version"`
	Volume  types.UID `json:"volume"`
	// From is the size of the filesystem in the reading.
	From int64 `json:"from"`
}

// spent reports a reading that shows no more room than the one on which the claim last grew. It trusts no clock.
func spent(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, r Reading) bool {
	var last grown
	return json.Unmarshal([]byte(claim.Annotations[GrownAnnotation]), &last) == nil &&
		last.Version == formatVersion && last.Volume == volume.UID && r.Bytes.Total <= last.From
}
