package apiclient

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"time"

	"github.com/google/renameio/v2"
	certificatesv1 "k8s.io/api/certificates/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/certificate"
	"k8s.io/client-go/util/connrotation"
)

// recheck is how soon a certificate that another program put in the kubeconfig's files is taken up.
const recheck = 10 * time.Second

// RenewCertificate returns a configuration whose client certificate is renewed as a kubelet's is, until ctx ends, and kept
// in file. Any credentials but a certificate of this node come back as they are.
func RenewCertificate(ctx context.Context, config *rest.Config, node, file string) (*rest.Config, error) {
	store := &certificates{config: config, file: file, renewed: make(chan struct{}, 1)}
	subject := pkix.Name{CommonName: "system:node:" + node, Organization: []string{"system:nodes"}}
	// A certificate that cannot be read is for the client to report. A renewed one would lack any further group.
	if given, err := store.given(); err != nil || given.Leaf.Subject.CommonName != subject.CommonName ||
		!slices.Equal(given.Leaf.Subject.Organization, subject.Organization) {
		return config, nil
	}
	dialer := connrotation.NewDialer((&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext)
	renewing, err := presenting(config, store, dialer)
	if err != nil {
		return nil, fmt.Errorf("set up the renewal of the client certificate: %w", err)
	}
	manager, err := certificate.NewManager(&certificate.Config{
		ClientsetFn:      func(*tls.Certificate) (kubernetes.Interface, error) { return kubernetes.NewForConfig(renewing) },
		Template:         &x509.CertificateRequest{Subject: subject},
		SignerName:       certificatesv1.KubeAPIServerClientKubeletSignerName,
		GetUsages:        certificate.DefaultKubeletClientGetUsages,
		CertificateStore: store,
		Ctx:              &ctx,
	})
	if err != nil {
		return nil, fmt.Errorf("set up the renewal of the client certificate: %w", err)
	}
	go store.watch(ctx, store.leaf(), dialer.CloseAll)
	manager.Start()
	return renewing, nil
}

func presenting(config *rest.Config, store *certificates, dialer *connrotation.Dialer) (*rest.Config, error) {
	secured, err := rest.TLSConfigFor(config)
	if err != nil {
		return nil, err
	}
	secured.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return store.Current() }
	next := rest.CopyConfig(config)
	next.TLSClientConfig = rest.TLSClientConfig{}
	next.Transport = utilnet.SetTransportDefaults(&http.Transport{
		Proxy: config.Proxy, TLSClientConfig: secured, DialContext: dialer.DialContext,
	})
	return next, nil
}

// certificates is the certificate.Store of the kubeconfig's certificate and the last one that came from it.
type certificates struct {
	config  *rest.Config
	file    string
	renewed chan struct{}
}

func (c *certificates) given() (*tls.Certificate, error) {
	if c.config.CertFile != "" && c.config.KeyFile != "" && len(c.config.CertData)+len(c.config.KeyData) == 0 {
		pair, err := tls.LoadX509KeyPair(c.config.CertFile, c.config.KeyFile)
		return &pair, err
	}
	pair, err := tls.X509KeyPair(c.config.CertData, c.config.KeyData)
	return &pair, err
}

// heading starts the file. It ties the file to one kubeconfig, so that a new one, which may be of another authority, wins.
func heading(given *tls.Certificate) []byte {
	return fmt.Appendf(nil, "version 1, renewed from %x\n", sha256.Sum256(given.Leaf.Raw))
}

// Current implements certificate.Store.
func (c *certificates) Current() (*tls.Certificate, error) {
	given, err := c.given()
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig's client certificate: %w", err)
	}
	text, err := os.ReadFile(c.file)
	if err != nil || !bytes.HasPrefix(text, heading(given)) {
		return given, nil
	}
	renewed, err := tls.X509KeyPair(text, text)
	if err != nil || time.Now().After(renewed.Leaf.NotAfter) {
		return given, nil
	}
	return &renewed, nil
}

// Update implements certificate.Store.
func (c *certificates) Update(cert, key []byte) (*tls.Certificate, error) {
	given, err := c.given()
	if err != nil {
		return nil, err
	}
	renewed, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return nil, err
	}
	text := slices.Concat(heading(given), cert, []byte("\n"), key)
	if err := renameio.WriteFile(c.file, text, 0o600, renameio.WithStaticPermissions(0o600)); err != nil {
		return nil, err
	}
	slog.Info("renewed the client certificate", "expires", renewed.Leaf.NotAfter)
	select {
	case c.renewed <- struct{}{}:
	default:
	}
	return &renewed, nil
}

func (c *certificates) leaf() *x509.Certificate {
	if current, err := c.Current(); err == nil {
		return current.Leaf
	}
	return nil
}

// watch hangs up when the certificate changes. A connection keeps the one that it began with, and is refused once that expires.
func (c *certificates) watch(ctx context.Context, inUse *x509.Certificate, hangUp func()) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.renewed:
		case <-time.After(recheck):
		}
		if current := c.leaf(); current != nil && !current.Equal(inUse) {
			inUse = current
			hangUp()
		}
	}
}
