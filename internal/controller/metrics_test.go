package controller_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/go-logr/logr"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestMetricsBeyondLoopbackNeedPermission(t *testing.T) {
	w := testworld.New(t)
	server, err := controller.MetricsServer(w.Config, ":8443")
	must.Do(t, err)
	if !server.SecureServing {
		t.Error("tokens would travel in the clear")
	}
	filter, err := server.FilterProvider(nil, nil)
	must.Do(t, err)
	handler, err := filter(logr.Discard(), http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	must.Do(t, err)

	tokenOf := func(name string) string {
		account, request := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: w.ID, Name: name}},
			&authenticationv1.TokenRequest{}
		w.Create(account)
		must.Do(t, w.Client.SubResource("token").Create(t.Context(), account, request))
		return request.Status.Token
	}
	w.Create(&rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: w.ID},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "system:monitoring"},
		Subjects:   []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: w.ID, Name: "scraper"}},
	})
	for token, want := range map[string]int{
		"": http.StatusUnauthorized, "made-up": http.StatusUnauthorized,
		tokenOf("bystander"): http.StatusForbidden, tokenOf("scraper"): http.StatusOK,
	} {
		testenv.Eventually(t, http.StatusText(want), func() error {
			request, answer := httptest.NewRequest(http.MethodGet, "/metrics", nil), httptest.NewRecorder()
			request.Header.Set("Authorization", "Bearer "+token)
			handler.ServeHTTP(answer, request)
			if answer.Code != want {
				return fmt.Errorf("got %d", answer.Code)
			}
			return nil
		})
	}
}
