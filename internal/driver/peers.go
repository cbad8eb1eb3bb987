//go:build linux || darwin

package driver

import (
	"context"
	"fmt"
	"net"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/peer"
)

// servePeers takes volumes from other drivers at an address, if there is one.
func (s *service) servePeers(ctx context.Context, group *errgroup.Group, address string) (err error) {
	s.identity, err = peer.NewIdentity()
	if err != nil || address == "" {
		return err
	}
	// A pod's IPv6 address comes from the downward API with no brackets.
	if cut := strings.LastIndex(address, ":"); cut > 0 && net.ParseIP(address[:cut]) != nil {
		address = net.JoinHostPort(address[:cut], address[cut+1:])
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("serve other nodes: %w", err)
	}
	if listener.Addr().(*net.TCPAddr).IP.IsUnspecified() {
		_ = listener.Close()
		return fmt.Errorf("serve other nodes: %q must name the address at which they reach this one", address)
	}
	s.peerAddress = listener.Addr().String()
	group.Go(func() error { return peer.Serve(ctx, listener, s.identity, s.receptions) })
	return nil
}

func (s *service) identify(context.Context, struct{}) (control.Peer, error) {
	return control.Peer{Address: s.peerAddress, Key: s.identity.Key}, nil
}
