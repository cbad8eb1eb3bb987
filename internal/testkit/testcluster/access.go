package testcluster

import (
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/renameio/v2"
	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/localcluster"
	"github.com/stowage/stowage/internal/testkit/must"
)

// ConfigFor returns credentials for a user, who has no permissions but those
// of the groups.
func (c *Cluster) ConfigFor(tb testing.TB, user string, groups ...string) *rest.Config {
	tb.Helper()
	config, err := c.layout.Config(user, groups...)
	must.Do(tb, err)
	return config
}

// WriteKubeconfig saves config for a program and returns the file's path.
func (c *Cluster) WriteKubeconfig(tb testing.TB, config *rest.Config) string {
	tb.Helper()
	path := filepath.Join(tb.TempDir(), "kubeconfig")
	must.Do(tb, localcluster.WriteKubeconfig(path, config))
	return path
}

// Proxy returns a way to the API server, as an administrator, on which each
// request passes through middleware.
func (c *Cluster) Proxy(tb testing.TB, middleware func(next http.Handler) http.Handler) *rest.Config {
	tb.Helper()
	return c.ProxyFor(tb, c.Config, middleware)
}

// ProxyFor is Proxy with other credentials.
func (c *Cluster) ProxyFor(tb testing.TB, config *rest.Config, middleware func(next http.Handler) http.Handler) *rest.Config {
	tb.Helper()
	target, err := url.Parse(config.Host)
	must.Do(tb, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport, err = rest.TransportFor(config)
	must.Do(tb, err)
	proxy.ErrorLog = log.New(io.Discard, "", 0)

	server := httptest.NewUnstartedServer(middleware(proxy))
	server.EnableHTTP2 = true
	server.Config.ErrorLog = proxy.ErrorLog
	server.StartTLS()
	// Server.Close would wait for watches that are still open.
	tb.Cleanup(func() { _ = server.Config.Close() })
	return &rest.Config{
		Host:            server.URL,
		TLSClientConfig: rest.TLSClientConfig{CAData: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})},
		QPS:             -1,
	}
}

// TrustClientsOf has the API server accept, shortly, the certificates of these authorities beside its own, and of no others.
func (c *Cluster) TrustClientsOf(tb testing.TB, authorities ...[]byte) {
	tb.Helper()
	bundle := slices.Concat(c.Config.CAData, slices.Concat(authorities...))
	must.Do(tb, renameio.WriteFile(filepath.Join(c.dir, "pki", "ca.crt"), bundle, 0o600))
}
