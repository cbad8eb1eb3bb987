package write

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	utilversion "k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/version"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// compiledFor is the release of Kubernetes that k8s.io/api describes. A test
// holds it to go.mod.
var compiledFor = utilversion.MajorMinor(1, 37)

// Client lets this package replace whole claims and volumes, which costs the API
// server much less than a patch, for as long as that cannot drop a field. With
// any other client every write is a patch.
type Client struct {
	client.Client
	knowsEveryField atomic.Bool
}

// FollowServerVersion keeps the choice between replacing and patching right,
// across upgrades of the API server, until ctx ends. It returns once it has
// made the first choice.
func (c *Client) FollowServerVersion(ctx context.Context, serverVersion func(context.Context) (*version.Info, error)) {
	choose := func(ctx context.Context) (done bool, _ error) {
		info, err := serverVersion(ctx)
		if err != nil && ctx.Err() == nil {
			slog.Warn("cannot read the API server's version, so writes are patches", "error", err)
		}
		c.knowsEveryField.Store(err == nil && olderThanOurTypes(info.GitVersion))
		return false, nil
	}
	_, _ = choose(ctx)
	go func() { _ = wait.PollUntilContextCancel(ctx, time.Minute, false, choose) }()
}

// olderThanOurTypes wants a strictly older release, because during an upgrade
// the next request may reach an API server that is one release ahead of the one
// that answered.
func olderThanOurTypes(gitVersion string) bool {
	server, err := utilversion.ParseGeneric(gitVersion)
	return err == nil && server.Major() == compiledFor.Major() && server.Minor() < compiledFor.Minor()
}

// replaceable admits only the kinds that the cache holds whole. It drops their
// managed fields, but the API server keeps those when a write has none.
func replaceable(c client.Client, object client.Object) bool {
	switch object.(type) {
	case *corev1.PersistentVolume, *corev1.PersistentVolumeClaim:
		ours, ok := c.(*Client)
		return ok && ours.knowsEveryField.Load() && object.GetResourceVersion() != ""
	}
	return false
}
