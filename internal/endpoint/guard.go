package endpoint

import (
	"log/slog"
	"net/http"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

// Guard lets the cluster decide who may make a request. It does the job of controller-runtime's filter
// without linking k8s.io/apiserver and CEL into a program that also runs on every node.
type Guard struct{ reviews kubernetes.Interface }

// NewGuard gives the reviews a slow client of their own, so that strangers cannot use up the server's requests.
func NewGuard(cluster *rest.Config) (Guard, error) {
	slow := rest.CopyConfig(cluster)
	slow.QPS, slow.Burst, slow.RateLimiter = 5, 10, nil
	reviews, err := kubernetes.NewForConfig(slow)
	return Guard{reviews}, err
}

// Require passes on the requests of those who have a right. A nil right is that to get the request's path.
// A caller is known by a client certificate that the server has verified, or else by a token.
func (g Guard) Require(right *authorizationv1.ResourceAttributes, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		status, err := g.review(request, right)
		if err != nil {
			slog.Error("cannot check a request", "path", request.URL.Path, "error", err)
		}
		if status != http.StatusOK {
			http.Error(w, http.StatusText(status), status)
			return
		}
		next.ServeHTTP(w, request)
	})
}

func (g Guard) review(request *http.Request, right *authorizationv1.ResourceAttributes) (status int, _ error) {
	user, err := g.identify(request)
	if err != nil {
		return http.StatusInternalServerError, err
	}
	if user.Username == "" {
		return http.StatusUnauthorized, nil
	}
	spec := authorizationv1.SubjectAccessReviewSpec{
		User: user.Username, UID: user.UID, Groups: user.Groups, Extra: map[string]authorizationv1.ExtraValue{}, ResourceAttributes: right,
	}
	for key, values := range user.Extra {
		spec.Extra[key] = authorizationv1.ExtraValue(values)
	}
	if right == nil {
		spec.NonResourceAttributes = &authorizationv1.NonResourceAttributes{Verb: "get", Path: request.URL.Path}
	}
	access, err := g.reviews.AuthorizationV1().SubjectAccessReviews().Create(request.Context(),
		&authorizationv1.SubjectAccessReview{Spec: spec}, metav1.CreateOptions{})
	if err != nil {
		return http.StatusInternalServerError, err
	}
	if !access.Status.Allowed {
		return http.StatusForbidden, nil
	}
	return http.StatusOK, nil
}

// identify returns no name for a stranger.
func (g Guard) identify(request *http.Request) (nobody authenticationv1.UserInfo, _ error) {
	if request.TLS != nil && len(request.TLS.VerifiedChains) > 0 {
		subject := request.TLS.VerifiedChains[0][0].Subject
		groups := append([]string{"system:authenticated"}, subject.Organization...)
		return authenticationv1.UserInfo{Username: subject.CommonName, Groups: groups}, nil
	}
	token, ok := strings.CutPrefix(request.Header.Get("Authorization"), "Bearer ")
	if !ok || token == "" {
		return nobody, nil
	}
	who, err := g.reviews.AuthenticationV1().TokenReviews().Create(request.Context(),
		&authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}, metav1.CreateOptions{})
	if err != nil || !who.Status.Authenticated {
		return nobody, err
	}
	return who.Status.User, nil
}
