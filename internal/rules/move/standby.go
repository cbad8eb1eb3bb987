package move

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// The annotations that ask for a standby. A claim's take the place of its class's.
const (
	// StandbyAnnotation holds the time between refreshes, or "off".
	StandbyAnnotation = api.Driver + "/standby"
	// StandbyNodeAnnotation names the standby's node. It counts only while the volume is on another.
	StandbyNodeAnnotation = api.Driver + "/standby-node"
)

type wish struct {
	interval time.Duration
	node     string
}

func annotation(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, key string) string {
	if class == nil {
		return claim.Annotations[key]
	}
	return cmp.Or(claim.Annotations[key], class.Annotations[key])
}

// MentionsStandby reports whether a claim or its class, which may be nil, says anything of a standby.
func MentionsStandby(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) bool {
	return annotation(claim, class, StandbyAnnotation) != ""
}

func (w *World) standbyWish(claim *corev1.PersistentVolumeClaim) (wish, error) {
	if claim == nil {
		return wish{}, nil
	}
	class := w.Classes[storagehelpers.GetPersistentVolumeClaimClass(claim)]
	text := annotation(claim, class, StandbyAnnotation)
	if text == "" || text == "off" {
		return wish{}, nil
	}
	interval, err := time.ParseDuration(text)
	if err != nil || interval < time.Second {
		return wish{}, fmt.Errorf("%s is %.40q: want off, or a time of 1s or more such as 5m", StandbyAnnotation, text)
	}
	node := annotation(claim, class, StandbyNodeAnnotation)
	if node == w.NodeOf(claim.Name) {
		node = ""
	}
	return wish{interval.Truncate(time.Second), node}, nil
}

// ForStandby returns the step that gives a claim the standby that it lacks, or why it cannot have one.
func (w *World) ForStandby(name string) (Step, error) {
	claim, volume := w.Claims[name], w.VolumeOf(name)
	wish, err := w.standbyWish(claim)
	if standby := w.StandbyOf(claim); standby != nil && err == nil && (standby.Status.Source.Refused || standby.Status.Target.Refused) {
		return Step{}, errors.New(trouble(standby))
	}
	if wish.interval == 0 || claim.DeletionTimestamp != nil || !inspect.Bound(claim, volume) ||
		w.StandbyOf(claim) != nil || w.moving(name) {
		return Step{}, err
	}
	group := w.Group(name)
	switch class := w.Classes[volume.Spec.StorageClassName]; {
	case w.NodeOf(name) == "" || class != nil && class.Parameters["backend"] == "directory":
		return Step{}, fmt.Errorf("only an image volume of %s can have a standby", api.Driver)
	case wish.node == "":
		wish.node, err = w.pick(group, "")
	default:
		err = w.checkNode(wish.node, group)
	}
	if err != nil {
		return Step{}, err
	}
	// The name is the same after a crash, and another for each volume and node.
	identity := sha256.Sum256(fmt.Append(nil, claim.UID, handleOf(volume), "/", wish.node))
	t := newTransfer(fmt.Sprintf("standby-%.16x", identity), claim, volume)
	if w.find(func(o *api.VolumeTransfer) bool { return o.Name == t.Name }) != nil {
		return wait("the last standby is being deleted"), nil
	}
	spec := &t.Spec
	spec.Purpose, spec.Stage, spec.IntervalSeconds = api.ForStandby, api.Refreshing, int64(wish.interval/time.Second)
	spec.FromNode, spec.ToNode, spec.ToPool = w.NodeOf(name), wish.node, PoolOf(volume)
	return do(Create, t, "the claim asks for a standby"), nil
}

// moving reports whether a claim's PV may be about to change.
func (w *World) moving(claim string) bool {
	return w.find(func(t *api.VolumeTransfer) bool { return t.Spec.Claim.Name == claim && !settled(t) }) != nil
}

func (w *World) refreshing(t *api.VolumeTransfer) Step {
	claim, volume := w.claim(t), w.Volumes[t.Spec.Volume]
	wish, unreadable := w.standbyWish(claim)
	heir := w.find(func(o *api.VolumeTransfer) bool { return o.Spec.Base == t.Name && !undoing(o) })
	switch {
	case claim == nil:
		return undo(t, api.Dropping, "the claim was deleted")
	case heir != nil && heir.Status.Target.Phase != "" && heir.Status.Target.Phase != Waiting:
		return undo(t, api.Dropping, "a move has taken the standby over")
	case t.DeletionTimestamp != nil:
		return undo(t, api.Dropping, "the transfer was deleted")
	// A slip of the pen, or a class that is being made again, must not cost the only copy that is left.
	case w.moving(claim.Name), unreadable != nil, !w.up(t.Spec.FromNode):
	case wish.interval == 0:
		return undo(t, api.Dropping, "the claim asks for no standby")
	case volume != nil && handleOf(volume) != t.Spec.Handle:
		return undo(t, api.Dropping, "the volume has moved")
	case wish.node != "" && wish.node != t.Spec.ToNode && w.up(wish.node), w.Nodes[t.Spec.ToNode] == nil:
		return undo(t, api.Dropping, "the standby must be on another node")
	case wish.interval != Interval(t):
		return update(t, "the interval has changed", func(t *api.VolumeTransfer) {
			t.Spec.IntervalSeconds = int64(wish.interval / time.Second)
		})
	}
	return wait("%s", cmp.Or(w.hitch(t), "the standby is refreshed every "+Interval(t).String()))
}

