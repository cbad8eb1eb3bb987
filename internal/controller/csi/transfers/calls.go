package transfers

import (
	"context"
	"errors"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/rules/move"
	"github.com/stowage/stowage/internal/rules/restore"
)

// answerLimit is how long a driver that is down may go unreported.
const answerLimit = 10 * time.Second

// request is one call of the driver, ready to be made.
type request func(context.Context) (control.Transfer, error)

// ask returns an end's next report. A call that fails leaves the last answer in it, which stays true.
func (r *reconciler) ask(ctx context.Context, last api.End, call move.Call, request request) api.End {
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	self, err := control.Identify.Call(ctx, r.driver.Conn(), struct{}{})
	if err != nil {
		return failed(last, err)
	}
	last.Address, last.Key = self.Address, self.Key
	if call == move.Introduce {
		return last
	}
	answer, err := request(ctx)
	if err != nil {
		if last.Step != string(call) && call == move.Promote {
			last.Step, last.Phase = string(call), ""
		}
		return failed(last, err)
	}
	next := api.End{
		Address: self.Address, Key: self.Key, Step: string(call), Phase: string(answer.Phase),
		Trouble: answer.Trouble, Refused: answer.NoRoom,
		DoneBytes: answer.DoneBytes, TotalBytes: answer.TotalBytes, SentBytes: max(answer.SentBytes, last.SentBytes),
	}
	if answer.TotalBytes == 0 {
		next.DoneBytes, next.TotalBytes = last.DoneBytes, last.TotalBytes
	}
	// The API keeps whole seconds, and a finer time would look like news at each call.
	if asOf := answer.AsOf.Truncate(time.Second); asOf.Equal(last.AsOf.Time) {
		next.AsOf = last.AsOf
	} else if !asOf.IsZero() {
		next.AsOf = metav1.NewTime(asOf)
	}
	return next
}

func failed(last api.End, err error) api.End {
	last.Trouble = status.Convert(err).Message()
	code := status.Code(err)
	last.Refused = csiclient.Classify(err) == csiclient.Infeasible || code == codes.ResourceExhausted || code == codes.FailedPrecondition
	if code == codes.Unimplemented {
		last.Trouble = "the driver is too old to move volumes"
	}
	return last
}

func (r *reconciler) send(t *api.VolumeTransfer, call move.Call) request {
	return func(ctx context.Context) (control.Transfer, error) {
		if call == move.Discard {
			return control.Transfer{Phase: control.Done}, r.discard(ctx, t.Spec.Handle)
		}
		return control.Send.Call(ctx, r.driver.Conn(), control.Outgoing{
			Volume: t.Spec.Handle, Copy: t.Name, Step: control.Step(call),
			Interval: move.Interval(t), BytesPerSecond: t.Spec.BytesPerSecond, Withhold: move.Grouped(t),
			To: control.Peer{Address: t.Status.Target.Address, Key: t.Status.Target.Key},
		})
	}
}

// discard deletes a stale copy, unless somebody has given it a PV in order to look at it.
func (r *reconciler) discard(ctx context.Context, handle string) error {
	var volumes corev1.PersistentVolumeList
	if err := r.live.List(ctx, &volumes); err != nil {
		return err
	}
	for i := range volumes.Items {
		if volume := &volumes.Items[i]; restore.NodeOf(volume) == r.node && volume.Spec.CSI.VolumeHandle == handle {
			return errors.New("the stale copy is kept while volume " + volume.Name + " names it")
		}
	}
	_, err := r.driver.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: handle})
	return err
}

func (r *reconciler) receive(t *api.VolumeTransfer, call move.Call) request {
	incoming := control.Incoming{
		Copy: t.Name, Step: control.Step(call), From: t.Status.Source.Key, Claim: claimOf(t),
		Standby: t.Spec.Purpose != api.ForMove, Base: t.Spec.Base,
	}
	if t.Spec.ToPool != api.DefaultPool {
		incoming.Pool = t.Spec.ToPool
	}
	return func(ctx context.Context) (control.Transfer, error) {
		return control.Receive.Call(ctx, r.driver.Conn(), incoming)
	}
}

func (r *reconciler) bringIn(t *api.VolumeTransfer, call move.Call, path string) request {
	return func(ctx context.Context) (control.Transfer, error) {
		answer, err := control.Import.Call(ctx, r.driver.Conn(), control.Importing{
			Copy: t.Name, Step: control.Step(call), Path: path, Claim: claimOf(t),
			Size: move.SizeOf(t.Spec.NewVolume), Filesystem: t.Spec.NewVolume.Spec.CSI.FSType, Parameters: t.Spec.Parameters,
		})
		// The driver answers as a sender, and it is the receiver too.
		if answer.Phase == control.HandedOver {
			answer.Phase = control.Live
		}
		return answer, err
	}
}

func claimOf(t *api.VolumeTransfer) string { return t.Spec.Namespace + "/" + t.Spec.Claim.Name }
