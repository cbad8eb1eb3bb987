package provisioner

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/stowage/stowage/internal/rules/provisioning"
)

// dropDelay is how long a settled order waits for another write to take it out.
const dropDelay = time.Second

// journal keeps the open orders of one driver, or one driver on one node, in one object, by the
// UID of their claims. They are not kept on the claims, whose owners could forge them, and whose
// deletion should not have to wait for a driver.
type journal struct {
	shelf  shelf
	driver string
	wake   chan struct{}

	// talking admits one conversation with the API server, so stored never goes back in time.
	talking sync.Mutex

	mu sync.Mutex
	// stored is the last version seen, or nil before the first. It is replaced, never changed.
	stored  *corev1.ConfigMap
	dropped sets.Set[string]
	next    *batch
	found   func(*provisioning.Order)
}

func newJournal(shelf shelf, driver string) *journal {
	return &journal{shelf: shelf, driver: driver, wake: make(chan struct{}, 1), dropped: sets.New[string](), next: newBatch()}
}

// open reports each stored order to found: those of now before it returns, and later any that
// another process adds.
func (j *journal) open(ctx context.Context, found func(*provisioning.Order)) {
	j.talking.Lock()
	defer j.talking.Unlock()
	j.mu.Lock()
	j.found, j.stored = found, nil
	j.mu.Unlock()
	// A failure need not stop deletions. No order is added before a read has succeeded.
	j.warn(ctx, j.read(ctx))
}

// get returns a claim's open order, or nil.
func (j *journal) get(claim types.UID) (*provisioning.Order, error) {
	j.mu.Lock()
	stored, dropped := j.stored, j.dropped.Has(string(claim))
	j.mu.Unlock()
	if stored == nil || dropped || stored.Data[string(claim)] == "" {
		return nil, nil
	}
	return j.decode(string(claim), stored.Data[string(claim)])
}

// uses reports whether an open order reads from the source, or might: the journal is yet unread.
func (j *journal) uses(from provisioning.Source) bool {
	j.mu.Lock()
	stored := j.stored
	j.mu.Unlock()
	if stored == nil {
		return true
	}
	for key := range stored.Data {
		if order, _ := j.get(types.UID(key)); order != nil && order.Source == from {
			return true
		}
	}
	return false
}

// add returns once the order is stored.
func (j *journal) add(ctx context.Context, order *provisioning.Order, replace bool) error {
	encoded, err := json.Marshal(order)
	if err != nil {
		return err
	}
	key := string(order.Volume.Spec.ClaimRef.UID)
	return j.commit(ctx, key, func(b *batch) {
		b.adds[key] = string(encoded)
		if replace {
			b.replaces.Insert(key)
		}
	})
}

// remove returns once the order is no longer stored.
func (j *journal) remove(ctx context.Context, claim types.UID) error {
	return j.commit(ctx, string(claim), func(*batch) { j.dropped.Insert(string(claim)) })
}

// drop removes an order soon. It is for one that would do no harm if it were found again.
func (j *journal) drop(claim types.UID) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.dropped.Insert(string(claim))
	if j.dropped.Len() == 1 {
		time.AfterFunc(dropDelay, j.poke)
	}
}

func (j *journal) commit(ctx context.Context, key string, change func(*batch)) error {
	j.mu.Lock()
	b := j.next
	change(b)
	j.mu.Unlock()
	j.poke()
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-b.done:
	}
	if err := errors.Join(b.err, b.refused[key]); err != nil {
		return fmt.Errorf("record the order in %s: %w", j.shelf, err)
	}
	return nil
}

func (j *journal) poke() {
	select {
	case j.wake <- struct{}{}:
	default:
	}
}

func (j *journal) decode(key, encoded string) (*provisioning.Order, error) {
	order, err := provisioning.ParseOrder([]byte(encoded), j.driver, types.UID(key))
	if err != nil {
		return nil, fmt.Errorf("%s, key %s: %w", j.shelf, key, err)
	}
	return order, nil
}
