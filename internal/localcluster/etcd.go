package localcluster

import (
	"context"
	"fmt"
	"net/url"
	"path/filepath"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
)

// StartEtcd runs etcd in this process and returns once it serves. It admits
// only the API server's certificate, and has no peers to listen for.
func (l *Layout) StartEtcd(ctx context.Context, logFile string) (*embed.Etcd, error) {
	config := embed.NewConfig()
	config.Dir = filepath.Join(l.dir, "etcd")
	config.ListenPeerUrls = nil
	config.ListenClientUrls = []url.URL{{Scheme: "https", Host: loopback(l.etcdPort)}}
	config.AdvertiseClientUrls = config.ListenClientUrls
	// On a port shared with HTTP, gRPC goes through net/http and is far slower.
	config.ListenClientHttpUrls = []url.URL{{Scheme: "https", Host: loopback(l.etcdHTTPPort)}}
	config.EnableGRPCGateway = false
	config.ClientTLSInfo = transport.TLSInfo{
		CertFile:       l.pki("etcd.crt"),
		KeyFile:        l.pki("etcd.key"),
		TrustedCAFile:  l.pki("etcd-ca.crt"),
		ClientCertAuth: true,
	}
	// A lone member still waits out an election before it leads.
	config.TickMs, config.ElectionMs = 20, 200
	config.LogLevel, config.LogOutputs = "error", []string{logFile}

	etcd, err := embed.StartEtcd(config)
	if err != nil {
		return nil, fmt.Errorf("start etcd: %w", err)
	}
	select {
	case <-etcd.Server.ReadyNotify():
		return etcd, nil
	case <-ctx.Done():
		etcd.Server.Stop()
		etcd.Close()
		return nil, fmt.Errorf("start etcd: %w", context.Cause(ctx))
	}
}
