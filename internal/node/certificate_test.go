//go:build linux

package node_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"flag"
	"os"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/must"
)

var certificateLifetime = flag.Duration("certificate-lifetime", 10*time.Minute,
	"of the agent's renewed certificates; under two minutes, the test waits for the first to expire")

// signed is a certificate and its key, in PEM.
type signed struct{ cert, key []byte }

// sign makes a certificate that has 3% of its life left. Without an authority it makes one.
func sign(t *testing.T, subject pkix.Name, authority *signed) signed {
	key := must.Get(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t)
	template := &x509.Certificate{
		Subject: subject, NotBefore: time.Now().Add(-32 * time.Hour), NotAfter: time.Now().Add(time.Hour),
		IsCA: authority == nil, BasicConstraintsValid: true,
	}
	parent := tls.Certificate{Leaf: template, PrivateKey: key}
	if authority != nil {
		parent = must.Get(tls.X509KeyPair(authority.cert, authority.key))(t)
	}
	der := must.Get(x509.CreateCertificate(rand.Reader, template, parent.Leaf, key.Public(), parent.PrivateKey))(t)
	return signed{must.Get(certutil.EncodeCertificates(&x509.Certificate{Raw: der}))(t), must.Get(keyutil.MarshalPrivateKeyToPEM(key))(t)}
}

// The kubeconfig's certificate does not expire here. The server stops trusting its authority, which has the same effect and takes no time.
func TestTheAgentRenewsItsCertificateAndOutlivesTheFirst(t *testing.T) {
	r := newRig(t, asOrdinaryUser)
	first, signer := sign(t, pkix.Name{CommonName: "first"}, nil), sign(t, pkix.Name{CommonName: "signer"}, nil)
	r.cluster.TrustClientsOf(t, first.cert, signer.cert)
	lasting := sign(t, pkix.Name{CommonName: "system:node:" + r.node, Organization: []string{"system:nodes"}}, &first)
	original := *r.config
	r.config.CertData, r.config.KeyData = lasting.cert, lasting.key
	old := must.Get(kubernetes.NewForConfig(r.config))(t)
	// worksOn shows that the agent can still write: it puts its Node back.
	worksOn := func() {
		t.Helper()
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: r.node}}
		for range 2 {
			r.eventually("the Node", func() error { return r.cluster.Client.Get(t.Context(), client.ObjectKeyFromObject(node), node) })
			r.delete(node)
		}
	}
	r.start()
	worksOn()

	// kubeadm makes this binding.
	r.create(&rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: r.node},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient"},
		Subjects:   []rbacv1.Subject{{Kind: "Group", Name: "system:nodes"}},
	})
	must.Do(t, os.WriteFile(r.path("signer.crt"), signer.cert, 0o600))
	must.Do(t, os.WriteFile(r.path("signer.key"), signer.key, 0o600))
	r.cluster.StartControllerManager(t, "--controllers=csrapproving,csrsigning", "--cluster-signing-duration="+certificateLifetime.String(),
		"--cluster-signing-cert-file="+r.path("signer.crt"), "--cluster-signing-key-file="+r.path("signer.key"))
	file := filepath.Join(r.state, "client.pem")
	var renewed tls.Certificate
	r.eventually("a renewed certificate", func() (err error) {
		renewed, err = tls.LoadX509KeyPair(file, file)
		return err
	})
	r.check(must.Get(os.Stat(file))(t).Mode() == 0o600, "others can read the key")

	r.cluster.TrustClientsOf(t, signer.cert)
	r.eventually("the first certificate is refused", func() error {
		_, err := old.Discovery().ServerVersion()
		return expect(apierrors.IsUnauthorized(err), "the answer is %v", err)
	})
	if *certificateLifetime < 2*time.Minute {
		time.Sleep(time.Until(renewed.Leaf.NotAfter))
	}
	worksOn()
	r.agent.Kill()
	r.start()
	worksOn()

	// A new kubeconfig wins over what was renewed from the old one.
	r.agent.Kill()
	r.cluster.TrustClientsOf(t)
	r.config = &original
	r.start()
	worksOn()
}
