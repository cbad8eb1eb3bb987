package controller_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

const binderOnly = "persistentvolume-binder-controller"

func freeAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must.Do(t, err)
	must.Do(t, listener.Close())
	return listener.Addr().String()
}

func get(url string) (string, error) {
	response, err := http.Get(url)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", response.Status, body)
	}
	return string(body), err
}

func awaitPage(t *testing.T, url string, lines ...string) {
	t.Helper()
	testenv.Eventually(t, url, func() error {
		page, err := get(url)
		for _, line := range lines {
			if err == nil && !strings.Contains(page, line) {
				err = fmt.Errorf("it lacks %s", line)
			}
		}
		return err
	})
}

func TestProbesFollowTheCachesAndMetricsCountObjects(t *testing.T) {
	w := testworld.New(t)
	listing := make(chan struct{})
	options := controller.Options{HealthAddress: freeAddress(t), MetricsAddress: freeAddress(t)}
	w.RunController(w.Through(func(_ http.ResponseWriter, request *http.Request) bool {
		if request.URL.Path == "/api/v1/persistentvolumes" {
			select {
			case <-listing:
			case <-request.Context().Done():
			}
		}
		return false
	}), options)
	awaitPage(t, "http://"+options.HealthAddress+"/healthz")
	if _, err := get("http://" + options.HealthAddress + "/readyz"); err == nil {
		t.Error("ready before it has read the volumes")
	}
	close(listing)
	awaitPage(t, "http://"+options.HealthAddress+"/readyz")

	bound, waiting := w.NewClaim("bound"), w.NewClaim("waiting")
	w.Create(bound, w.NewVolume("data"))
	w.InPhase(bound, "Bound")
	w.Create(waiting)
	labels := fmt.Sprintf(`{namespace=%q,storage_class=%[1]q,volume_attributes_class=""} 1`, w.ID)
	awaitPage(t, "http://"+options.MetricsAddress+"/metrics",
		"pv_collector_bound_pvc_count"+labels,
		"pv_collector_unbound_pvc_count"+labels,
		fmt.Sprintf(`pv_collector_bound_pv_count{storage_class=%q} 1`, w.ID),
		`pv_collector_total_pv_count{plugin_name="kubernetes.io/csi:disks.example.com",volume_mode="Filesystem"}`,
		"stowage_bind_seconds_bucket")
}

func TestTheControllerWaitsForAnAPIServerThatIsDown(t *testing.T) {
	t.Parallel()
	w := &testworld.World{T: t, Cluster: testcluster.Start(t, testcluster.Options{}), ID: "default"}
	w.StopAPIServer(t)
	start := func() (*testenv.Process, string) {
		address := "127.0.0.1:" + testhost.FreePort(t)
		p := testenv.Start(t, testenv.Binary(t), "controller", "--kubeconfig="+w.Kubeconfig, "--health-address="+address)
		awaitPage(t, "http://"+address+"/healthz")
		if _, err := get("http://" + address + "/readyz"); err == nil || !strings.Contains(err.Error(), "waiting for the API server") {
			t.Errorf("readiness is %v", err)
		}
		return p, address
	}
	stopped, _ := start()
	if err := stopped.Stop(); err != nil {
		t.Errorf("SIGTERM ended it with %v\n%s", err, stopped.Tail())
	}
	_, address := start()
	w.StartAPIServer(t)
	awaitPage(t, "http://"+address+"/readyz")
	w.BindPair("data")
}

func TestAServerThatIsNotTrustedIsNotWaitedFor(t *testing.T) {
	server := httptest.NewTLSServer(http.NotFoundHandler())
	defer server.Close()
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	err := controller.Run(ctx, &rest.Config{Host: server.URL}, controller.Options{})
	if err == nil || !strings.Contains(err.Error(), "certificate") {
		t.Errorf("got %v", err)
	}
}

func TestBadOptionsAreRefusedBeforeAnyRequest(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { t.Errorf("it asked for %s", r.URL) }))
	defer server.Close()
	for want, options := range map[string]controller.Options{
		`unknown controller "binder"`: {Controllers: []string{"*", "binder"}},
		"nothing to run":              {Controllers: []string{"-" + binderOnly, "persistentvolume-binder"}},
		"cannot be negative":          {SyncPeriod: -1},
		"not the name of a namespace": {CSI: sidecar.Options{Namespace: "A"}},
		"metrics address":             {MetricsAddress: "8080"},
	} {
		err := controller.Run(t.Context(), &rest.Config{Host: server.URL}, options)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
