package move

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// gathering is how long a move waits for those of the claims that must go with it.
const gathering = 10 * time.Second

// Later is an error of Plan that passes by itself.
type Later string

func (l Later) Error() string { return string(l) }

// IsLater reports whether a move that cannot be planned now should wait.
func IsLater(err error) bool { return errors.As(err, new(Later)) }

// Plan returns the transfer that a move needs, or why it cannot have one. For a failover that is the standby's, changed.
func (w *World) Plan(move *api.VolumeMove) (*api.VolumeTransfer, error) {
	name := move.Spec.Claim.Name
	claim, volume := w.Claims[name], w.VolumeOf(name)
	switch {
	case claim == nil:
		return nil, fmt.Errorf("claim %s does not exist", name)
	case claim.UID != move.Spec.Claim.UID:
		return nil, fmt.Errorf("claim %s is not the one that the move was made for", name)
	case w.moving(name):
		return nil, Later("waiting for the claim's last move to end")
	case claim.DeletionTimestamp != nil:
		return nil, fmt.Errorf("claim %s is being deleted", name)
	case volume != nil && claim.Status.Phase == corev1.ClaimLost:
		return nil, Later(fmt.Sprintf("waiting for claim %s to be bound again", name))
	case !inspect.Bound(claim, volume):
		return nil, fmt.Errorf("claim %s is not bound, so it has no volume to move", name)
	case volume.DeletionTimestamp != nil:
		return nil, fmt.Errorf("volume %s is being deleted", volume.Name)
	case ephemeral(claim):
		return nil, fmt.Errorf("claim %s is an ephemeral volume, and goes with its pod", name)
	}
	if err := checkRestart(w.Users(name), move.Spec.Force); err != nil {
		return nil, err
	}
	t := newTransfer("move-"+string(move.UID), claim, volume)
	t.Spec.Move, t.Spec.Force, t.Spec.BytesPerSecond = move.UID, move.Spec.Force, move.Spec.BytesPerSecond
	switch {
	case move.Spec.ToClass != "":
		return t, w.planImport(t, move.Spec)
	case w.NodeOf(name) == "" && PathOf(volume) != "":
		return nil, fmt.Errorf("volume %s is a directory of its host: bring it in first, with --to-class", volume.Name)
	case w.NodeOf(name) == "":
		return nil, fmt.Errorf("volume %s is not a volume of %s on one node", volume.Name, api.Driver)
	case move.Spec.FromStandby:
		return w.planFailover(move)
	}
	return t, w.planMove(t, move)
}

func newTransfer(name string, claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) *api.VolumeTransfer {
	return &api.VolumeTransfer{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, Labels: map[string]string{api.NamespaceLabel: claim.Namespace}, Finalizers: []string{api.MoveFinalizer},
		},
		Spec: api.TransferSpec{
			Purpose: api.ForMove, Stage: api.Copying, Namespace: claim.Namespace, Claim: api.Reference{Name: claim.Name, UID: claim.UID},
			Volume: volume.Name, Handle: handleOf(volume),
		},
	}
}

func (w *World) planMove(t *api.VolumeTransfer, move *api.VolumeMove) error {
	spec, name := &t.Spec, move.Name
	volume, standby := w.VolumeOf(name), w.StandbyOf(w.Claims[name])
	spec.FromNode, spec.ToNode, spec.ToPool = w.NodeOf(name), move.Spec.ToNode, cmp.Or(move.Spec.ToPool, PoolOf(volume))
	if spec.ToNode == "" && move.Spec.ToPool != "" {
		spec.ToNode = spec.FromNode
	}
	unanswered := w.find(func(o *api.VolumeTransfer) bool {
		return o.Spec.Handle == spec.Handle && at(o, api.Dropping) && o.Status.Source.Phase != Abandoned
	})
	var err error
	switch {
	case !w.up(spec.FromNode) && standby != nil:
		return fmt.Errorf("node %s, which has the volume, is not ready: wait for it, or use --from-standby", spec.FromNode)
	case !w.up(spec.FromNode):
		return fmt.Errorf("node %s, which has the volume, is not ready", spec.FromNode)
	case spec.ToNode == spec.FromNode && spec.ToPool == PoolOf(volume):
		return fmt.Errorf("the volume is in pool %s of node %s already", spec.ToPool, spec.ToNode)
	case unanswered != nil:
		return Later(fmt.Sprintf("waiting for node %s to drop the transfer %s", spec.FromNode, unanswered.Name))
	case spec.ToNode == spec.FromNode:
		_, err = w.spare(spec.ToNode, []string{name}, spec.ToPool)
		err = cmp.Or(w.checkNode(spec.ToNode, []string{name}), err)
	default:
		err = w.planGroup(spec, move)
	}
	if standby != nil && standby.Spec.ToNode == spec.ToNode && standby.Spec.ToPool == spec.ToPool && standby.Spec.Handle == spec.Handle {
		spec.Base = standby.Name
	}
	return err
}

// planGroup gives all of a group's moves one node: the first to be planned chooses it.
func (w *World) planGroup(spec *api.TransferSpec, move *api.VolumeMove) (err error) {
	group, chosen := w.Group(move.Name), false
	// The pod that ties them may be gone for a moment.
	if o := w.find(func(o *api.VolumeTransfer) bool { return awaits(o, move.UID) }); o != nil && spec.ToNode == "" {
		spec.ToNode, chosen = o.Spec.ToNode, true
	}
	for _, name := range without(group, move.Name) {
		other := w.Moves[name]
		if other == nil || other.Status.Phase.Ended() || other.DeletionTimestamp != nil {
			problem := fmt.Sprintf("claim %s shares a pod with claim %s, and both must move", move.Name, name)
			if w.Now.Sub(move.CreationTimestamp.Time) < gathering {
				return Later(problem)
			}
			return errors.New(problem)
		}
		theirs := other.Spec.ToNode
		if t := w.TransferOf(other.UID); t != nil {
			theirs, chosen = t.Spec.ToNode, true
		}
		spec.ToNode = cmp.Or(spec.ToNode, theirs)
		if theirs != "" && theirs != spec.ToNode || spec.ToNode == spec.FromNode {
			return fmt.Errorf("claim %s shares a pod with claim %s, whose move is to node %s", move.Name, name, theirs)
		}
		spec.With = append(spec.With, api.Reference{Name: name, UID: other.UID})
	}
	if spec.ToNode == "" {
		spec.ToNode, err = w.pick(group, move.Spec.ToPool)
		return err
	}
	// Once another has begun, the node's figure may count it.
	if !chosen {
		_, err = w.spare(spec.ToNode, group, move.Spec.ToPool)
	}
	return cmp.Or(w.checkNode(spec.ToNode, group), err)
}
