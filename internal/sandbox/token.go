//go:build linux

package sandbox

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/google/renameio/v2"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/sandbox/chart"
)

const (
	// tokenLife is that of the sandbox's certificates.
	tokenLife  = 10 * 365 * 24 * time.Hour
	tokenCheck = 5 * time.Second
)

// token is the credential of a node's controller. The API server binds it to
// the Node, and then names that node to the admission policies just as it does
// for a pod's token.
type token struct {
	api  client.Client
	node node
	// boundTo is the Node object of the token in the file.
	boundTo types.UID
}

// renew writes a token unless the one in the file is bound to this very Node.
func (t *token) renew(ctx context.Context, object *corev1.Node) error {
	if object.UID == t.boundTo {
		return nil
	}
	account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: chart.Namespace, Name: chart.DriverAccount}}
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
		ExpirationSeconds: new(int64(tokenLife.Seconds())),
		BoundObjectRef:    &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Node", Name: object.Name, UID: object.UID},
	}}
	if err := t.api.SubResource("token").Create(ctx, account, request); err != nil {
		return fmt.Errorf("request a token for node %s: %w", object.Name, err)
	}
	if err := renameio.WriteFile(t.node.controllerToken(), []byte(request.Status.Token), 0o600); err != nil {
		return err
	}
	t.boundTo = object.UID
	return nil
}

// keepFresh follows a Node that is deleted and registered again, which voids its token.
func (t *token) keepFresh(ctx context.Context) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		var object corev1.Node
		if t.api.Get(ctx, client.ObjectKey{Name: t.node.name}, &object) != nil {
			return
		}
		if err := t.renew(ctx, &object); err != nil && ctx.Err() == nil {
			slog.Warn("will try again", "error", err)
		}
	}, tokenCheck)
}
