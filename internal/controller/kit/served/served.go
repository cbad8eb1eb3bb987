// Package served holds back a reconciler until the cluster serves its kinds, so
// that a cluster without them loses that reconciler and nothing else.
package served

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
)

const longestPause = 10 * time.Second

// When calls setup, after the manager has started, once all the kinds are served.
// It asks discovery, which unlike a watch on definitions needs no permission.
func When(mgr manager.Manager, name string, kinds []client.Object, setup func(context.Context) error) error {
	return Once(mgr, name, func(context.Context) error { return find(mgr, kinds) }, setup)
}

// Once is When for any check of the API.
func Once(mgr manager.Manager, name string, check, setup func(context.Context) error) error {
	return mgr.Add(manager.RunnableFunc(func(ctx context.Context) error {
		for pause, told := 100*time.Millisecond, false; ; pause = min(2*pause, longestPause) {
			err := check(ctx)
			if err == nil {
				break
			}
			if !told {
				slog.InfoContext(ctx, "waiting until the cluster serves an API", "controller", name, "reason", err)
				told = true
			}
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(pause):
			}
		}
		if err := setup(ctx); err != nil && ctx.Err() == nil {
			return fmt.Errorf("set up %s: %w", name, err)
		}
		return nil
	}))
}

func find(mgr manager.Manager, kinds []client.Object) error {
	for _, kind := range kinds {
		gvk, err := mgr.GetClient().GroupVersionKindFor(kind)
		if err != nil {
			return err
		}
		if _, err := mgr.GetRESTMapper().RESTMapping(gvk.GroupKind(), gvk.Version); err != nil {
			return err
		}
	}
	return nil
}
