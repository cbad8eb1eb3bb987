package controller

import (
	"context"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// jointLock is several Leases that are held together or not at all. It is free once every other holder has let go or gone
// silent. Rivals write them in one order, so the first Lease decides a race between two.
type jointLock struct {
	leases []*resourcelock.LeaseLock
	exists []bool
}

func newJointLock(leases []*resourcelock.LeaseLock) resourcelock.Interface {
	if len(leases) == 1 {
		return leases[0]
	}
	return &jointLock{leases: leases, exists: make([]bool, len(leases))}
}

// Get returns the record that keeps this process waiting longest, and bytes that change whenever any Lease does.
func (j *jointLock) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	decisive, all := &resourcelock.LeaderElectionRecord{}, []byte{}
	for i, lease := range j.leases {
		record, raw, err := lease.Get(ctx)
		if err != nil && !apierrors.IsNotFound(err) {
			return nil, nil, err
		}
		j.exists[i], all = err == nil, slices.Concat(all, raw, []byte{0})
		if err == nil && j.weight(record) > j.weight(decisive) {
			decisive = record
		}
	}
	return decisive, all, nil
}

func (j *jointLock) weight(record *resourcelock.LeaderElectionRecord) int {
	switch record.HolderIdentity {
	case "":
		return 0
	case j.Identity():
		return 1
	default:
		return 2 + max(record.LeaseDurationSeconds, 0)
	}
}

func (j *jointLock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return j.Update(ctx, record)
}

func (j *jointLock) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	for i, lease := range j.leases {
		save := lease.Create
		if j.exists[i] {
			save = lease.Update
		}
		if err := save(ctx, record); err != nil {
			return err
		}
		j.exists[i] = true
	}
	return nil
}

func (j *jointLock) RecordEvent(string) {}

func (j *jointLock) Identity() string { return j.leases[0].Identity() }

func (j *jointLock) Describe() string {
	var names []string
	for _, lease := range j.leases {
		names = append(names, lease.Describe())
	}
	return strings.Join(names, ",")
}
