//go:build linux

package node

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"
	authorizationv1 "k8s.io/api/authorization/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/endpoint"
	"github.com/stowage/stowage/internal/usage"
)

// summaryTimeout is less than a reader's, so that one volume that hangs does not silence the node.
const summaryTimeout = usage.DefaultTimeout - 500*time.Millisecond

// withStatsPort adds the label by which readers find the listener, if there is one.
func withStatsPort(labels map[string]string, listener net.Listener) map[string]string {
	if listener == nil {
		return labels
	}
	all := map[string]string{}
	maps.Copy(all, labels)
	_, all[usage.PortLabel], _ = net.SplitHostPort(listener.Addr().String())
	return all
}

// serveStatistics stands in for a kubelet behind the API server's proxy, and so asks for the same right.
// It proves itself with the node's own certificate, and trusts the authority of the node's kubeconfig.
func (a *agent) serveStatistics(ctx context.Context, group *errgroup.Group, listener net.Listener, config *rest.Config) error {
	if listener == nil {
		return nil
	}
	own, tlsErr := credentialsOf(config)
	guard, guardErr := endpoint.NewGuard(config)
	if err := errors.Join(tlsErr, guardErr); err != nil {
		return fmt.Errorf("serve statistics: %w", err)
	}
	if own == nil || own.RootCAs == nil || own.GetClientCertificate == nil {
		return errors.New("--stats-address needs a kubeconfig with a client certificate and a certificate authority")
	}
	secured := tls.NewListener(listener, &tls.Config{
		MinVersion: tls.VersionTLS13, ClientAuth: tls.VerifyClientCertIfGiven, ClientCAs: own.RootCAs,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			return own.GetClientCertificate(&tls.CertificateRequestInfo{})
		},
	})
	right := &authorizationv1.ResourceAttributes{Verb: "get", Version: "v1", Resource: "nodes", Subresource: "proxy", Name: a.name}
	mux := http.NewServeMux()
	mux.Handle("GET "+usage.SummaryPath, guard.Require(right, http.HandlerFunc(a.summary)))
	group.Go(func() error { return endpoint.Serve(ctx, secured, mux) })
	return nil
}

// credentialsOf looks into the transport if there is one, which is where a certificate that gets renewed is kept.
func credentialsOf(config *rest.Config) (*tls.Config, error) {
	if config.Transport != nil {
		return utilnet.TLSClientConfig(config.Transport)
	}
	return rest.TLSConfigFor(config)
}

func (a *agent) summary(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), summaryTimeout)
	defer cancel()
	mounted := a.engine.MountedClaims()
	readings := a.host.Measure(ctx, mounted)
	a.host.CheckHealth(ctx, mounted, readings)
	for _, failure := range a.engine.Failures() {
		reading := readings[failure.Claim]
		reading.Time, reading.HealthKnown = time.Now(), true
		reading.Problems = append(reading.Problems, usage.Problem{Reason: failure.Reason, Message: failure.Message})
		readings[failure.Claim] = reading
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(usage.Summarize(readings))
}
