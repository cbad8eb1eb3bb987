package provisioner

import (
	"context"
	"log/slog"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/util/retry"
)

const (
	// writeSpacing lets the orders of a burst share a write. A lone order does not wait.
	writeSpacing = 100 * time.Millisecond
	// rereadPeriod picks up what another process left, where no lease keeps two apart.
	rereadPeriod = time.Minute
	flushTimeout = 2 * time.Second
)

// run writes the changes until ctx ends.
func (j *journal) run(ctx context.Context) error {
	reread := time.NewTicker(rereadPeriod)
	defer reread.Stop()
	for {
		select {
		case <-j.wake:
			j.flush(ctx)
			time.Sleep(writeSpacing)
		case <-reread.C:
			j.talking.Lock()
			j.warn(ctx, j.read(ctx))
			j.talking.Unlock()
		case <-ctx.Done():
			last, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
			defer cancel()
			j.mu.Lock()
			j.next = newBatch() // Nobody is left to act on new orders.
			j.mu.Unlock()
			j.flush(last)
			return nil
		}
	}
}

func (j *journal) flush(ctx context.Context) {
	j.talking.Lock()
	defer j.talking.Unlock()
	j.mu.Lock()
	b, drops, outdated := j.next, j.dropped.Clone(), j.stored == nil
	j.next = newBatch()
	j.mu.Unlock()
	defer close(b.done)
	if len(b.adds)+len(drops) == 0 {
		return
	}

	raced := func(err error) bool {
		return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err)
	}
	b.err = retry.OnError(retry.DefaultRetry, raced, func() error {
		if outdated {
			if err := j.read(ctx); err != nil {
				return err
			}
		}
		outdated = true
		return j.write(ctx, b, drops)
	})

	j.mu.Lock()
	defer j.mu.Unlock()
	if j.dropped.Len() > 0 {
		time.AfterFunc(dropDelay, j.poke)
	}
}

func (j *journal) write(ctx context.Context, b *batch, drops sets.Set[string]) (err error) {
	next := *j.stored
	next.Data, next.ManagedFields = b.apply(j.stored.Data, drops, j.shelf.room), nil

	var saved *corev1.ConfigMap
	if next.ResourceVersion == "" {
		saved, err = j.shelf.Create(ctx, &next, metav1.CreateOptions{})
	} else {
		saved, err = j.shelf.Update(ctx, &next, metav1.UpdateOptions{})
	}
	if err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.stored, j.dropped = saved, j.dropped.Difference(drops)
	openOrders.WithLabelValues(j.driver).Set(float64(len(saved.Data)))
	return nil
}

func (j *journal) read(ctx context.Context) error {
	current, err := j.shelf.Get(ctx, j.shelf.name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		current, err = &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
			Name: j.shelf.name, Labels: map[string]string{"stowage.local/orders-of": j.driver},
		}}, nil
	}
	if err != nil {
		return err
	}
	j.mu.Lock()
	previous, found := j.stored, j.found
	j.stored = current
	j.mu.Unlock()
	openOrders.WithLabelValues(j.driver).Set(float64(len(current.Data)))

	news := maps.Clone(current.Data)
	maps.DeleteFunc(news, func(key, _ string) bool { return found == nil || previous != nil && previous.Data[key] != "" })
	for key, encoded := range news {
		order, err := j.decode(key, encoded)
		j.warn(ctx, err)
		if err == nil {
			found(order)
		}
	}
	return nil
}

func (j *journal) warn(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil {
		slog.Warn("cannot read the open orders for disks", "driver", j.driver, "error", err)
	}
}
