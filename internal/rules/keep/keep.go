// Package keep decides how long the volume of a deleted claim stays, with its data, before its disk is deleted.
package keep

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/api"
)

const (
	// Parameter is the class's parameter, which the driver passes on to the volume's attributes.
	Parameter = "keepDeleted"
	// UntilAnnotation holds a time in RFC 3339, Now or Forever. An administrator may change it.
	UntilAnnotation = api.Driver + "/keep-until"
	// Now ends the keeping. No disk is deleted before its volume says so, and no restore takes a volume
	// that does. Both writes are guarded by the volume's version, so only one of the two can happen.
	Now = "now"
	// Forever keeps the volume until the annotation changes.
	Forever = "forever"

	// claimAnnotation ties UntilAnnotation to one claim, so that a volume which is bound again by hand gets its full time again.
	claimAnnotation = api.Driver + "/kept-for"
	day             = 24 * time.Hour
)

// Parse reads the value of Parameter: a Go duration, or whole days such as 7d. Zero keeps nothing.
func Parse(value string) (time.Duration, error) {
	period, err := time.ParseDuration(value)
	if digits, inDays := strings.CutSuffix(value, "d"); inDays {
		var days uint64
		days, err = strconv.ParseUint(digits, 10, 64)
		if period = time.Duration(days) * day; days > uint64(math.MaxInt64/day) {
			err = strconv.ErrRange
		}
	}
	if err != nil || period < 0 {
		return 0, fmt.Errorf("%s is %q: want a time such as 30m, 24h or 7d", Parameter, value)
	}
	return period, nil
}

// State says whether a volume is kept, and until when.
type State struct {
	// Kept stays true past Until, until the volume's node has marked the volume.
	Kept bool
	// Until is zero if no end is known.
	Until time.Time
	// Problem is a value that cannot be read. It keeps the volume without an end.
	Problem error
}

// Of returns the state of any volume. Only a Released one with the policy Delete is ever kept.
func Of(volume *corev1.PersistentVolume) State {
	if volume.Status.Phase != corev1.VolumeReleased {
		return State{}
	}
	return OnceReleased(volume)
}

// OnceReleased is Of for a volume whose phase may not show yet that its claim has gone.
func OnceReleased(volume *corev1.PersistentVolume) State {
	source, ref := volume.Spec.CSI, volume.Spec.ClaimRef
	if source == nil || source.Driver != api.Driver || ref == nil || ref.UID == "" {
		return State{}
	}
	value, asked := source.VolumeAttributes[Parameter]
	if !asked || volume.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete {
		return State{}
	}
	period, err := Parse(value)
	switch until, marked := mark(volume); {
	case err == nil && period == 0, until == Now:
		return State{}
	case until == Forever:
		return State{Kept: true}
	case marked:
		end, err := time.Parse(time.RFC3339, until)
		if err != nil {
			err = fmt.Errorf("%s is %q: want %s, %s or a time such as 2030-01-31T12:00:00Z", UntilAnnotation, until, Now, Forever)
		}
		return State{Kept: true, Until: end, Problem: err}
	case err != nil || ReleasedAt(volume).IsZero():
		return State{Kept: true, Problem: err}
	}
	return State{Kept: true, Until: ReleasedAt(volume).Add(period)}
}

// ReleasedAt returns when a volume was released, by the API server's clock, or zero.
func ReleasedAt(volume *corev1.PersistentVolume) time.Time {
	if at := volume.Status.LastPhaseTransitionTime; at != nil && volume.Status.Phase == corev1.VolumeReleased {
		return at.Time
	}
	return time.Time{}
}

// Phrase completes "the volume is kept".
func (s State) Phrase() string {
	if s.Until.IsZero() {
		return "until further notice"
	}
	return "until " + format(s.Until)
}

// Next returns the value that a kept volume's UntilAnnotation needs now, or "" if it has the right one.
func Next(volume *corev1.PersistentVolume, now time.Time) string {
	state := Of(volume)
	switch _, marked := mark(volume); {
	case !state.Kept || state.Problem != nil:
		return ""
	case !state.Until.IsZero() && !now.Before(state.Until):
		return Now
	case marked:
		return ""
	case state.Until.IsZero():
		period, _ := Parse(volume.Spec.CSI.VolumeAttributes[Parameter])
		return format(now.Add(period))
	}
	return format(state.Until)
}

// Mark sets UntilAnnotation for the claim that the volume names.
func Mark(volume *corev1.PersistentVolume, until string) {
	metav1.SetMetaDataAnnotation(&volume.ObjectMeta, UntilAnnotation, until)
	metav1.SetMetaDataAnnotation(&volume.ObjectMeta, claimAnnotation, string(volume.Spec.ClaimRef.UID))
}

// Unmark undoes Mark.
func Unmark(volume *corev1.PersistentVolume) {
	delete(volume.Annotations, UntilAnnotation)
	delete(volume.Annotations, claimAnnotation)
}

func mark(volume *corev1.PersistentVolume) (until string, marked bool) {
	if claim, tied := volume.Annotations[claimAnnotation]; tied && claim != string(volume.Spec.ClaimRef.UID) {
		return "", false
	}
	until, marked = volume.Annotations[UntilAnnotation]
	return until, marked
}

func format(t time.Time) string { return t.UTC().Format(time.RFC3339) }
