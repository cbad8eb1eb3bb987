package localcluster

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"time"

	"github.com/google/renameio/v2"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

// authority signs certificates. Its key is never written down.
type authority struct {
	key  *ecdsa.PrivateKey
	cert *x509.Certificate
	pem  []byte
}

func newAuthority(name string) (*authority, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	cert, err := certutil.NewSelfSignedCACert(certutil.Config{CommonName: name, NotBefore: time.Now().Add(-time.Hour)}, key)
	if err != nil {
		return nil, err
	}
	encoded, err := certutil.EncodeCertificates(cert)
	return &authority{key, cert, encoded}, err
}

func (a *authority) issue(subject pkix.Name, usage ...x509.ExtKeyUsage) (certPEM, keyPEM []byte, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject:     subject,
		NotBefore:   a.cert.NotBefore,
		NotAfter:    a.cert.NotAfter,
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: usage,
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}, a.cert, key.Public(), a.key)
	if err != nil {
		return nil, nil, err
	}
	if certPEM, err = certutil.EncodeCertificates(&x509.Certificate{Raw: der}); err != nil {
		return nil, nil, err
	}
	keyPEM, err = keyutil.MarshalPrivateKeyToPEM(key)
	return certPEM, keyPEM, err
}

// writeKeys gives etcd an authority of its own, so that no client of the API
// can go round it.
func (l *Layout) writeKeys() (err error) {
	if l.authority, err = l.writeServerKeys("ca", "apiserver", x509.ExtKeyUsageServerAuth); err != nil {
		return err
	}
	if _, err = l.writeServerKeys("etcd-ca", "etcd", x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth); err != nil {
		return err
	}
	signer := l.pki("service-account.key")
	if _, err := os.Stat(signer); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	key, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return err
	}
	return renameio.WriteFile(signer, key, 0o600)
}

func (l *Layout) writeServerKeys(authorityName, server string, usage ...x509.ExtKeyUsage) (*authority, error) {
	a, err := newAuthority("stowage-" + authorityName)
	if err != nil {
		return nil, err
	}
	cert, key, err := a.issue(pkix.Name{CommonName: server}, usage...)
	if err != nil {
		return nil, err
	}
	return a, errors.Join(
		os.WriteFile(l.pki(authorityName+".crt"), a.pem, 0o600),
		os.WriteFile(l.pki(server+".crt"), cert, 0o600),
		os.WriteFile(l.pki(server+".key"), key, 0o600),
	)
}

// Config returns credentials for a user, with no client-side rate limit.
func (l *Layout) Config(user string, groups ...string) (*rest.Config, error) {
	cert, key, err := l.authority.issue(pkix.Name{CommonName: user, Organization: groups}, x509.ExtKeyUsageClientAuth)
	if err != nil {
		return nil, fmt.Errorf("issue a certificate for %s: %w", user, err)
	}
	return &rest.Config{
		Host:            "https://" + loopback(l.apiPort),
		TLSClientConfig: rest.TLSClientConfig{CAData: l.authority.pem, CertData: cert, KeyData: key},
		QPS:             -1,
	}, nil
}

// TokenConfig returns credentials that are read from a file, again and again, as a pod's are.
func (l *Layout) TokenConfig(file string) *rest.Config {
	return &rest.Config{
		Host:            "https://" + loopback(l.apiPort),
		TLSClientConfig: rest.TLSClientConfig{CAData: l.authority.pem},
		BearerTokenFile: file,
	}
}

// WriteKubeconfig saves config in a file that only its owner can read.
func WriteKubeconfig(path string, config *rest.Config) error {
	const name = "stowage"
	data, err := clientcmd.Write(clientcmdapi.Config{
		CurrentContext: name,
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: config.Host, CertificateAuthorityData: config.CAData}},
		AuthInfos: map[string]*clientcmdapi.AuthInfo{
			name: {
				ClientCertificateData: config.CertData, ClientKeyData: config.KeyData,
				Token: config.BearerToken, TokenFile: config.BearerTokenFile,
			},
		},
	})
	if err != nil {
		return err
	}
	return renameio.WriteFile(path, data, 0o600, renameio.WithStaticPermissions(0o600))
}
