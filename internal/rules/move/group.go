package move

import (
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/api"
)

// The volumes of one pod are a group, and arrive all or not at all. Each source gives its volume up without telling the target.
// Until all have, any fault takes them all back. From then on nothing does, and the target needs no source to promote them.

// Grouped reports whether a transfer's source must leave it to the controller to make the copy live.
func Grouped(t *api.VolumeTransfer) bool { return len(t.Spec.With) > 0 }

// allGivenUp reports whether a group has passed the point of no return. A source that has finished no longer says Committed.
func (w *World) allGivenUp(t *api.VolumeTransfer) bool {
	return Grouped(t) && committed(t) && w.laggard(t, func(o *api.VolumeTransfer) bool {
		return at(o, api.Promoting, api.Finishing, api.Finished) || at(o, api.HandingOver) && committed(o)
	}) == ""
}

func awaits(t *api.VolumeTransfer, move types.UID) bool {
	return !undoing(t) && slices.ContainsFunc(t.Spec.With, func(other api.Reference) bool { return other.UID == move })
}

// stranger returns a transfer that belongs to another's group and is not on its list, since that was made while they had no pod.
func (w *World) stranger(t *api.VolumeTransfer) *api.VolumeTransfer {
	return w.find(func(o *api.VolumeTransfer) bool {
		claim := o.Spec.Claim.Name
		alike := o.Spec.Purpose == api.ForMove && at(o, api.Copying) && o.Spec.FromNode == t.Spec.FromNode && o.Spec.ToNode == t.Spec.ToNode
		tied := alike && t.Spec.FromNode != t.Spec.ToNode && slices.Contains(w.Group(t.Spec.Claim.Name), claim)
		return (tied || awaits(o, t.Spec.Move)) && !slices.Contains(groupOf(t), claim)
	})
}

// groupOf returns the claims that a transfer was planned with, its own included.
func groupOf(t *api.VolumeTransfer) []string {
	group := []string{t.Spec.Claim.Name}
	for _, other := range t.Spec.With {
		group = append(group, other.Name)
	}
	return group
}

// laggard returns a claim of the group whose transfer does not exist or fails a test, or "".
func (w *World) laggard(t *api.VolumeTransfer, ready func(*api.VolumeTransfer) bool) string {
	i := slices.IndexFunc(t.Spec.With, func(other api.Reference) bool {
		theirs := w.TransferOf(other.UID)
		return theirs == nil || !ready(theirs)
	})
	if i < 0 {
		return ""
	}
	return t.Spec.With[i].Name
}
