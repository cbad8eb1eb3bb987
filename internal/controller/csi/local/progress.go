package local

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"

	"github.com/dustin/go-humanize"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/driver/control"
)

// showProgress rewrites the event that a progress bar reads. A recorder would drop all but the first 25 of them.
func (b *beside) showProgress(ctx context.Context, owner *corev1.ObjectReference, job control.Job) error {
	event := &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Namespace: owner.Namespace, Name: api.ProgressEvent(owner.UID), Annotations: map[string]string{
			api.DoneAnnotation: strconv.FormatInt(job.DoneBytes, 10), api.TotalAnnotation: strconv.FormatInt(job.TotalBytes, 10),
		}},
		InvolvedObject: *owner, Source: corev1.EventSource{Component: api.Driver, Host: b.node},
		Type: corev1.EventTypeNormal, Reason: "Progress", Count: 1,
		FirstTimestamp: metav1.NewTime(job.Started), LastTimestamp: metav1.Now(),
		Message: fmt.Sprintf("Last seen at %s of %s", humanize.IBytes(uint64(job.DoneBytes)), humanize.IBytes(uint64(job.TotalBytes))),
	}
	whole, err := json.Marshal(event)
	if err != nil {
		return err
	}
	if err := b.cache.Patch(ctx, event, client.RawPatch(types.MergePatchType, whole)); !apierrors.IsNotFound(err) {
		return err
	}
	return b.cache.Create(ctx, event)
}
