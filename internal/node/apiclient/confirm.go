package apiclient

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// One list replaces the gets of a namespace when this many are queued. It returns no more than
// listedPerGet claims for each of them.
const queuedForList, listedPerGet = 2 * readsAtOnce, 16

// confirming holds the namespaces in which claims are waiting to be read.
type confirming struct {
	mu     sync.Mutex
	queues map[string]*claimQueue
}

type claimQueue struct {
	waiting atomic.Int64

	mu sync.Mutex
	// claims come from a list that was asked for at listed.
	listed time.Time
	claims map[string]*corev1.PersistentVolumeClaim
	// crowded says that the namespace has more claims than a list was worth.
	crowded bool
}

func (c *confirming) join(namespace string) (_ *claimQueue, leave func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.queues == nil {
		c.queues = map[string]*claimQueue{}
	}
	queue := c.queues[namespace]
	if queue == nil {
		queue = &claimQueue{}
		c.queues[namespace] = queue
	}
	queue.waiting.Add(1)
	return queue, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if queue.waiting.Add(-1) == 0 {
			delete(c.queues, namespace)
		}
	}
}

// Confirm reads a want's claim from the API server, and checks that it is the one that was cached.
func (c *Client) Confirm(ctx context.Context, want *podvolumes.Want) error {
	if want.Claim == "" {
		return nil
	}
	asked := time.Now()
	queue, leave := c.confirming.join(want.Namespace)
	defer leave()
	return request(ctx, c.reads, func(ctx context.Context) error {
		claim, err := c.listedSince(ctx, queue, asked, want)
		if claim == nil && err == nil {
			claim, err = c.api.CoreV1().PersistentVolumeClaims(want.Namespace).Get(ctx, want.Claim, metav1.GetOptions{})
		}
		if err != nil {
			return fmt.Errorf("read claim %s: %w", want.Claim, err)
		}
		return podvolumes.Confirm(want, claim)
	})
}

// listedSince returns the claim from a list that began after asked, which is as fresh as a get would
// be. It returns nil if no list is worth making, or the claim is not in it.
func (c *Client) listedSince(
	ctx context.Context, queue *claimQueue, asked time.Time, want *podvolumes.Want,
) (*corev1.PersistentVolumeClaim, error) {
	queue.mu.Lock()
	defer queue.mu.Unlock()
	if !queue.listed.After(asked) {
		waiting := queue.waiting.Load()
		if waiting < queuedForList || queue.crowded {
			return nil, nil
		}
		began := time.Now()
		list, err := c.api.CoreV1().PersistentVolumeClaims(want.Namespace).List(ctx, metav1.ListOptions{Limit: waiting * listedPerGet})
		if err != nil {
			return nil, err
		}
		queue.listed, queue.claims, queue.crowded = began, map[string]*corev1.PersistentVolumeClaim{}, list.Continue != ""
		for i := range list.Items {
			queue.claims[list.Items[i].Name] = &list.Items[i]
		}
	}
	return queue.claims[want.Claim], nil
}