// Interval returns the time between a standby's refreshes.
func Interval(t *api.VolumeTransfer) time.Duration {
	return time.Duration(t.Spec.IntervalSeconds) * time.Second
}

// Age returns how much would be lost with a standby's source. One that has never been whole is as old as its transfer.
func Age(t *api.VolumeTransfer, now time.Time) time.Duration {
	return max(0, now.Sub(cmp.Or(t.Status.Target.AsOf, t.CreationTimestamp).Time))
}

func (w *World) planFailover(move *api.VolumeMove) (*api.VolumeTransfer, error) {
	group, own := w.Group(move.Name), w.StandbyOf(w.Claims[move.Name])
	if from := w.NodeOf(move.Name); w.up(from) {
		return nil, fmt.Errorf("node %s, which has the volume, is ready: a move without --from-standby loses nothing", from)
	}
	for _, name := range append([]string{move.Name}, group...) {
		standby := w.StandbyOf(w.Claims[name])
		if other := w.Moves[name]; standby == nil && other != nil && other.Spec.FromStandby {
			standby = w.TransferOf(other.UID)
		}
		switch {
		case standby == nil || standby.Spec.Handle != handleOf(w.VolumeOf(name)):
			return nil, fmt.Errorf("claim %s has no standby", name)
		case at(standby, api.Refreshing) && standby.Status.Target.AsOf.IsZero():
			return nil, fmt.Errorf("the standby of claim %s has never been whole", name)
		case standby.Spec.ToNode != own.Spec.ToNode:
			return nil, fmt.Errorf("claim %s shares a pod with claim %s, whose standby is on another node", move.Name, name)
		}
	}
	t := own.DeepCopy()
	t.Spec.Purpose, t.Spec.Stage, t.Spec.Move, t.Spec.Force = api.ForFailover, api.Promoting, move.UID, move.Spec.Force
	volume := w.VolumeOf(move.Name)
	t.Spec.OldVolume, t.Spec.OldVolumeSpec = record(volume), w.Specs[volume.UID]
	return t, w.checkNode(t.Spec.ToNode, group)
}

// failingOver cannot be cancelled: from its first step on, the standby may be live.
func (w *World) failingOver(t *api.VolumeTransfer) Step {
	source, move := t.Status.Source, w.move(t.Spec.Claim.Name, t.Spec.Move)
	kept := fmt.Sprintf("the stale copy on node %s is kept until you delete volumetransfer/%s", t.Spec.FromNode, t.Name)
	switch {
	case at(t, api.Promoting) && live(t):
		return advance(t, api.Switching, "the standby is live")
	case unpromotable(t) && (move == nil || move.Status.Phase.Ended()):
		return update(t, trouble(t), func(t *api.VolumeTransfer) {
			t.Spec.Purpose, t.Spec.Stage, t.Spec.Move, t.Spec.OldVolume = api.ForStandby, api.Refreshing, "", nil
		})
	case at(t, api.Promoting):
		return wait("%s", cmp.Or(t.Status.Target.Trouble, "waiting for node "+t.Spec.ToNode+" to promote the standby"))
	case at(t, api.Switching):
		if step, done := w.replace(t, successor(t), t.Spec.ToNode); !done {
			return step
		}
		if holders := w.holders(t); len(holders) > 0 {
			return onPods(EvictAtOnce, holders)
		}
		return w.conclude(t, api.Retiring, kept)
	case w.writtenOff(t, t.Spec.FromNode), answered(source, Discard):
		return advance(t, api.Finished, "the stale copy is deleted")
	case at(t, api.Retiring) && answered(source, Retire):
		return advance(t, api.Retired, kept)
	}
	return wait("%s", kept)
}

func unpromotable(t *api.VolumeTransfer) bool {
	target := t.Status.Target
	return t.Spec.Purpose == api.ForFailover && at(t, api.Promoting) && target.Step == string(Promote) && target.Refused
}
