//go:build linux

package driver_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/socket"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

const (
	nodeName = "node-a"
	mib      = 1 << 20
)

// rig is a driver with its own store, and a client of it.
type rig struct {
	csi.ControllerClient
	csi.NodeClient
	t       *testing.T
	dir     string
	options driver.Options
	conn    *grpc.ClientConn
	stop    func()
}

// newRig prepares a driver without starting it. The test fails if it leaves a loop device that cannot be released.
func newRig(t *testing.T, mode driver.Mode) *rig {
	t.Helper()
	if mode == driver.ModeLoop {
		testenv.SkipIfShort(t, "it makes and mounts filesystems")
		testenv.RequireRoot(t)
	}
	dir, err := os.MkdirTemp("", "stowage-driver-")
	must.Do(t, err)
	r := &rig{t: t, dir: dir, stop: func() {}}
	r.options = driver.Options{
		Address: r.path("csi.sock"), Store: r.path("store"), NodeName: nodeName, Mode: mode,
		PeerAddress: "127.0.0.1:0",
	}
	t.Cleanup(func() {
		r.stop()
		r.unmountAll(r.path("mnt"))
		for _, pool := range append(slices.Collect(maps.Values(r.options.Pools)), r.options.Store) {
			if err := driver.Release(pool); err != nil {
				t.Error(err)
			}
		}
		if left := r.devices(); len(left) > 0 {
			t.Errorf("loop devices are left: %v", left)
		}
		r.unmountAll(dir)
		must.Do(t, os.RemoveAll(dir))
	})
	must.Do(t, os.Mkdir(r.path("mnt"), 0o700))
	return r
}

func start(t *testing.T, mode driver.Mode) *rig {
	t.Helper()
	return newRig(t, mode).start()
}

// inEachMode runs a test against loop devices, bind-mounted directories and symlinked directories.
func inEachMode(t *testing.T, test func(t *testing.T, r *rig)) {
	t.Parallel()
	for _, name := range []string{"loop", "bind", "symlink"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			mode := driver.ModeDirectory
			switch name {
			case "loop":
				mode = driver.ModeLoop
			case "bind":
				testenv.RequireRoot(t)
			}
			r := newRig(t, mode)
			r.options.Symlink = name == "symlink"
			test(t, r.start())
		})
	}
}

// onDisk puts the store on a filesystem of its own.
func (r *rig) onDisk(filesystem string, size int64, sectorSize int) *rig {
	r.t.Helper()
	r.options.Store = filepath.Join(r.newDisk("host", filesystem, size, sectorSize), "store")
	return r
}

func (r *rig) newDisk(name, filesystem string, size int64, sectorSize int) string {
	r.t.Helper()
	file, dir := r.path(name+".raw"), r.path(name)
	must.Do(r.t, errors.Join(os.WriteFile(file, nil, 0o600), os.Truncate(file, size), os.Mkdir(dir, 0o700)))
	device := command(r.t, "losetup", "--find", "--show", "--sector-size", fmt.Sprint(sectorSize), file)
	// The device then goes with its mount.
	defer command(r.t, "losetup", "--detach", device)
	args := map[string][]string{"ext4": {"-b", "4096", "-m", "0"}}[filesystem]
	command(r.t, "mkfs."+filesystem, append(args, "-q", device)...)
	must.Do(r.t, unix.Mount(device, dir, filesystem, 0, ""))
	return dir
}

func (r *rig) path(elements ...string) string {
	return filepath.Join(append([]string{r.dir}, elements...)...)
}

func (r *rig) start() *rig {
	r.t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := driver.Run(ctx, r.options); err != nil {
			r.t.Errorf("driver: %v", err)
		}
	}()
	r.stop = sync.OnceFunc(func() {
		cancel()
		<-done
	})
	r.connect(done)
	return r
}

// startProcess runs the driver as a process that can be killed.
func (r *rig) startProcess(adjust func(*exec.Cmd)) *testenv.Process {
	r.t.Helper()
	cmd := exec.Command("/proc/self/exe", "serve", string(must.Get(json.Marshal(r.options))(r.t)))
	if adjust != nil {
		adjust(cmd)
	}
	p := testenv.StartCommand(r.t, cmd)
	r.stop = p.Kill
	r.connect(p.Done())
	return p
}

