package usage

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/endpoint"
)

// PortLabel on a Node holds the port on 127.0.0.1 at which its agent serves statistics. An API server does not
// proxy to loopback, so a client on the same machine asks the agent itself, which checks the same right.
const PortLabel = "stowage.local/stats-port"

// agentPorts is empty unless the cluster is on this machine. A node that it misses is asked through the API server.
func (r *Reader) agentPorts(ctx context.Context) map[string]uint16 {
	if !endpoint.OnLoopback(r.server.Host) {
		return nil
	}
	address := r.server.JoinPath("api/v1/nodes")
	address.RawQuery = url.Values{"labelSelector": {PortLabel}}.Encode()
	var nodes metav1.PartialObjectMetadataList
	if r.get(ctx, r.api, address, &nodes) != nil {
		return nil
	}
	ports := map[string]uint16{}
	for _, node := range nodes.Items {
		if port, err := strconv.ParseUint(node.Labels[PortLabel], 10, 16); err == nil {
			ports[node.Name] = uint16(port)
		}
	}
	return ports
}

// agent returns a client that shows its credentials only to the holder of the node's certificate.
func (r *Reader) agent(node string, port uint16) (*http.Client, *url.URL, error) {
	security, err := rest.TLSConfigFor(r.config)
	if err != nil {
		return nil, nil, err
	}
	if security == nil || security.RootCAs == nil {
		return nil, nil, errors.New("the kubeconfig has no certificate authority to check the agent with")
	}
	// The certificate names a node and no host, so the usual check gives way to this one.
	security.InsecureSkipVerify = true
	security.VerifyConnection = func(state tls.ConnectionState) error { return isNode(state.PeerCertificates, security.RootCAs, node) }
	transport, err := rest.HTTPWrappersForConfig(r.config, &http.Transport{TLSClientConfig: security, DisableKeepAlives: true})
	address := &url.URL{Scheme: "https", Host: net.JoinHostPort("127.0.0.1", strconv.Itoa(int(port))), Path: SummaryPath}
	return &http.Client{Transport: transport, CheckRedirect: stayPut}, address, err
}

func isNode(chain []*x509.Certificate, roots *x509.CertPool, node string) error {
	options := x509.VerifyOptions{
		Roots: roots, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
	for _, certificate := range chain[1:] {
		options.Intermediates.AddCert(certificate)
	}
	if _, err := chain[0].Verify(options); err != nil {
		return fmt.Errorf("check the agent's certificate: %w", err)
	}
	if name := chain[0].Subject.CommonName; name != "system:node:"+node {
		return fmt.Errorf("the server at the agent's port is %q", name)
	}
	return nil
}
