//go:build linux

package driver_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

func freeAddress(t *testing.T) string { return "127.0.0.1:" + testhost.FreePort(t) }

func wantHTTP(t *testing.T, url string, code int, mentions string) {
	t.Helper()
	testenv.Eventually(t, url, func() error {
		response, err := http.Get(url)
		if err != nil {
			return err
		}
		body, err := io.ReadAll(response.Body)
		if response.StatusCode != code || !strings.Contains(string(body), mentions) {
			err = fmt.Errorf("%s: %s", response.Status, body)
		}
		return errors.Join(err, response.Body.Close())
	})
}

// TestTheKubeletsOrderOfCalls goes from finding the driver's socket to a second pod reading what the first wrote.
func TestTheKubeletsOrderOfCalls(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		r.stop()
		r.options.RegistrationDir = r.path("plugins_registry")
		r.start()
		var sockets []string
		testenv.Eventually(t, "a registration socket appears", func() (err error) {
			if sockets, err = filepath.Glob(r.path("plugins_registry", "*.sock")); len(sockets) == 0 {
				return errors.New("none")
			}
			return err
		})
		registrar := registration.NewRegistrationClient(dial(t, sockets[0]))
		var info *registration.PluginInfo
		testenv.Eventually(t, "it answers", func() (err error) {
			info, err = registrar.GetInfo(t.Context(), &registration.InfoRequest{})
			return err
		})
		if info.Type != "CSIPlugin" || info.Name != "stowage.local" || !slices.Contains(info.SupportedVersions, "1.0.0") {
			t.Fatalf("registered as %v", info)
		}
		r.NodeClient = csi.NewNodeClient(dial(t, info.Endpoint))
		node, err := r.NodeGetInfo(t.Context(), &csi.NodeGetInfoRequest{})
		must.Do(t, err)
		if node.NodeId != nodeName || node.AccessibleTopology.Segments["stowage.local/node"] != nodeName {
			t.Fatalf("the node is %v", node)
		}
		_, err = registrar.NotifyRegistrationStatus(t.Context(), &registration.RegistrationStatus{PluginRegistered: true})
		must.Do(t, err)

		v, data := r.claim("pvc-1234", "ext4", 16*mib), random(mib)
		write(t, v.up()+"/file", data)
		// A kubelet that restarts repeats its calls.
		must.Do(t, errors.Join(v.stage(), v.publish("pod", false), v.expandOnNode()))
		stats, err := r.NodeGetVolumeStats(t.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: v.id, VolumePath: v.target("pod")})
		must.Do(t, err)
		if used := stats.Usage[0].Used; used < mib || used > 2*mib {
			t.Errorf("%d bytes are used", used)
		}
		v.down()
		// The kubelet removes the staging directory, and fails unless it is empty.
		must.Do(t, os.Remove(v.staging()))
		must.Do(t, errors.Join(v.unstage(), v.stage(), v.publish("second", true)))
		wantContents(t, v.target("second")+"/file", data)

		r.stop()
		if _, err := os.Lstat(sockets[0]); err == nil {
			t.Error("a stopped driver is still registered")
		}
	})
}

func TestTheHealthCheckFailsWhenARestartWouldHelp(t *testing.T) {
	t.Parallel()
	for name, spoil := range map[string]func(r *rig) error{
		"the CSI socket is gone":          func(r *rig) error { return os.Remove(r.options.Address) },
		"the registration socket is gone": func(r *rig) error { return os.RemoveAll(r.options.RegistrationDir) },
		"the store is gone":               func(r *rig) error { return os.RemoveAll(r.options.Store) },
		"the kubelet refuses": func(r *rig) error {
			registrar := registration.NewRegistrationClient(dial(r.t, r.options.RegistrationDir+"/stowage.local-reg.sock"))
			_, err := registrar.NotifyRegistrationStatus(r.t.Context(), &registration.RegistrationStatus{Error: "no"})
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, driver.ModeDirectory)
			r.options.RegistrationDir, r.options.HealthAddress = r.path("registry"), freeAddress(t)
			r.start()
			wantHTTP(t, "http://"+r.options.HealthAddress+"/healthz", http.StatusOK, "ok")
			must.Do(t, spoil(r))
			wantHTTP(t, "http://"+r.options.HealthAddress+"/healthz", http.StatusServiceUnavailable, "unhealthy")
		})
	}
}

func TestCallsAreTimedOnLoopbackOnly(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeDirectory)
	r.options.MetricsAddress = ":0"
	if err := driver.Run(t.Context(), r.options); err == nil || !strings.Contains(err.Error(), "loopback") {
		t.Errorf("metrics on every interface: %v", err)
	}
	r.options.MetricsAddress = freeAddress(t)
	must.Do(t, r.start().claim("data", "", mib).create())
	wantHTTP(t, "http://"+r.options.MetricsAddress+"/metrics", http.StatusOK,
		`stowage_driver_call_seconds_count{code="OK",method="CreateVolume"} 1`)
}
