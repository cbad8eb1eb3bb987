// Package evict stops a pod in the way that disruption budgets have a say in.
package evict

import (
	"context"
	"fmt"

	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

// Pod evicts one pod, and none that has taken its name, through a client of the core group. It reports whether
// the pod was still there. A budget's refusal is TooManyRequests.
func Pod(ctx context.Context, core rest.Interface, pod metav1.Object, options metav1.DeleteOptions) (found bool, _ error) {
	options.Preconditions = &metav1.Preconditions{UID: new(pod.GetUID())}
	name := metav1.ObjectMeta{Namespace: pod.GetNamespace(), Name: pod.GetName()}
	eviction := &policyv1.Eviction{ObjectMeta: name, DeleteOptions: &options}
	// A client would sleep through a budget's refusal ten times over.
	request := core.Post().Namespace(eviction.Namespace).Resource("pods").Name(eviction.Name).SubResource("eviction").MaxRetries(0)
	err := request.Body(eviction).Do(ctx).Error()
	if err == nil || apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return err == nil, nil
	}
	if cause, found := apierrors.StatusCause(err, policyv1.DisruptionBudgetCause); found {
		return false, fmt.Errorf("evict pod %s: %w %s", eviction.Name, err, cause.Message)
	}
	return false, fmt.Errorf("evict pod %s: %w", eviction.Name, err)
}
