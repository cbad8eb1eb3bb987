package move

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/cluster/mover"
	"github.com/stowage/stowage/internal/controller/kit/read"
	rules "github.com/stowage/stowage/internal/rules/move"
)

var errNotServed = errors.New("the cluster does not serve VolumeMove: install or upgrade Stowage's chart, with moves.enabled")

// plan is the moves of one claim and of those that go with it, and what to tell the user of them.
type plan struct {
	moves []*api.VolumeMove
	lines []string
}

func (p *plan) add(format string, args ...any) {
	p.lines = append(p.lines, fmt.Sprintf(format, args...))
}

// plan asks the controller's own rules. A user who may see only the namespace leaves that to the controller.
func (m *Mover) plan(ctx context.Context, key client.ObjectKey) (*plan, error) {
	w, err := mover.Observer{Live: m.api, Cache: m.api}.Observe(ctx, key, true)
	switch {
	case meta.IsNoMatchError(err):
		return nil, errNotServed
	case apierrors.IsForbidden(err) && !m.DryRun && !m.Spec.FromStandby:
		return m.planBlind(ctx, key)
	case err != nil:
		return nil, err
	case w.Claims[key.Name] == nil && !underWay(w.Moves[key.Name]):
		return nil, fmt.Errorf("claim %s does not exist in namespace %s", key.Name, key.Namespace)
	case underWay(w.Moves[key.Name]):
		return m.join(w.Moves[key.Name])
	}
	p, group := new(plan), []string{key.Name}
	if m.leavesNode() && (m.Spec.ToNode == "" || m.Spec.ToNode != w.NodeOf(key.Name)) {
		group = w.Group(key.Name)
	}
	for _, name := range group {
		if underWay(w.Moves[name]) {
			return nil, fmt.Errorf("claim %s shares a pod with claim %s, which is being moved: %s",
				key.Name, name, cancelHint(w.Moves[name]))
		}
		// The rules tell moves apart by their UIDs.
		w.Moves[name] = m.draft(w.Claims[name])
		w.Moves[name].UID = types.UID("planned-" + name)
	}
	node := m.Spec.ToNode
	for _, name := range group {
		t, err := w.Plan(w.Moves[name])
		move := m.draft(w.Claims[name])
		p.moves = append(p.moves, move)
		switch {
		case rules.IsLater(err):
			p.add("Claim %s: %v", name, err)
			continue
		case err != nil:
			return nil, err
		case m.leavesNode() && !m.Spec.FromStandby:
			node = cmp.Or(node, t.Spec.ToNode)
			move.Spec.ToNode, w.Moves[name].Spec.ToNode = node, node
		}
		p.describe(w, t)
		m.noteSnapshots(ctx, p, t)
	}
	if len(group) > 1 {
		p.add("Claims %s share a pod, so they go together", strings.Join(group, " and "))
	}
	return p, nil
}

func (m *Mover) leavesNode() bool {
	return m.Spec.ToClass == "" && (m.Spec.ToNode != "" || m.Spec.ToPool == "")
}

func underWay(move *api.VolumeMove) bool { return move != nil && !move.Status.Phase.Ended() }

func cancelHint(move *api.VolumeMove) string {
	return fmt.Sprintf("wait for it, or cancel it with: kubectl delete volumemove %s -n %s", move.Name, move.Namespace)
}

// join follows a move that is under way, if it does what the user asks.
func (m *Mover) join(move *api.VolumeMove) (*plan, error) {
	has, wants := move.Spec, m.Spec
	if move.DeletionTimestamp != nil {
		return nil, fmt.Errorf("the last move of claim %s is still being cancelled: %s", move.Name, move.Status.Message)
	}
	if wants.ToNode != "" && wants.ToNode != has.ToNode || wants.ToPool != has.ToPool || wants.ToClass != has.ToClass ||
		wants.FromStandby != has.FromStandby {
		return nil, fmt.Errorf("another move of claim %s is under way: %s", move.Name, cancelHint(move))
	}
	return &plan{moves: []*api.VolumeMove{move}, lines: []string{"Claim " + move.Name + " is being moved already"}}, nil
}

