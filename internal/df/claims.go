package df

import (
	"cmp"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/keep"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/rules/restore"
	"github.com/stowage/stowage/internal/usage"
)

// users returns the pods of each listed claim, but for those that have finished.
func (o *objects) users() map[types.NamespacedName][]*corev1.Pod {
	users := make(map[types.NamespacedName][]*corev1.Pod, len(o.claims.Items))
	for i := range o.claims.Items {
		users[client.ObjectKeyFromObject(&o.claims.Items[i])] = nil
	}
	for i := range o.pods.Items {
		pod := &o.pods.Items[i]
		for _, name := range protection.ClaimsOf(pod) {
			claim := types.NamespacedName{Namespace: pod.Namespace, Name: name}
			if others, listed := users[claim]; listed && !inspect.Finished(pod) && !slices.Contains(others, pod) {
				users[claim] = append(others, pod)
			}
		}
	}
	return users
}

func (o *objects) nodesInUse() (nodes []string) {
	for _, pods := range o.users() {
		nodes = append(nodes, nodesOf(pods)...)
	}
	return nodes
}

func nodesOf(pods []*corev1.Pod) []string {
	nodes := []string{}
	for _, pod := range pods {
		if node := pod.Spec.NodeName; node != "" && !slices.Contains(nodes, node) {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

func (o *objects) report(query Query, readings usage.Report) Report {
	report := Report{Claims: make([]Claim, len(o.claims.Items)), Retained: []Retained{}, Silent: []Silent{}}
	homes := map[string]string{}
	for i := range o.volumes.Items {
		volume := &o.volumes.Items[i]
		homes[volume.Name] = restore.NodeOf(volume)
		if retained(volume, query) {
			report.Retained = append(report.Retained, Retained{
				Name: volume.Name, Namespace: volume.Spec.ClaimRef.Namespace, Claim: volume.Spec.ClaimRef.Name,
				Size: amount.Bytes(*volume.Spec.Capacity.Storage()), Node: homes[volume.Name],
				Policy: string(volume.Spec.PersistentVolumeReclaimPolicy), KeptUntil: keep.Of(volume).Until,
			})
		}
	}
	users, byName := o.users(), map[types.NamespacedName]*Claim{}
	for i := range o.claims.Items {
		claim := &o.claims.Items[i]
		name := client.ObjectKeyFromObject(claim)
		report.Claims[i] = describe(claim, users[name], readings.Claims[name], homes[claim.Spec.VolumeName])
		byName[name] = &report.Claims[i]
	}
	report.Snapshots = o.describeSnapshots(query.Selector, byName)
	// The list came in order of name, which settles ties.
	slices.SortStableFunc(report.Claims, func(a, b Claim) int { return cmp.Compare(b.fullness(), a.fullness()) })
	for _, node := range slices.Sorted(maps.Keys(readings.Silent)) {
		report.Silent = append(report.Silent, Silent{node, readings.Silent[node].Error()})
	}
	return report
}

func retained(volume *corev1.PersistentVolume, query Query) bool {
	ref, phase := volume.Spec.ClaimRef, volume.Status.Phase
	return ref != nil && (phase == corev1.VolumeReleased || phase == corev1.VolumeFailed) &&
		(query.Namespace == "" || query.Namespace == ref.Namespace) && query.Selector.Matches(labels.Set(volume.Labels))
}

func describe(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod, reading usage.Reading, home string) Claim {
	row := Claim{
		Namespace: claim.Namespace, Name: claim.Name, Phase: string(claim.Status.Phase),
		Class: storagehelpers.GetPersistentVolumeClaimClass(claim), Volume: claim.Spec.VolumeName,
		Size:  cmp.Or(amount.Bytes(*claim.Status.Capacity.Storage()), amount.Bytes(*claim.Spec.Resources.Requests.Storage())),
		Block: inspect.VolumeMode(claim.Spec.VolumeMode) == corev1.PersistentVolumeBlock,
		Nodes: nodesOf(pods), Pods: []string{}, Measured: reading.Time, Problems: reading.Problems,
	}
	for _, pod := range pods {
		row.Pods = append(row.Pods, pod.Name)
	}
	if len(row.Nodes) == 0 && home != "" {
		row.Nodes = []string{home}
	}
	if reading.Bytes.Known() {
		row.Bytes = reading.Bytes
	}
	if reading.Inodes.Known() {
		row.Inodes = reading.Inodes
	}
	return row
}

// fullness is the percentage of whichever is nearer its end, bytes or inodes. It is negative if neither is known.
func (c Claim) fullness() float64 {
	if !c.Bytes.Known() && !c.Inodes.Known() {
		return -1
	}
	return max(c.Bytes.Percent(), c.Inodes.Percent())
}

// describeSnapshots also dates each claim's last snapshot and backup. A snapshot is picked by its own labels or its claim's.
func (o *objects) describeSnapshots(selector labels.Selector, claims map[types.NamespacedName]*Claim) []Snapshot {
	backups := map[string]bool{}
	for i := range o.contents.Items {
		backups[o.contents.Items[i].Name] = locality.IsBackup(&o.contents.Items[i])
	}
	rows := []Snapshot{}
	for i := range o.snapshots.Items {
		s := &o.snapshots.Items[i]
		row := Snapshot{Namespace: s.Namespace, Name: s.Name, Claim: ptr.Deref(s.Spec.Source.PersistentVolumeClaimName, "")}
		if status := s.Status; status != nil {
			row.Ready, row.Backup = ptr.Deref(status.ReadyToUse, false), backups[ptr.Deref(status.BoundVolumeSnapshotContentName, "")]
			if status.RestoreSize != nil {
				row.Size = amount.Bytes(*status.RestoreSize)
			}
			if status.CreationTime != nil {
				row.Taken = status.CreationTime.Time
			}
		}
		claim := claims[types.NamespacedName{Namespace: s.Namespace, Name: row.Claim}]
		switch {
		case claim == nil || !row.Ready || s.DeletionTimestamp != nil:
		case row.Backup:
			claim.LastBackup = later(claim.LastBackup, row.Taken)
		default:
			claim.LastSnapshot = later(claim.LastSnapshot, row.Taken)
		}
		if claim != nil || selector.Matches(labels.Set(s.Labels)) {
			rows = append(rows, row)
		}
	}
	return rows
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
