//go:build linux

package node_test

import (
	"context"
	"net"
	"os"
	"path"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/stowage/stowage/internal/socket"
	"github.com/stowage/stowage/internal/testkit/must"
)

// tap passes the agent's calls on to the real driver, and lets a test step in.
type tap struct {
	mu    sync.Mutex
	calls map[call]int
	hooks map[call]hook
}

type call struct{ method, volume string }

// hook stands in for one call. It may pass the call on by calling forward.
type hook func(ctx context.Context, forward func() error) error

func startTap(r *rig, address, target string) *tap {
	conn, err := socket.GRPC(target,
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1, MaxDelay: time.Second}, MinConnectTimeout: time.Minute,
		}))
	must.Do(r, err)
	t := &tap{calls: map[call]int{}, hooks: map[call]hook{}}
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		// An Empty keeps the fields that it does not know, which is all of them.
		var request, answer emptypb.Empty
		if err := stream.RecvMsg(&request); err != nil {
			return err
		}
		method, _ := grpc.MethodFromServerStream(stream)
		forward := func() error { return conn.Invoke(stream.Context(), method, &request, &answer) }
		if err := t.receive(path.Base(method), &request)(stream.Context(), forward); err != nil {
			return err
		}
		return stream.SendMsg(&answer)
	}))
	listener, err := net.Listen("unix", address)
	must.Do(r, err)
	must.Do(r, os.Chmod(address, 0o666))
	go func() { _ = server.Serve(listener) }()
	r.Cleanup(func() {
		server.Stop()
		must.Do(r, conn.Close())
	})
	return t
}

func (t *tap) receive(method string, request *emptypb.Empty) hook {
	// Every Node call that concerns a volume has its ID as the first field.
	var named csi.NodeUnstageVolumeRequest
	_ = proto.Unmarshal(request.ProtoReflect().GetUnknown(), &named)
	key := call{method, named.GetVolumeId()}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.calls[key]++
	if once := t.hooks[key]; once != nil {
		delete(t.hooks, key)
		return once
	}
	return func(_ context.Context, forward func() error) error { return forward() }
}

// once sets a hook for the next such call, and returns a channel that is closed when the hook has run.
func (t *tap) once(method, volume string, h hook) <-chan struct{} {
	done := make(chan struct{})
	t.mu.Lock()
	defer t.mu.Unlock()
	t.hooks[call{method, volume}] = func(ctx context.Context, forward func() error) error {
		defer close(done)
		return h(ctx, forward)
	}
	return done
}

func (t *tap) count(method, volume string) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.calls[call{method, volume}]
}
