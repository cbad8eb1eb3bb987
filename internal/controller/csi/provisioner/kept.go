package provisioner

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/rules/keep"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// longestSleep lets a kept volume's timer catch up with a clock that was set, or a machine that slept.
const longestSleep = 10 * time.Minute

// postpone marks a kept volume with its end, and as due once that has come. It returns when to look again, or zero.
func (p *provisioner) postpone(ctx context.Context, volume *corev1.PersistentVolume) (time.Duration, error) {
	state, until := keep.Of(volume), keep.Next(volume, time.Now())
	switch {
	case state.Problem != nil:
		p.events.Eventf(volume, corev1.EventTypeWarning, "VolumeKept", "The data is kept %s, because %v", state.Phrase(), state.Problem)
		return 0, nil
	case until == "" && state.Until.IsZero():
		return 0, nil
	case until == "":
		return min(max(time.Until(state.Until), time.Millisecond), longestSleep), nil
	}

	// The phase lags behind a claim that has just taken the volume, and its time must not start yet.
	claim, err := read.ClaimOf(ctx, p.live, volume)
	if step, _ := provisioning.ForVolume(volume, provisioning.Users{Claim: claim}); err != nil || step != provisioning.Postpone {
		return time.Minute, err
	}
	marked, err := write.Object(ctx, p.cache, volume, func(next *corev1.PersistentVolume) { keep.Mark(next, until) })
	if err != nil {
		return 0, err
	}
	if ref := volume.Spec.ClaimRef; until == keep.Now {
		p.events.Event(volume, corev1.EventTypeNormal, "VolumeExpired", "The time for which the data was kept has passed")
	} else {
		p.events.Eventf(volume, corev1.EventTypeNormal, "VolumeKept",
			"The data is kept %s. To bring it back: stowage restore pvc/%s -n %s --from deleted",
			keep.Of(marked).Phrase(), ref.Name, ref.Namespace)
	}
	return 0, nil
}
