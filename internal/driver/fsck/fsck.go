//go:build linux || darwin

// Package fsck compares a store with the objects of a cluster. It changes nothing.
package fsck

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/driver/store"
)

// The problems of a Finding, besides the reasons of a volume's health.
const (
	// NoObject is data that nothing in the cluster refers to. Only this may be deleted.
	NoObject = "NoObject"
	// ClaimLost is a volume that has no object, but whose claim still exists.
	ClaimLost = "ClaimLost"
	// NoDisk is an object of this node that has no data in the store.
	NoDisk = "NoDisk"
	// Damaged is something in the store that has no readable record.
	Damaged = "Damaged"
)

// Report is the outcome of a check.
type Report struct {
	Store    string    `json:"store"`
	Node     string    `json:"node"`
	Findings []Finding `json:"findings"`
}

// Finding is one thing that is wrong.
type Finding struct {
	Problem string `json:"problem"`
	// Kind is "volume" or "snapshot".
	Kind    string `json:"kind"`
	ID      string `json:"id"`
	Bytes   int64  `json:"bytes,omitempty"`
	Claim   string `json:"claim,omitempty"`
	Message string `json:"message"`
	Deleted bool   `json:"deleted,omitempty"`

	kind store.Kind
	view *store.View
}

// Store returns the store that holds what was found.
func (f *Finding) Store() *store.View { return f.view }

// StoreKind returns Kind as the store knows it.
func (f *Finding) StoreKind() store.Kind { return f.kind }

// Orphans returns the findings of these IDs. It fails unless each has no object.
func (r *Report) Orphans(ids []string) ([]*Finding, error) {
	var orphans []*Finding
	for _, id := range ids {
		i := slices.IndexFunc(r.Findings, func(f Finding) bool { return f.ID == id && f.Problem == NoObject })
		if i < 0 {
			return nil, fmt.Errorf("%q is not listed as %s, so nothing was deleted", id, NoObject)
		}
		orphans = append(orphans, &r.Findings[i])
	}
	return orphans, nil
}

// Check compares a node's stores with the cluster, while both may be changing.
func Check(ctx context.Context, view *store.View, cluster client.Reader, otherPools ...*store.View) (*Report, error) {
	report := &Report{Store: view.Root, Node: view.Node, Findings: []Finding{}}
	views := append([]*store.View{view}, otherPools...)
	for _, kind := range []store.Kind{store.Volume, store.Snapshot} {
		findings, err := check(ctx, kind, views, cluster)
		if err != nil {
			return nil, err
		}
		slices.SortStableFunc(findings, func(a, b Finding) int { return cmp.Compare(a.ID, b.ID) })
		for _, f := range findings {
			f.kind, f.Kind = kind, kind.String()
			report.Findings = append(report.Findings, f)
		}
	}
	return report, nil
}

// check reads the stores before the cluster, so data that is being created has an object, or a claim that waits for one.
func check(ctx context.Context, kind store.Kind, views []*store.View, cluster client.Reader) (findings []Finding, _ error) {
	held := make([][]*store.Entry, len(views))
	for i, view := range views {
		entries, damaged, err := view.List(kind)
		if err != nil {
			return nil, err
		}
		held[i] = entries
		for _, d := range damaged {
			findings = append(findings, Finding{Problem: Damaged, ID: d.ID, Message: d.Err.Error(), view: view})
		}
	}
	read := readVolumes
	if kind == store.Snapshot {
		read = readSnapshots
	}
	objects, err := read(ctx, cluster, views[0])
	if err == nil {
		err = objects.keepGroups(ctx, cluster, slices.Concat(held...))
	}
	if err != nil {
		return nil, err
	}
	for i, view := range views {
		for _, e := range held[i] {
			problems := view.CheckData(e)
			if reason, message := judge(e, objects); reason != "" {
				problems = append(problems, store.Problem{Reason: reason, Message: message})
			}
			if len(problems) == 0 || absent(view, kind, e.ID) {
				continue
			}
			for _, p := range problems {
				findings = append(findings, Finding{
					Problem: p.Reason, ID: e.ID, Bytes: e.Size, Claim: e.Claim, Message: p.Message, view: view,
				})
			}
		}
	}
	for _, o := range objects.local {
		if !slices.ContainsFunc(views, func(view *store.View) bool { return !absent(view, kind, o.handle) }) {
			message := o.name + " refers to it, but the store does not have it, nor any pool that --pool names"
			findings = append(findings, Finding{Problem: NoDisk, ID: o.handle, Claim: o.claim, Message: message})
		}
	}
	return findings, nil
}

func absent(view *store.View, kind store.Kind, id string) bool {
	_, err := view.Get(kind, id)
	return errors.Is(err, store.ErrNotFound)
}

// copyPatience is how long a copy may go without news before it counts as left behind.
const copyPatience = 7 * 24 * time.Hour

// judge says what is wrong with an entry's place in the cluster, if anything.
func judge(e *store.Entry, o objects) (problem, message string) {
	const uidLength = 36
	owner, awaited := o.owners[e.Name[max(0, len(e.Name)-uidLength):]]
	switch {
	case e.Inline && abandoned(e):
		return NoObject, "it is an inline volume, and its pod's directory is gone"
	case e.Role.IsCopy() && time.Since(e.Created) > copyPatience && time.Since(e.AsOf) > copyPatience && !o.handles[e.ID]:
		return NoObject, "it is a copy for a move or a standby, and has not been brought up to date for a week"
	case e.Role == store.Stale:
		return NoObject, "its standby " + e.MovedTo + " has taken its place, and may lack its last writes"
	case e.Inline, e.Role.IsCopy(), o.handles[e.ID], awaited && owner.waiting:
		return "", ""
	case awaited:
		return ClaimLost, "no PersistentVolume refers to it, but its claim " + owner.name + " still exists"
	case e.Group != "":
		return NoObject, "nothing refers to its group snapshot " + e.Group + ", whose snapshots are deleted together"
	case e.Kind == store.Snapshot:
		return NoObject, "no VolumeSnapshotContent refers to it"
	}
	return NoObject, "no PersistentVolume refers to it"
}

func abandoned(e *store.Entry) bool {
	// A new one has no target yet.
	return time.Since(e.Created) > time.Minute && !slices.ContainsFunc(e.Targets, func(t store.Target) bool {
		_, err := os.Lstat(t.Path)
		return !errors.Is(err, fs.ErrNotExist)
	})
}