func (m *Mover) draft(claim *corev1.PersistentVolumeClaim) *api.VolumeMove {
	move := &api.VolumeMove{ObjectMeta: metav1.ObjectMeta{Namespace: claim.Namespace, Name: claim.Name}, Spec: m.Spec}
	move.Spec.Claim = api.Reference{Name: claim.Name, UID: claim.UID}
	// An import outlives the claim that it begins with.
	if m.Spec.ToClass == "" {
		move.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "PersistentVolumeClaim", Name: claim.Name, UID: claim.UID}}
	}
	return move
}

// planBlind takes a claim's provisioner for a sign that its volume is local.
func (m *Mover) planBlind(ctx context.Context, key client.ObjectKey) (*plan, error) {
	var pods corev1.PodList
	if err := m.api.List(ctx, &pods, client.InNamespace(key.Namespace)); err != nil {
		return nil, err
	}
	p, w, names := new(plan), &rules.World{Pods: pods.Items}, []string{key.Name}
	for i := 0; i < len(names); i++ {
		claim, claimErr := read.Namespaced[corev1.PersistentVolumeClaim](ctx, m.api, key.Namespace, names[i])
		earlier, err := read.Namespaced[api.VolumeMove](ctx, m.api, key.Namespace, names[i])
		switch err = errors.Join(claimErr, err); {
		case err != nil:
			return nil, err
		case i == 0 && underWay(earlier):
			return m.join(earlier)
		case i == 0 && claim == nil:
			return nil, fmt.Errorf("claim %s does not exist in namespace %s", key.Name, key.Namespace)
		case slices.Index(names, names[i]) < i,
			i > 0 && (claim == nil || claim.Annotations[storagehelpers.AnnStorageProvisioner] != api.Driver):
			continue
		case m.leavesNode():
			names = append(names, w.Beside(claim.Name)...)
		}
		p.moves = append(p.moves, m.draft(claim))
		p.add("Claim %s: the controller makes the plan, since you may not read volumes and nodes", claim.Name)
	}
	return p, nil
}

func (p *plan) describe(w *rules.World, t *api.VolumeTransfer) {
	spec, volume := t.Spec, w.Volumes[t.Spec.Volume]
	claim := fmt.Sprintf("Claim %s/%s (%s)", spec.Namespace, spec.Claim.Name, size(rules.SizeOf(volume)))
	switch {
	case spec.Purpose == api.ForImport:
		p.add("%s: from %s on node %s to class %s", claim, rules.PathOf(volume), spec.FromNode, spec.NewVolume.Spec.StorageClassName)
		p.add("  The claim is made again under its name, with %s. The old data is kept", size(rules.SizeOf(spec.NewVolume)))
	case spec.Purpose == api.ForFailover:
		p.add("%s: from its standby on node %s, which is %s old", claim, spec.ToNode, rules.Age(t, w.Now).Round(time.Second))
		p.add("  What was written after %s stays on node %s, and is not merged",
			t.Status.Target.AsOf.UTC().Format(time.RFC3339), spec.FromNode)
	case spec.FromNode == spec.ToNode:
		p.add("%s: from pool %s to pool %s, on node %s", claim, rules.PoolOf(volume), spec.ToPool, spec.ToNode)
	default:
		p.add("%s: from node %s to node %s, pool %s", claim, spec.FromNode, spec.ToNode, spec.ToPool)
	}
	if spec.Base != "" {
		p.add("  Its standby is there, so only the changes are sent")
	}
	for _, pod := range w.Users(spec.Claim.Name) {
		p.add("  Pod %s is evicted once the copy is ready", pod.Name)
	}
}

// noteSnapshots tells nothing on a cluster that has no snapshots, or hides them from the user.
func (m *Mover) noteSnapshots(ctx context.Context, p *plan, t *api.VolumeTransfer) {
	var snapshots snapshotv1.VolumeSnapshotList
	if t.Spec.Purpose == api.ForImport || m.api.List(ctx, &snapshots, client.InNamespace(t.Spec.Namespace)) != nil {
		return
	}
	for _, s := range snapshots.Items {
		isBackup := ptr.Deref(s.Spec.VolumeSnapshotClassName, "") == api.BackupClass
		if !isBackup && ptr.Deref(s.Spec.Source.PersistentVolumeClaimName, "") == t.Spec.Claim.Name {
			p.add("  Snapshot %s stays where it was taken, and can be restored there to a new claim", s.Name)
		}
	}
}

func size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }
