package testworld

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/stowage/stowage/internal/controller/cluster/snapshotbinder"
	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/csi/modifier"
	"github.com/stowage/stowage/internal/controller/csi/resizer"
	"github.com/stowage/stowage/internal/controller/csi/snapshotter"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

const reconcilersUser = "reconcilers"

func rule(group, resources, verbs string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{APIGroups: []string{group}, Resources: strings.Fields(resources), Verbs: strings.Fields(verbs)}
}

// permissions are those that the manual lists. What Start runs has no others.
var permissions = []rbacv1.PolicyRule{
	rule("", "persistentvolumeclaims persistentvolumes", "get list watch patch update"),
	rule("", "persistentvolumeclaims/status", "patch update"),
	rule("", "pods nodes", "list watch"),
	rule("", "secrets", "get"),
	rule("", "events", "create patch"),
	rule(storagev1.GroupName, "volumeattachments volumeattributesclasses", "list watch"),
	rule(snapshotv1.GroupName, "volumesnapshotclasses", "get list watch"),
	rule(snapshotv1.GroupName, "volumesnapshots", "get list watch create patch delete"),
	rule(snapshotv1.GroupName, "volumesnapshotcontents", "get list watch create patch delete"),
	rule(snapshotv1.GroupName, "volumesnapshots/status volumesnapshotcontents/status", "patch"),
	rule(groupv1.GroupName, "volumegroupsnapshotclasses", "get list watch"),
	rule(groupv1.GroupName, "volumegroupsnapshots", "get list watch patch"),
	rule(groupv1.GroupName, "volumegroupsnapshotcontents", "get list watch create patch delete"),
	rule(groupv1.GroupName, "volumegroupsnapshots/status volumegroupsnapshotcontents/status", "patch"),
}

var granted sync.Once

// Start runs the resizer, the modifier and both halves of snapshots for the world's namespace. It
// returns a function that ends them with no chance to write again.
func (w *World) Start() (kill func()) { return w.StartWith(w.Driver, driven.Options{}) }

// StartWith is Start for any driver and options.
func (w *World) StartWith(driver *faultdriver.Driver, options driven.Options) (kill func()) {
	return w.start(driver, options, func(*http.Request) bool { return false })
}

// start also ends the reconcilers, before they see the answer, after a request for which last is true.
func (w *World) start(fake *faultdriver.Driver, options driven.Options, last func(*http.Request) bool) (kill func()) {
	w.Helper()
	granted.Do(func() {
		name := metav1.ObjectMeta{Name: reconcilersUser}
		w.Create(&rbacv1.ClusterRole{ObjectMeta: name, Rules: permissions}, &rbacv1.ClusterRoleBinding{
			ObjectMeta: name,
			RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: reconcilersUser},
			Subjects:   []rbacv1.Subject{{Kind: "User", Name: reconcilersUser}},
		})
	})
	ctx, cancel := context.WithCancel(context.Background())
	cluster := w.ConfigFor(w, reconcilersUser)
	cluster.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(request *http.Request) (*http.Response, error) {
			if ctx.Err() != nil {
				return nil, ctx.Err()
			}
			response, err := next.RoundTrip(request)
			if err == nil && response.StatusCode < 300 && last(request) {
				cancel()
				return nil, errors.Join(ctx.Err(), response.Body.Close())
			}
			return response, err
		})
	})
	mgr := must.Get(manager.New(cluster, manager.Options{
		Scheme: kube.Scheme, Metrics: server.Options{BindAddress: "0"},
		Cache:      cache.Options{DefaultNamespaces: map[string]cache.Config{w.ID: {}}},
		Controller: config.Controller{SkipNameValidation: new(true), MaxConcurrentReconciles: 2},
	}))(w)
	driver := must.Get(csiclient.Connect(ctx, fake.Address, csiclient.Options{Services: csiclient.ControllerService}))(w)
	must.Do(w, errors.Join(
		resizer.Setup(ctx, mgr, driver, options), modifier.Setup(ctx, mgr, driver, options),
		snapshotter.Setup(ctx, mgr, driver, options), snapshotbinder.Setup(ctx, mgr),
	))
	done := make(chan struct{})
	go func() {
		defer close(done)
		err := errors.Join(mgr.Start(ctx), driver.Close())
		if ctx.Err() == nil {
			w.Errorf("the reconcilers stopped: %v", err)
		}
	}()
	kill = func() {
		cancel()
		<-done
	}
	w.Cleanup(kill)
	return kill
}

// DieAfterEveryWrite runs the reconcilers until done holds, and replaces them each time that they change an object.
func (w *World) DieAfterEveryWrite(what string, done func() error) {
	w.Helper()
	lives := 0
	for ; done() != nil; lives++ {
		if lives > 30 {
			w.Fatalf("no end of writes before %s: %v", what, done())
		}
		var died atomic.Bool
		kill := w.start(w.Driver, driven.Options{}, func(r *http.Request) bool {
			if r.Method != http.MethodGet && !strings.Contains(r.URL.Path, "/events") {
				died.Store(true)
			}
			return died.Load()
		})
		testenv.Eventually(w, what, func() error {
			if died.Load() {
				return nil
			}
			return done()
		})
		kill()
	}
	if lives < 2 {
		w.Fatalf("%s took %d lives, so nothing was resumed", what, lives)
	}
}

// Operation is work that leads to one call of a driver.
type Operation struct {
	Method string
	// Prepare, if set, runs before the reconcilers start.
	Prepare func(*World)
	// Begin brings the call about. Once that is disturbed, the function that it returns gives the check of a good end.
	Begin func(*World) (disturbed func() (done func() error))
}

// SurvivesEveryFault plays an operation in a world of WithData for each way in which its call can go wrong.
func SurvivesEveryFault(t *testing.T, operation Operation) {
	for name, fault := range map[string]faultdriver.Fault{
		"times out after taking effect": {AfterEffect: true, Code: codes.DeadlineExceeded},
		"fails":                         {Code: codes.Internal},
		"is cut off before its effect":  {Hang: true},
		"is cut off after its effect":   {AfterEffect: true, Hang: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := WithData(t, faultdriver.Options{})
			if operation.Prepare != nil {
				operation.Prepare(w)
			}
			heal := w.Driver.Inject(operation.Method, fault)
			kill := w.Start()
			disturbed := operation.Begin(w)
			w.Called(operation.Method, 1)
			done := disturbed()
			if fault.Hang {
				kill()
				heal()
				w.Start()
			}
			heal()
			testenv.Eventually(t, "a good end", done)
		})
	}
}