func (r *rig) connect(exited <-chan struct{}) {
	r.t.Helper()
	r.conn = dial(r.t, r.options.Address)
	r.ControllerClient, r.NodeClient = csi.NewControllerClient(r.conn), csi.NewNodeClient(r.conn)
	testenv.Eventually(r.t, "the driver serves", func() error {
		select {
		case <-exited:
			r.t.Fatal("the driver ended")
		default:
		}
		_, err := csi.NewIdentityClient(r.conn).Probe(r.t.Context(), &csi.ProbeRequest{})
		return err
	})
}

func dial(t *testing.T, address string) *grpc.ClientConn {
	t.Helper()
	eager := backoff.Config{BaseDelay: 5 * time.Millisecond, Multiplier: 1.5, MaxDelay: time.Second}
	conn, err := socket.GRPC(address, grpc.WithConnectParams(grpc.ConnectParams{Backoff: eager, MinConnectTimeout: time.Minute}))
	must.Do(t, err)
	t.Cleanup(func() { must.Do(t, conn.Close()) })
	return conn
}

func (r *rig) unmountAll(dir string) {
	found, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	must.Do(r.t, err)
	for _, m := range slices.Backward(found) {
		testenv.Eventually(r.t, "unmount "+m.Mountpoint, func() error { return unix.Unmount(m.Mountpoint, 0) })
	}
}

// devices returns the names of the loop devices whose file lies in the store.
func (r *rig) devices() []string {
	files, err := filepath.Glob("/sys/block/loop*/loop/backing_file")
	must.Do(r.t, err)
	var names []string
	for _, file := range files {
		backing, err := os.ReadFile(file)
		if err == nil && bytes.HasPrefix(backing, []byte(r.dir+"/")) && bytes.Contains(backing, []byte("disk.img")) {
			names = append(names, strings.Split(file, "/")[3])
		}
	}
	return names
}

func wantCode(t *testing.T, err error, code codes.Code, mentions string) {
	t.Helper()
	if status.Code(err) != code || !strings.Contains(status.Convert(err).Message(), mentions) {
		t.Fatalf("got %v, want %s that mentions %q", err, code, mentions)
	}
}

func command(t *testing.T, program string, args ...string) string {
	t.Helper()
	output, err := exec.Command(program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, output)
	}
	return strings.TrimSpace(string(output))
}

func random(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	return data
}

func write(t *testing.T, path string, data []byte) {
	t.Helper()
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o644)
	must.Do(t, err)
	_, err = f.Write(data)
	must.Do(t, errors.Join(err, f.Sync(), f.Close()))
}

// wantContents checks how a file or device begins.
func wantContents(t *testing.T, path string, want []byte) {
	t.Helper()
	f, err := os.Open(path)
	must.Do(t, err)
	got := make([]byte, len(want))
	_, err = f.ReadAt(got, 0)
	must.Do(t, errors.Join(err, f.Close()))
	if !bytes.Equal(got, want) {
		t.Fatalf("%s does not hold what was written", path)
	}
}

// fill writes to a file until the filesystem is full, and returns how much it took.
func fill(t *testing.T, path string, block []byte) (size int64) {
	t.Helper()
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	must.Do(t, err)
	for err == nil {
		var n int
		n, err = f.Write(block)
		size += int64(n)
	}
	must.Do(t, errors.Join(f.Sync(), f.Close()))
	if !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("writing ended with %v, want ENOSPC", err)
	}
	return size
}

func allocated(t *testing.T, path string) int64 {
	t.Helper()
	var st unix.Stat_t
	must.Do(t, unix.Stat(path, &st))
	return st.Blocks * 512
}

func filesystemSize(t *testing.T, path string) int64 {
	t.Helper()
	var st unix.Statfs_t
	must.Do(t, unix.Statfs(path, &st))
	return int64(st.Blocks * uint64(st.Bsize))
}

func sysfs(t *testing.T, device, attribute string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("/sys/block", device, attribute))
	must.Do(t, err)
	return strings.TrimSpace(string(data))
}
