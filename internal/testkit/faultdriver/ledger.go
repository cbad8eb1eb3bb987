package faultdriver

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Disk is a volume in the ledger.
type Disk struct {
	ID, Name string
	Bytes    int64
	// NodeBytes is the size that creation or the last node expansion left.
	NodeBytes int64
	Zone      string
	// Source is the ID of the snapshot or disk that it was filled from.
	Source                        string
	Parameters, MutableParameters map[string]string
	// Nodes holds the IDs of the nodes that it is attached to.
	Nodes []string
	// Staged and Published hold paths on the node.
	Staged, Published []string
}

// Snapshot is a snapshot in the ledger.
type Snapshot struct {
	ID, Name, DiskID string
	Bytes            int64
	Taken            time.Time
	// Group is the ID of the group that it was taken with, whose name it has.
	Group string
}

// Disks returns a copy of the ledger's disks, oldest first.
func (d *Driver) Disks() []Disk {
	d.mu.Lock()
	defer d.mu.Unlock()
	var disks []Disk
	for _, id := range slices.Sorted(maps.Keys(d.disks)) {
		disk := *d.disks[id]
		disk.Nodes, disk.Staged, disk.Published = slices.Clone(disk.Nodes), slices.Clone(disk.Staged), slices.Clone(disk.Published)
		disk.MutableParameters = maps.Clone(disk.MutableParameters)
		disks = append(disks, disk)
	}
	return disks
}

// Snapshots returns a copy of the ledger's snapshots, oldest first.
func (d *Driver) Snapshots() []Snapshot {
	d.mu.Lock()
	defer d.mu.Unlock()
	var snapshots []Snapshot
	for _, id := range slices.Sorted(maps.Keys(d.snapshots)) {
		snapshots = append(snapshots, *d.snapshots[id])
	}
	return snapshots
}

// AddDisk makes a disk as an administrator would, and returns its ID.
func (d *Driver) AddDisk(name string, bytes int64) string {
	d.mu.Lock()
	defer d.mu.Unlock()
	id := d.newID("disk")
	d.disks[id] = &Disk{ID: id, Name: name, Bytes: bytes, NodeBytes: bytes}
	return id
}

// AddSnapshot makes a snapshot as an administrator would, and returns its ID.
func (d *Driver) AddSnapshot(name string, bytes int64) string {
	d.mu.Lock()
	defer d.mu.Unlock()
	id := d.newID("snapshot")
	d.snapshots[id] = &Snapshot{ID: id, Name: name, Bytes: bytes, Taken: time.Now()}
	return id
}

// Detach takes a disk off its nodes behind the caller's back.
func (d *Driver) Detach(id string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.disks[id].Nodes = nil
}

// SetCapacity limits the total size of the disks in a zone. Without topology the zone is "".
func (d *Driver) SetCapacity(zone string, bytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.capacity[zone] = bytes
}

// SetSnapshotsReady says whether snapshots are reported as ready to use, as they are at first.
func (d *Driver) SetSnapshotsReady(ready bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.snapshotsUnripe = !ready
}

// TakeViolations returns and forgets the calls that could have harmed data.
func (d *Driver) TakeViolations() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	violations := d.violations
	d.violations = nil
	return violations
}

func (d *Driver) violate(format string, args ...any) {
	d.violations = append(d.violations, fmt.Sprintf(format, args...))
}

// newID never derives an ID from a name, so a caller that lost an answer must ask again.
func (d *Driver) newID(kind string) string {
	d.serial++
	return fmt.Sprintf("%s-%06d", kind, d.serial)
}

func (d *Driver) disk(id string) (*Disk, error) {
	disk, ok := d.disks[id]
	if !ok {
		return nil, status.Errorf(codes.NotFound, "no disk %q", id)
	}
	return disk, nil
}

func (d *Driver) free(zone string) int64 {
	free, limited := d.capacity[zone]
	if !limited {
		return 1 << 50
	}
	for _, disk := range d.disks {
		if disk.Zone == zone {
			free -= disk.Bytes
		}
	}
	return max(free, 0)
}

func with(list []string, item string) []string { return append(without(list, item), item) }

func without(list []string, item string) []string {
	return slices.DeleteFunc(list, func(other string) bool { return other == item })
}
