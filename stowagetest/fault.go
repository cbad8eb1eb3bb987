//go:build linux || darwin

package stowagetest

import (
	"context"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
)

// Fault is a way in which the driver lets a claim down.
type Fault int

const (
	// SlowProvisioning keeps a claim Pending, with no error.
	SlowProvisioning Fault = iota + 1
	// FailedProvisioning keeps a claim Pending, with ProvisioningFailed events.
	FailedProvisioning
	// FailedExpansion keeps a claim at its size, with the condition ControllerResizeError.
	FailedExpansion
)

// Inject makes a claim meet a fault until lift is called or this handle is closed. The claim need not exist yet, and an
// empty name means every claim of the namespace. After a failure is lifted, the claim goes on at the controller's next try.
func (s *Storage) Inject(namespace, claim string, fault Fault) (lift func()) {
	f := &s.stack.faults
	i := &injection{fault, types.NamespacedName{Namespace: namespace, Name: claim}}
	ctx, lift := context.WithCancel(s.open)
	f.active.Store(i, ctx)
	context.AfterFunc(ctx, func() { f.active.Delete(i) })
	return lift
}

type injection struct {
	fault Fault
	claim types.NamespacedName
}

// faults maps each *injection to a context that ends when it is lifted.
type faults struct{ active sync.Map }

// meet does to a call what the injections for its claim say, if they are of this fault.
func (f *faults) meet(ctx context.Context, fault Fault, claim types.NamespacedName) error {
	for key, value := range f.active.Range {
		switch i, lasting := key.(*injection), value.(context.Context); {
		case i.fault != fault, i.claim != claim && i.claim != types.NamespacedName{Namespace: claim.Namespace}, lasting.Err() != nil:
		case fault != SlowProvisioning:
			return status.Error(codes.Internal, "stowagetest injected this failure")
		default:
			select {
			case <-lasting.Done():
			case <-ctx.Done():
				return status.FromContextError(ctx.Err()).Err()
			}
		}
	}
	return nil
}
