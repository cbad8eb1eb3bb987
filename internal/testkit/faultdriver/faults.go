package faultdriver

import (
	"context"
	"path"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// Fault disturbs calls of one method. The hook runs first, then the call hangs or fails. With
// neither Hang nor Code, the call goes on as usual once the hook returns.
type Fault struct {
	// AfterEffect lets the call change the ledger before it is disturbed.
	AfterEffect bool
	// Hook may block, or kill the caller. Its context ends when the caller gives up.
	Hook func(ctx context.Context, request proto.Message)
	// Hang withholds the answer until the caller gives up.
	Hang bool
	// Code is the error to answer with, and Message its text.
	Code    codes.Code
	Message string
	// Times is how many calls are disturbed. Zero means all, until the fault is cleared.
	Times int
}

type injection struct {
	Fault
	used int
}

// Inject adds a fault for a method, such as "CreateVolume", and returns the function that clears
// it. Several faults of one method are used up in the order given.
func (d *Driver) Inject(method string, fault Fault) (clear func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	in := &injection{Fault: fault}
	d.faults[method] = append(d.faults[method], in)
	return func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.faults[method] = slices.DeleteFunc(d.faults[method], func(other *injection) bool { return other == in })
	}
}

// Calls returns how often a method was called, disturbed or not.
func (d *Driver) Calls(method string) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.requests[method])
}

// Requests returns the requests of one type that the driver has received, oldest first.
func Requests[R proto.Message](d *Driver) []R {
	d.mu.Lock()
	defer d.mu.Unlock()
	var found []R
	for _, requests := range d.requests {
		for _, request := range requests {
			if r, ok := request.(R); ok {
				found = append(found, r)
			}
		}
	}
	return found
}

// intercept also holds the ledger's lock around each handler.
func (d *Driver) intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (resp any, err error) {
	request := req.(proto.Message)
	fault := d.receive(path.Base(info.FullMethod), request)
	handle := func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		resp, err = handler(ctx, req)
	}
	if fault.AfterEffect {
		handle()
	}
	if fault.Hook != nil {
		fault.Hook(ctx, request)
	}
	switch {
	case fault.Hang:
		<-ctx.Done()
		return nil, status.FromContextError(ctx.Err()).Err()
	case fault.Code != codes.OK:
		return nil, status.Error(fault.Code, "injected fault "+fault.Message)
	case !fault.AfterEffect:
		handle()
	}
	return resp, err
}

func (d *Driver) receive(method string, request proto.Message) Fault {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.requests[method] = append(d.requests[method], request)
	for _, in := range d.faults[method] {
		if in.Times == 0 || in.used < in.Times {
			in.used++
			return in.Fault
		}
	}
	return Fault{}
}
