//go:build linux

package node_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/rules/podvolumes"
	"github.com/stowage/stowage/internal/testkit/must"
)

func TestNoSingleObjectStopsTheWorkOnTheOthers(t *testing.T) {
	r := newRig(t, anyUser)
	id := string(podvolumes.IDOf("odd"))
	for _, dir := range []string{
		"records/.half/written", "records/a_data_" + id + ".json", "manifests/broken.yaml", "pods/a/data.mounted/x",
	} {
		must.Do(r, os.MkdirAll(filepath.Join(r.state, dir), 0o700))
	}
	must.Do(r, errors.Join(
		unix.Mkfifo(filepath.Join(r.state, "records", "b_data_"+id+".json"), 0o600),
		os.WriteFile(filepath.Join(r.state, "pods", "b"), nil, 0o600),
		os.Mkdir(r.path("manifests"), 0o755),
		os.WriteFile(r.path("manifests", "broken.yaml"), []byte("{"), 0o644),
	))
	r.pod("vsphere", `volumes: [{name: data, vsphereVolume: {volumePath: "[ds1] a.vmdk", storagePolicyName: gold}}]`)
	r.start("--pod-manifest-path", r.path("manifests"))
	r.event("vsphere", "FailedMount", "csi.vsphere.vmware.com")

	good := r.pod("good", `volumes: [{name: data, emptyDir: {}}]`)
	r.mounted("good")
	r.delete(good)
	r.gone(good)
	problems := strings.Join(r.fetch().Problems, "\n")
	for _, name := range []string{"a_data_", "b_data_", "broken.yaml"} {
		r.check(strings.Contains(problems, name), "%s is not among the problems:\n%s", name, problems)
	}
}
