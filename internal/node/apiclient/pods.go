package apiclient

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// Warn records a warning about a pod.
func (c *Client) Warn(pod *corev1.Pod, reason, message string) {
	c.events.Event(pod, corev1.EventTypeWarning, reason, message)
}

// cacheLag is how far one watch may be behind another before that is worth an event.
const cacheLag = time.Second

// WarnIfLasting records a warning a little later, if it still holds then.
func (c *Client) WarnIfLasting(pod *corev1.Pod, reason, message string, holds func() bool) {
	time.AfterFunc(cacheLag, func() {
		if c.ctx.Err() == nil && holds() {
			c.Warn(pod, reason, message)
		}
	})
}

// Report writes a pod's status, and removes a deleted pod that has nothing left on the node.
func (c *Client) Report(ctx context.Context, pod *corev1.Pod, progress podvolumes.Progress) error {
	pods := c.api.CoreV1().Pods(pod.Namespace)
	var err error
	if status, changed := podvolumes.Status(pod, progress, metav1.Now()); changed {
		err = request(ctx, c.writes, func(ctx context.Context) error {
			patch, err := statusPatch(pod, status)
			if err != nil {
				return err
			}
			return c.api.CoreV1().RESTClient().Patch(types.StrategicMergePatchType).
				Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("status").Body(patch).Do(ctx).Error()
		})
	}
	if err == nil && podvolumes.Removable(pod, progress) {
		err = request(ctx, c.writes, func(ctx context.Context) error {
			return pods.Delete(ctx, pod.Name, metav1.DeleteOptions{
				GracePeriodSeconds: ptr.To[int64](0), Preconditions: metav1.NewUIDPreconditions(string(pod.UID)),
			})
		})
	}
	if apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
		// The watch is about to bring the pod's newer state.
		return nil
	}
	return err
}

// statusPatch applies only to the version that was seen, so a final phase set meanwhile stands.
func statusPatch(pod *corev1.Pod, status *corev1.PodStatus) ([]byte, error) {
	changed := slices.DeleteFunc(status.Conditions, func(c corev1.PodCondition) bool { return slices.Contains(pod.Status.Conditions, c) })
	return json.Marshal(struct {
		Metadata metav1.ObjectMeta `json:"metadata"`
		Status   corev1.PodStatus  `json:"status"`
	}{
		metav1.ObjectMeta{ResourceVersion: pod.ResourceVersion},
		corev1.PodStatus{
			Phase: status.Phase, StartTime: status.StartTime, Conditions: changed, ContainerStatuses: status.ContainerStatuses,
		},
	})
}
