package move

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/locality"
	rules "github.com/stowage/stowage/internal/rules/move"
	"github.com/stowage/stowage/internal/rules/restore"
)

// ErrSomeStay ends a run over many volumes that has listed those which it could not move.
var ErrSomeStay = errors.New("some volumes were not moved")

// FromNode empties a node, a number of pods' volumes at a time.
func (m *Mover) FromNode(ctx context.Context, name string, atOnce int) error {
	var node corev1.Node
	if err := m.api.Get(ctx, client.ObjectKey{Name: name}, &node); err != nil {
		return fmt.Errorf("find node %s: %w", name, err)
	}
	if !node.Spec.Unschedulable {
		m.say("Node %s is not cordoned, so it may get new volumes meanwhile", name)
	}
	err := m.all(ctx, atOnce, func(volume *corev1.PersistentVolume) bool {
		tied := rules.PathOf(volume) != "" && volume.Spec.NodeAffinity != nil && locality.Reaches(node.Labels, volume)
		return tied || restore.NodeOf(volume) == name
	})
	if err != nil && !errors.Is(err, ErrSomeStay) {
		return err
	}
	if err := m.listCopies(ctx, name); err != nil {
		return err
	}
	return err
}

// FromClass imports every bound volume of a class.
func (m *Mover) FromClass(ctx context.Context, class string, atOnce int) error {
	return m.all(ctx, atOnce, func(volume *corev1.PersistentVolume) bool {
		return storagehelpers.GetPersistentVolumeClass(volume) == class && volume.Status.Phase == corev1.VolumeBound
	})
}

// listCopies names the data on a node that is no claim's volume.
func (m *Mover) listCopies(ctx context.Context, node string) error {
	var contents snapshotv1.VolumeSnapshotContentList
	err := m.api.List(ctx, &contents, client.MatchingLabels{locality.ContentLabel: locality.LabelValue(node)})
	if err != nil && !meta.IsNoMatchError(err) {
		return fmt.Errorf("list the snapshots on node %s: %w", node, err)
	}
	for _, content := range contents.Items {
		if locality.IsBackup(&content) {
			continue
		}
		ref := content.Spec.VolumeSnapshotRef
		m.say("Snapshot %s/%s stays on node %s: restore it to a new claim and move that, or it goes with the node",
			ref.Namespace, ref.Name, node)
	}
	var transfers api.VolumeTransferList
	if err := m.api.List(ctx, &transfers); err != nil {
		return fmt.Errorf("list the standbys on node %s: %w", node, err)
	}
	for _, t := range transfers.Items {
		switch spec := t.Spec; {
		case spec.Stage == api.Refreshing && spec.ToNode == node:
			m.say("The standby of claim %s/%s stays on node %s: delete volumetransfer/%s to have it placed again",
				spec.Namespace, spec.Claim.Name, node, t.Name)
		case spec.Stage == api.Retired && spec.FromNode == node:
			m.say("A stale copy of claim %s/%s stays on node %s until you delete volumetransfer/%s",
				spec.Namespace, spec.Claim.Name, node, t.Name)
		}
	}
	return nil
}

// tally is the outcome of each claim or volume that a run has taken up.
type tally struct {
	mu       sync.Mutex
	outcomes map[string]error
}

func (t *tally) note(subject string, outcome error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.outcomes[subject] = outcome
}

func (t *tally) has(subject string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	_, has := t.outcomes[subject]
	return has
}

// all plans each claim only when its turn has come, so that it sees the room which the earlier ones have left.
func (m *Mover) all(ctx context.Context, atOnce int, chosen func(*corev1.PersistentVolume) bool) error {
	var volumes corev1.PersistentVolumeList
	if err := m.api.List(ctx, &volumes); err != nil {
		return fmt.Errorf("list the volumes: %w", err)
	}
	run, turns := &tally{outcomes: map[string]error{}}, make(chan struct{}, atOnce)
	var following sync.WaitGroup
	for i := range volumes.Items {
		volume := &volumes.Items[i]
		if !chosen(volume) {
			continue
		}
		if volume.Spec.ClaimRef == nil || volume.Status.Phase != corev1.VolumeBound {
			run.note("volume "+volume.Name, fmt.Errorf("it is %s, and only a claim's volume can move", volume.Status.Phase))
			continue
		}
		key := client.ObjectKey{Namespace: volume.Spec.ClaimRef.Namespace, Name: volume.Spec.ClaimRef.Name}
		if run.has("claim " + key.String()) {
			continue
		}
		turns <- struct{}{}
		p, err := m.start(ctx, key)
		if err != nil {
			p = new(plan)
			run.note("claim "+key.String(), err)
		}
		for _, move := range p.moves {
			run.note("claim "+client.ObjectKeyFromObject(move).String(), nil)
		}
		following.Go(func() {
			defer func() { <-turns }()
			if m.DryRun {
				return
			}
			for i, outcome := range m.followAll(ctx, p) {
				run.note("claim "+client.ObjectKeyFromObject(p.moves[i]).String(), outcome)
			}
		})
	}
	following.Wait()
	if ctx.Err() != nil {
		return errors.New("the moves that have begun go on in the cluster: run the command again for the rest")
	}
	return m.sumUp(run.outcomes)
}

func (m *Mover) sumUp(outcomes map[string]error) error {
	moved, verb := 0, "Moved"
	for _, subject := range slices.Sorted(maps.Keys(outcomes)) {
		if outcomes[subject] == nil {
			moved++
		} else {
			m.say("Not moved: %s: %v", subject, outcomes[subject])
		}
	}
	if m.DryRun {
		verb = "Would move"
	}
	m.say("%s %d of %d volumes", verb, moved, len(outcomes))
	if moved < len(outcomes) {
		return ErrSomeStay
	}
	return nil
}
