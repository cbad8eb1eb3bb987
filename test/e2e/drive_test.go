//go:build linux

package e2e

import (
	"errors"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func usersDriver(t *testing.T, b *box) {
	// Any driver will do to be in the wrong mount namespace. This one gets as far as its name when it is in the right one.
	address := filepath.Join(b.home, "lost.sock")
	serve := []string{"driver", "--node-name=lost", "--mode=directory", "--csi-address=" + address, "--store=" + b.home + "/lost"}
	lost := b.command("stowage", serve...)
	lost.SysProcAttr.Unshareflags = syscall.CLONE_NEWNS
	process := testenv.StartCommand(t, lost)
	refusal := func() (output string) {
		testenv.Eventually(t, "the driver to listen", func() error {
			output, _ = b.try("", "stowage", "up", "--csi-address", address, "--timeout=1ms")
			if strings.Contains(output, "no driver listens") {
				return errors.New(output)
			}
			return nil
		})
		return output
	}
	output := refusal()
	advice := regexp.MustCompile(`another mount namespace.* nsenter (\S+),`).FindStringSubmatch(output)
	if advice == nil {
		t.Fatalf("a driver in another mount namespace got:\n%s", output)
	}
	must.Do(t, process.Stop())
	process = testenv.StartCommand(t, b.command("nsenter", append([]string{advice[1], filepath.Join(b.bin, "stowage")}, serve...)...))
	contains(t, refusal(), "has a driver named stowage.local already")
	must.Do(t, process.Stop())

	// This one needs attachment and staging, and has a topology.
	driver := faultdriver.Start(t, faultdriver.Options{Topology: true, Zone: "a"})
	manifest := strings.Replace(class("theirs", ""), "stowage.local", driver.Name, 1) +
		claim("theirs", "storageClassName: theirs") + podOn("stowage", "theirs", "theirs")
	contains(t, b.run(t, manifest, "stowage", "up", "--csi-address", "unix://"+driver.Address, "-f", "-"), "Driving "+driver.Name)
	volume := mountedNow(t, b, "theirs", 1)[0].PersistentVolume
	if disks := driver.Disks(); len(disks) != 1 || len(disks[0].Staged) != 1 {
		t.Errorf("the driver has %+v, want one staged disk", disks)
	}
	b.kubectl(t, "delete", "pod/theirs", "pvc/theirs", "--timeout="+testenv.Patience.String())
	b.kubectl(t, "wait", "--for=delete", "pv/"+volume, "--timeout="+testenv.Patience.String())
	if disks := driver.Disks(); len(disks) > 0 {
		t.Errorf("the driver still has %+v", disks)
	}
}
