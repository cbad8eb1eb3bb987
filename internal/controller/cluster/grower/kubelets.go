package grower

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"

	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/rules/grow"
	"github.com/stowage/stowage/internal/usage"
)

var errNoStatistics = errors.New("its kubelet has no statistics for it, which not every driver gives")

// answer is what the kubelets last said of a claim. It is zero while no pod runs with the claim.
type answer struct {
	reading     grow.Reading
	unread      error
	unreadSince time.Time
}

// poll asks only the nodes that have a claim with a policy. A kubelet has nothing to watch.
func (r *reconciler) poll(ctx context.Context) error {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		users := map[types.NamespacedName][]string{}
		var nodes []string
		for _, claim := range r.polled() {
			users[claim] = r.nodesOf(ctx, claim)
			nodes = append(nodes, users[claim]...)
		}
		report := r.kubelets.Read(ctx, nodes)
		for claim, nodes := range users {
			r.remember(claim, answerFor(claim, nodes, report))
			woken := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: claim.Namespace, Name: claim.Name}}
			select {
			case r.measured <- event.GenericEvent{Object: woken}:
			case <-ctx.Done():
				return
			}
		}
	}, r.interval)
	return nil
}

func (r *reconciler) polled() (claims []types.NamespacedName) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for claim, m := range r.claims {
		if m.polled {
			claims = append(claims, claim)
		}
	}
	return claims
}

func (r *reconciler) nodesOf(ctx context.Context, claim types.NamespacedName) (nodes []string) {
	var pods corev1.PodList
	// A cache fails only when the process is stopping.
	_ = r.client.List(ctx, &pods, client.InNamespace(claim.Namespace), index.PodsByClaim.Is(claim.Name), client.UnsafeDisableDeepCopy)
	for i := range pods.Items {
		if pod := &pods.Items[i]; pod.Status.Phase == corev1.PodRunning && pod.Spec.NodeName != "" {
			nodes = append(nodes, pod.Spec.NodeName)
		}
	}
	return nodes
}

func answerFor(claim types.NamespacedName, nodes []string, report usage.Report) answer {
	found := report.Claims[claim]
	switch {
	case len(nodes) == 0:
		return answer{}
	// A node has no say over a claim that it does not mount.
	case found.Bytes.Known() && slices.Contains(nodes, found.Node):
		return answer{reading: grow.Reading{Bytes: found.Bytes, Inodes: found.Inodes, Time: found.Time}}
	case report.Silent[nodes[0]] != nil:
		return answer{unread: fmt.Errorf("node %s: %w", nodes[0], report.Silent[nodes[0]]), unreadSince: time.Now()}
	}
	return answer{unread: errNoStatistics, unreadSince: time.Now()}
}

func (r *reconciler) remember(claim types.NamespacedName, next answer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	m, known := r.claims[claim]
	if !known {
		return
	}
	if m.answer.unread != nil && next.unread != nil {
		next.unreadSince = m.answer.unreadSince
	}
	m.answer = next
	r.claims[claim] = m
}
