package apiclient

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

const longestTokenUse = 24 * time.Hour

// token is a service account token that is bound to one pod.
type token struct {
	latest atomic.Pointer[tokenAnswer]
}

type tokenAnswer struct {
	text string
	err  error
}

func (v view) Token(pod *corev1.Pod, source *corev1.ServiceAccountTokenProjection) (string, error) {
	spec := authenticationv1.TokenRequestSpec{
		ExpirationSeconds: source.ExpirationSeconds,
		BoundObjectRef:    &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID},
	}
	if source.Audience != "" {
		spec.Audiences = []string{source.Audience}
	}
	s := subject{"token", pod.Namespace, fmt.Sprintf("%s/%d/%s", pod.UID, ptr.Deref(source.ExpirationSeconds, 0), source.Audience)}
	account := cmp.Or(pod.Spec.ServiceAccountName, "default")
	t := v.subscribe(s, func(t *topic) {
		t.token = &token{}
		v.feed(t, func(ctx context.Context) { v.c.renewToken(ctx, s, account, spec, t.token) })
	})
	if answer := t.token.latest.Load(); answer != nil {
		return answer.text, answer.err
	}
	return "", podvolumes.Waiting("waiting for a token of service account " + account)
}

// useFor returns four fifths of the life that the API server granted. Its time of expiry would
// mislead a node whose clock is wrong.
func useFor(issued *authenticationv1.TokenRequest) time.Duration {
	life := time.Duration(ptr.Deref(issued.Spec.ExpirationSeconds, 0)) * time.Second
	return min(max(life/5*4, time.Second), longestTokenUse)
}

// renewToken gets a token, and another before each expires.
func (c *Client) renewToken(ctx context.Context, s subject, account string, spec authenticationv1.TokenRequestSpec, into *token) {
	const firstRetry, lastRetry = 25 * time.Millisecond, 10 * time.Second
	started, retry := time.Now(), firstRetry
	for {
		var issued *authenticationv1.TokenRequest
		err := request(ctx, c.reads, func(ctx context.Context) (err error) {
			accounts := c.api.CoreV1().ServiceAccounts(s.namespace)
			issued, err = accounts.CreateToken(ctx, account, &authenticationv1.TokenRequest{Spec: spec}, metav1.CreateOptions{})
			return err
		})
		pause := retry
		retry = min(2*retry, lastRetry)
		if err == nil {
			into.latest.Store(&tokenAnswer{text: issued.Status.Token})
			pause, retry = useFor(issued), firstRetry
		} else if time.Since(started) > patience {
			into.latest.Store(&tokenAnswer{err: fmt.Errorf("get a token of service account %s: %w", account, err)})
		}
		c.interest.publish(s)
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}
