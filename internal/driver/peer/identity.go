//go:build linux || darwin

package peer

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
)

// Identity is a key that lives only as long as the process. Drivers know each other by its hash, which they learn through
// the Kubernetes API, so no certificate authority, name or clock plays a part.
type Identity struct {
	certificate tls.Certificate
	// Key is the hash by which others know it.
	Key string
}

// NewIdentity makes a key.
func NewIdentity() (*Identity, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{}
	signed, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(signed)
	if err != nil {
		return nil, err
	}
	return &Identity{tls.Certificate{Certificate: [][]byte{signed}, PrivateKey: private}, hashOf(leaf)}, nil
}

func hashOf(c *x509.Certificate) string {
	sum := sha256.Sum256(c.RawSubjectPublicKeyInfo)
	return hex.EncodeToString(sum[:])
}

// keyOf returns the key that the other end has proved to hold.
func keyOf(state *tls.ConnectionState) string {
	if state == nil || len(state.PeerCertificates) == 0 {
		return ""
	}
	return hashOf(state.PeerCertificates[0])
}

var errStranger = errors.New("the other end does not have the expected key")

// config serves both ends. The check of the key takes the place of the usual one of a chain and a name.
func (id *Identity) config(expects func(key string) bool) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{id.certificate},
		ClientAuth: tls.RequireAnyClientCert, InsecureSkipVerify: true, SessionTicketsDisabled: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if key := keyOf(&state); key == "" || !expects(key) {
				return errStranger
			}
			return nil
		},
	}
}
