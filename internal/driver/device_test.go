//go:build linux

package driver_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestOneFileIsNeverOnTwoDevices(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeLoop)
	v := r.claim("data", "block", 16*mib)
	v.up()
	direct := r.options.Store
	must.Do(t, errors.Join(os.Symlink(direct, r.path("link")), os.Mkdir(r.path("mnt", "bound"), 0o700)))
	must.Do(t, unix.Mount(direct, r.path("mnt", "bound"), "", unix.MS_BIND, ""))
	defer func() { r.options.Store = direct }()
	for _, alias := range []string{r.path("link"), r.path("mnt", "bound"), direct} {
		second := driver.Options{Address: r.path("second.sock"), Store: alias, NodeName: nodeName}
		if err := driver.Run(t.Context(), second); !errors.Is(err, store.ErrLocked) {
			t.Fatalf("a second driver on %s: %v", alias, err)
		}
		r.stop()
		r.options.Store = alias
		r.start()
		v.up()
		if got := r.devices(); len(got) != 1 {
			t.Fatalf("through %s: %v", alias, got)
		}
	}
}

func TestAFileThatSomeoneElseAttachedIsLeftToThem(t *testing.T) {
	t.Parallel()
	v := start(t, driver.ModeLoop).claim("data", "ext4", 16*mib)
	must.Do(t, v.create())
	for _, mode := range [][]string{{"--find"}, {"--find", "--read-only"}} {
		device := command(t, "losetup", append(mode, "--show", v.file("disk.img"))...)
		staging, deleting := v.stage(), v.delete()
		command(t, "losetup", "--detach", device)
		wantCode(t, staging, codes.FailedPrecondition, device)
		wantCode(t, deleting, codes.FailedPrecondition, device)
	}

	// One that is attached beside the driver's own keeps the volume too.
	testenv.Eventually(t, "stage", v.stage)
	device := command(t, "losetup", "--find", "--show", v.file("disk.img"))
	defer command(t, "losetup", "--detach", device)
	must.Do(t, v.unstage())
	wantCode(t, v.delete(), codes.FailedPrecondition, device)
}

func TestNoSettingOutlivesItsDevice(t *testing.T) {
	t.Parallel()
	v, data := start(t, driver.ModeLoop).claim("data", "block", 16*mib), random(4096)
	write(t, v.up(), data)
	wantCode(t, v.publish("reader", true), codes.FailedPrecondition, "read-only for one pod")
	must.Do(t, errors.Join(v.unpublish("pod"), v.publish("reader", true), v.stage()))
	wantContents(t, v.target("reader"), data)
	if err := os.WriteFile(v.target("reader"), data, 0); !errors.Is(err, unix.EPERM) {
		t.Errorf("writing to a read-only device: %v", err)
	}

	// The next pod on the same device can write.
	must.Do(t, errors.Join(v.unpublish("reader"), v.publish("pod", false)))
	write(t, v.target("pod"), data)

	// Nobody else gets the device, with its flag and its discard limit.
	must.Do(t, errors.Join(v.unpublish("pod"), v.publish("pod", true)))
	device := v.devices()[0]
	v.down()
	if _, err := os.Stat("/sys/block/" + device); err == nil {
		t.Errorf("%s is left for others", device)
	}
	write(t, v.up(), data)
}

func TestAStageThatFailsHalfWayLeaksNoDevice(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeLoop)
	v := r.claim("data", "ext4", 16*mib, "password=hunter2")
	must.Do(t, v.create())
	err := v.stage()
	wantCode(t, err, codes.Internal, "mount option")
	if strings.Contains(err.Error(), "hunter2") {
		t.Errorf("a mount option is in the error: %v", err)
	}
	if left := r.devices(); len(left) > 0 {
		t.Errorf("leaked %v", left)
	}
}

func TestADeviceLeftByACrashIsDetached(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeLoop)
	left, mounted := r.claim("left", "ext4", 16*mib), r.claim("mounted", "ext4", 16*mib)
	must.Do(t, errors.Join(left.create(), left.stage()))
	mounted.up()
	r.stop()
	r.unmountAll(left.staging())
	r.start()
	if got := r.devices(); len(got) != 1 {
		t.Errorf("devices: %v", got)
	}
	write(t, mounted.target("pod")+"/file", random(100))
}

func TestADeviceThatIsOpenStaysAttached(t *testing.T) {
	t.Parallel()
	v := start(t, driver.ModeLoop).claim("data", "block", 16*mib)
	v.up()
	device, err := os.Open("/dev/" + v.devices()[0])
	must.Do(t, errors.Join(err, v.unpublish("pod")))
	wantCode(t, v.unstage(), codes.FailedPrecondition, "mounted or open")
	name := v.devices()[0]
	must.Do(t, device.Close())
	must.Do(t, errors.Join(v.unstage(), v.delete()))
	if _, err := os.Stat("/sys/block/" + name); err == nil {
		t.Errorf("%s is left for others", name)
	}
}
