//go:build linux

package sandbox

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"
)

// tenant is a stowage run. It keeps a connection to the supervisor, which stops it before releasing its node's mounts.
type tenant struct {
	node    string
	conn    net.Conn
	process *os.Process
	gone    chan struct{}
}

// notice tells a tenant to stop its program.
type notice struct {
	Reason string        `json:"reason"`
	Grace  time.Duration `json:"grace"`
}

// lodge makes this process a tenant of a node, until leave.
func (s *Sandbox) lodge(ctx context.Context, node string, stop func(reason string, grace time.Duration)) (leave func(), _ error) {
	talk, err := s.open(ctx, &request{Lodge: node})
	if err != nil {
		return nil, err
	}
	go func() {
		for n := (notice{}); talk.answers.Decode(&n) == nil; {
			stop(n.Reason, n.Grace)
		}
		stop("the sandbox has died", 0)
	}()
	return talk.close, nil
}

// host returns when the tenant has left.
func (f *fleet) host(conn net.Conn, node string) error {
	process, err := peerProcess(conn)
	if err != nil {
		return err
	}
	t := &tenant{node, conn, process, make(chan struct{})}
	if err := f.admit(t); err != nil {
		return err
	}
	_, _ = io.Copy(io.Discard, conn)
	close(t.gone)
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.tenants, t)
	return nil
}

// admit replies under the lock, so that no notice overtakes the reply.
func (f *fleet) admit(t *tenant) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.running[t.node] == nil {
		return fmt.Errorf("node %s is down", t.node)
	}
	f.tenants[t] = true
	_ = json.NewEncoder(t.conn).Encode(reply{})
	return nil
}

// evict returns once the tenants of the nodes that are unplugged have left.
func (f *fleet) evict(n notice) {
	var leaving sync.WaitGroup
	f.mu.Lock()
	for t := range f.tenants {
		if f.running[t.node] != nil {
			continue
		}
		leaving.Go(func() {
			_ = json.NewEncoder(t.conn).Encode(n)
			select {
			case <-t.gone:
			case <-time.After(n.Grace + stopGrace):
				// Its program dies with it.
				_ = t.process.Kill()
				<-t.gone
			}
		})
	}
	f.mu.Unlock()
	leaving.Wait()
}
