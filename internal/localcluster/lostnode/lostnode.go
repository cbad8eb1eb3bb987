// Package lostnode writes what kube-controller-manager's node lifecycle controller
// writes about a node that has gone silent, for clusters that do not run it.
package lostnode

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Mark taints a node as unreachable, and turns its conditions Unknown and its pods not ready.
func Mark(ctx context.Context, api client.Client, name string) error {
	if err := mark(ctx, api, name); err != nil {
		return fmt.Errorf("mark node %s as lost: %w", name, err)
	}
	return nil
}

func mark(ctx context.Context, api client.Client, name string) error {
	key := client.ObjectKey{Name: name}
	if err := change(ctx, api, key, "", taint); err != nil {
		return err
	}
	if err := change(ctx, api, key, "status", silence); err != nil {
		return err
	}
	var pods corev1.PodList
	if err := api.List(ctx, &pods, client.MatchingFields{"spec.nodeName": name}); err != nil {
		return err
	}
	for i := range pods.Items {
		if err := change(ctx, api, client.ObjectKeyFromObject(&pods.Items[i]), "status", unready); err != nil {
			return err
		}
	}
	return nil
}

// Clear lifts the taints of Mark. The conditions are for the node itself to report.
func Clear(ctx context.Context, api client.Client, name string) error {
	err := change(ctx, api, client.ObjectKey{Name: name}, "", func(node *corev1.Node) {
		node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeUnreachable })
	})
	if err != nil {
		return fmt.Errorf("mark node %s as back: %w", name, err)
	}
	return nil
}

func taint(node *corev1.Node) {
	for _, want := range []corev1.Taint{
		{Key: corev1.TaintNodeUnreachable, Effect: corev1.TaintEffectNoSchedule},
		{Key: corev1.TaintNodeUnreachable, Effect: corev1.TaintEffectNoExecute, TimeAdded: new(metav1.Now())},
	} {
		if !slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.MatchTaint(&want) }) {
			node.Spec.Taints = append(node.Spec.Taints, want)
		}
	}
}

func silence(node *corev1.Node) {
	for i := range node.Status.Conditions {
		if c := &node.Status.Conditions[i]; c.Status != corev1.ConditionUnknown {
			c.Status, c.LastTransitionTime = corev1.ConditionUnknown, metav1.Now()
			c.Reason, c.Message = "NodeStatusUnknown", "The node was taken away, and posts no status."
		}
	}
}

func unready(pod *corev1.Pod) {
	for i := range pod.Status.Conditions {
		if c := &pod.Status.Conditions[i]; c.Type == corev1.PodReady && c.Status != corev1.ConditionFalse {
			c.Status, c.LastTransitionTime = corev1.ConditionFalse, metav1.Now()
		}
	}
}

type pointerTo[T any] interface {
	*T
	client.Object
}

// change edits an object, or a subresource of it, if it exists.
func change[T any, P pointerTo[T]](ctx context.Context, api client.Client, key client.ObjectKey, subresource string, edit func(P)) error {
	return client.IgnoreNotFound(retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		object := P(new(T))
		if err := api.Get(ctx, key, object); err != nil {
			return err
		}
		before := object.DeepCopyObject().(P)
		edit(object)
		switch patch := client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{}); {
		case equality.Semantic.DeepEqual(before, object):
			return nil
		case subresource != "":
			return api.SubResource(subresource).Patch(ctx, object, patch)
		default:
			return api.Patch(ctx, object, patch)
		}
	}))
}
