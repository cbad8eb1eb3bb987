package testcluster_test

import (
	"net/http"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

func TestAClusterKeepsItsDataAndEnforcesRBAC(t *testing.T) {
	c := testcluster.Start(t, testcluster.Options{})
	namespace := c.Namespace(t)

	stranger := kubernetes.NewForConfigOrDie(c.ConfigFor(t, "stranger"))
	if _, err := stranger.CoreV1().Secrets(namespace).List(t.Context(), metav1.ListOptions{}); !apierrors.IsForbidden(err) {
		t.Errorf("a stranger listed secrets: %v", err)
	}

	c.Compact(t)
	c.RestartEtcd(t)
	var requests atomic.Int32
	proxied := kubernetes.NewForConfigOrDie(c.Proxy(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			requests.Add(1)
			next.ServeHTTP(w, r)
		})
	}))
	testenv.Eventually(t, "the namespace", func() error {
		_, err := proxied.CoreV1().Namespaces().Get(t.Context(), namespace, metav1.GetOptions{})
		return err
	})
	if requests.Load() == 0 {
		t.Error("the proxy saw no request")
	}
}
