// Package testcluster runs a real kube-apiserver over an embedded etcd for
// tests and benchmarks.
package testcluster

import (
	"context"
	"errors"
	"flag"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/go-logr/logr"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/localcluster"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// Options changes a fresh cluster.
type Options struct {
	// APIServerArgs come after the usual arguments, and so override them.
	APIServerArgs []string
}

// Cluster is a running control plane. Its credentials are an administrator's.
type Cluster struct {
	Config     *rest.Config
	Kubeconfig string
	// Client reads from the API server, not from a cache.
	Client    client.WithWatch
	Clientset kubernetes.Interface

	dir       string
	options   Options
	layout    *localcluster.Layout
	etcd      *embed.Etcd
	apiServer *testenv.Process
}

var shared struct {
	sync.Mutex
	cluster *Cluster
}

// Main is testenv.Main for a package that uses clusters. Set STOWAGE_TEST_LOGS
// to see the logs of controllers that run inside the test.
func Main(m *testing.M) {
	testenv.Isolate()
	if os.Getenv("STOWAGE_TEST_LOGS") == "" {
		ctrllog.SetLogger(logr.Discard())
	} else {
		ctrllog.SetLogger(logr.FromSlogHandler(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelDebug})))
	}
	// An example may need a cluster too, and cannot skip itself.
	flag.Parse()
	skip := flag.Lookup("test.skip").Value
	if testing.Short() && skip.String() == "" {
		_ = skip.Set("^Example")
	}
	code := m.Run()
	if shared.cluster != nil {
		shared.cluster.Stop()
	}
	os.Exit(code)
}

// Shared returns the one cluster of this test binary, which Main stops.
func Shared(tb testing.TB) *Cluster {
	tb.Helper()
	testenv.SkipIfShort(tb, "needs an API server")
	shared.Lock()
	defer shared.Unlock()
	if shared.cluster == nil {
		shared.cluster = new(Cluster)
		shared.cluster.start(tb)
	}
	if shared.cluster.Client == nil {
		tb.Fatal("the shared cluster did not start")
	}
	return shared.cluster
}

// Start returns a fresh cluster that stops when the test ends.
func Start(tb testing.TB, options Options) *Cluster {
	tb.Helper()
	testenv.SkipIfShort(tb, "needs an API server")
	c := &Cluster{options: options}
	tb.Cleanup(c.Stop)
	c.start(tb)
	return c
}

func (c *Cluster) start(tb testing.TB) {
	tb.Helper()
	var err error
	c.dir, err = os.MkdirTemp("", "stowage-cluster-")
	must.Do(tb, err)
	c.layout, err = localcluster.New(c.dir)
	must.Do(tb, err)
	c.Config = c.ConfigFor(tb, "admin", localcluster.Admins)
	c.Kubeconfig = filepath.Join(c.dir, "kubeconfig")
	must.Do(tb, localcluster.WriteKubeconfig(c.Kubeconfig, c.Config))
	c.startEtcd(tb)
	c.StartAPIServer(tb)
	c.Clientset, err = kubernetes.NewForConfig(c.Config)
	must.Do(tb, err)
	c.Client, err = client.NewWithWatch(c.Config, client.Options{Scheme: kube.Scheme})
	must.Do(tb, err)
}

// Stop ends the cluster and deletes its data.
func (c *Cluster) Stop() {
	if c.apiServer != nil {
		c.apiServer.Kill()
	}
	if c.etcd != nil {
		c.etcd.Close()
		c.etcd = nil
	}
	_ = os.RemoveAll(c.dir)
}

func (c *Cluster) startEtcd(tb testing.TB) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	defer cancel()
	var err error
	c.etcd, err = c.layout.StartEtcd(ctx, filepath.Join(c.dir, "etcd.log"))
	must.Do(tb, err)
}

// StartAPIServer starts the API server on its port and waits until it is ready.
func (c *Cluster) StartAPIServer(tb testing.TB) {
	tb.Helper()
	args := append(c.layout.APIServerArgs(), c.options.APIServerArgs...)
	server, err := testenv.Launch(exec.Command(testenv.Program(tb, "kube-apiserver"), args...))
	must.Do(tb, err)
	c.apiServer = server

	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	defer cancel()
	go func() {
		<-server.Done()
		cancel()
	}()
	if err := localcluster.WaitReady(ctx, c.Config); err != nil {
		tb.Fatalf("%v\n%s", err, server.Tail())
	}
}

// StopAPIServer kills the API server.
func (c *Cluster) StopAPIServer(testing.TB) { c.apiServer.Kill() }

// APIServerPid returns the process ID of the API server.
func (c *Cluster) APIServerPid() int { return c.apiServer.Pid() }

// RestartEtcd stops etcd under the API server and starts it on the same data.
func (c *Cluster) RestartEtcd(tb testing.TB) {
	tb.Helper()
	c.etcd.Close()
	c.startEtcd(tb)
}

// Compact drops all of etcd's history.
func (c *Cluster) Compact(tb testing.TB) {
	tb.Helper()
	_, err := c.etcd.Server.Compact(context.Background(), &etcdserverpb.CompactionRequest{
		Revision: c.etcd.Server.KV().Rev(), Physical: true,
	})
	if !errors.Is(err, mvcc.ErrCompacted) {
		must.Do(tb, err)
	}
}

// Namespace creates a namespace with a name of its own.
func (c *Cluster) Namespace(tb testing.TB) string {
	tb.Helper()
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}}
	must.Do(tb, c.Client.Create(context.Background(), namespace))
	return namespace.Name
}

// StartControllerManager runs the real kube-controller-manager until the test
// ends. Pass --controllers to run only those that the test needs.
func (c *Cluster) StartControllerManager(tb testing.TB, args ...string) *testenv.Process {
	tb.Helper()
	return testenv.Start(tb, testenv.Program(tb, "kube-controller-manager"),
		append(c.layout.ControllerManagerArgs(c.Kubeconfig), args...)...)
}

// StartScheduler runs the real kube-scheduler until the test ends.
func (c *Cluster) StartScheduler(tb testing.TB, args ...string) *testenv.Process {
	tb.Helper()
	return testenv.Start(tb, testenv.Program(tb, "kube-scheduler"), append(localcluster.ClientArgs(c.Kubeconfig), args...)...)
}

// Since reports whether the API server is of a release, such as 1.34, or a later one.
func (c *Cluster) Since(tb testing.TB, release string) bool {
	tb.Helper()
	info := must.Get(c.Clientset.Discovery().ServerVersion())(tb)
	return version.MustParseGeneric(info.GitVersion).AtLeast(version.MustParseGeneric(release))
}

// SkipBefore skips a test of something that Kubernetes gained in a release.
func (c *Cluster) SkipBefore(tb testing.TB, release string) {
	tb.Helper()
	if !c.Since(tb, release) {
		tb.Skip("needs Kubernetes " + release)
	}
}
