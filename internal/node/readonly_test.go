//go:build linux

package node_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/node"
	"github.com/stowage/stowage/internal/testkit/must"
)

const (
	mountedClaim = `volumes: [{name: data, persistentVolumeClaim: {claimName: %s, readOnly: %v}}]`
	mappedClaim  = mountedClaim + "\ncontainers: [{name: app, volumeDevices: [{name: data, devicePath: /dev/data}]}]"
)

// refuses checks that a write to path fails, and for that reason.
func (r *rig) refuses(path string, reason syscall.Errno) {
	r.Helper()
	err := writeThrough(path, make([]byte, 4096))
	r.check(errors.Is(err, reason), "writing to %s gave %v, want %v", path, err, reason)
}

func TestAReadOnlyDirectoryTakesNoWrites(t *testing.T) {
	r := newRig(t).start()
	dir, device := r.path("dir"), r.loopDevice("disk.img", nil)
	must.Do(r, errors.Join(os.MkdirAll(filepath.Join(dir, "early"), 0o755), os.Mkdir(filepath.Join(dir, "late"), 0o755)))
	must.Do(r, errors.Join(unix.Mount(dir, dir, "", unix.MS_BIND, ""), unix.Mount("", dir, "", unix.MS_SHARED, "")))
	must.Do(r, unix.Mount("tmpfs", filepath.Join(dir, "early"), "tmpfs", 0, ""))
	var stat unix.Stat_t
	must.Do(r, errors.Join(unix.Stat(device, &stat), unix.Mknod(filepath.Join(dir, "node"), unix.S_IFBLK|0o600, int(stat.Rdev))))
	must.Do(r, os.WriteFile(filepath.Join(dir, "program"), []byte("#!/bin/sh\n"), 0o755))

	local, host := fmt.Sprintf("local: {path: %s}\n%s\n", dir, anyHost), fmt.Sprintf("hostPath: {path: %s}\n", dir)
	volumes := map[string]string{
		"local-joined": local + `mountOptions: ["ro,noexec"]`,
		"local-listed": local + `mountOptions: [bind, noexec, ro]`,
		"local-claim":  local + `mountOptions: [noexec, rw]`,
		"host-joined":  host + `mountOptions: ["noexec,ro"]`,
		"host-claim":   host + `mountOptions: [noexec]`,
	}
	for name, spec := range volumes {
		r.bind(name, "%s", spec)
		r.pod(name, "securityContext: {fsGroup: 2000}\n"+mountedClaim+`
containers: [{name: app, volumeMounts: [{name: data, mountPath: /a}, {name: data, mountPath: /b, subPath: early}]}]`,
			name, strings.HasSuffix(name, "claim"))
		r.check(r.mounted(name).Volumes[0].ReadOnly, "%s is not reported as read-only", name)
	}
	must.Do(r, unix.Mount("tmpfs", filepath.Join(dir, "late"), "tmpfs", 0, ""))
	for name := range volumes {
		for _, path := range []string{"data/new", "data/program", "data/early/new", "data/late/new", "data.app.1/new"} {
			r.refuses(r.at(name, path), syscall.EROFS)
		}
		r.refuses(r.at(name, "data", "node"), syscall.EACCES)
		r.check(unix.Access(r.at(name, "data", "program"), unix.X_OK) != nil, "%s lets programs run", name)
	}
	r.owned(filepath.Join(dir, "program"), 0, 0, 0o755)
	must.Do(r, os.WriteFile(filepath.Join(dir, "new"), nil, 0o644))
	r.finish()
}

func TestAReadOnlyFilesystemLeavesItsDeviceAsItWas(t *testing.T) {
	r := newRig(t).start()
	device := r.loopDevice("disk.img", nil)
	r.bind("plain", "local: {path: %s}\n%s", device, anyHost)
	r.bind("options", "local: {path: %s}\n%s\nmountOptions: [\"ro,noexec\"]", device, anyHost)
	unchanged := func(use func()) {
		r.Helper()
		before := must.Get(os.ReadFile(device))(r)
		use()
		r.finish()
		r.check(bytes.Equal(before, must.Get(os.ReadFile(device))(r)), "the device was written to")
	}
	for claim, readOnly := range map[string]bool{"plain": true, "options": false} {
		unchanged(func() {
			r.pod("reader", mountedClaim, claim, readOnly)
			r.stuck("reader", "data", "is not formatted because the volume is read-only")
		})
	}
	must.Do(r, exec.Command("mkfs.ext4", "-q", device).Run())
	for claim, readOnly := range map[string]bool{"plain": true, "options": false} {
		unchanged(func() {
			r.pod("reader", mountedClaim, claim, readOnly)
			r.mounted("reader")
			r.refuses(r.at("reader", "data", "file"), syscall.EROFS)
		})
	}

	r.pod("reader", mountedClaim, "plain", true)
	r.mounted("reader")
	r.pod("writer", mountedClaim, "plain", false)
	r.mounted("writer")
	r.fill(r.at("writer", "data", "file"))(r.at("reader", "data", "file"))
	r.refuses(r.at("reader", "data", "file"), syscall.EROFS)
	r.finish()
}

func TestAReadOnlyDeviceTakesNoWritesAndStaysWritableForOthers(t *testing.T) {
	r := newRig(t).start()
	device := r.loopDevice("disk.img", nil)
	r.Cleanup(func() { must.Do(r, node.Release(r.state)) })
	views := func() (count int) {
		for _, file := range must.Get(filepath.Glob("/sys/block/loop*/loop/backing_file"))(r) {
			if backing, _ := os.ReadFile(file); string(backing) == device+"\n" {
				count++
			}
		}
		return count
	}
	r.bind("raw", "volumeMode: Block\nlocal: {path: %s}\n%s", device, anyHost)
	r.bind("options", "volumeMode: Block\nlocal: {path: %s}\n%s\nmountOptions: [\"ro,noexec\"]", device, anyHost)
	r.pod("claim", mappedClaim, "raw", true)
	r.pod("options", mappedClaim, "options", false)
	r.pod("host", `
volumes: [{name: data, hostPath: {path: %s}}]
containers: [{name: app, volumeMounts: [{name: data, mountPath: /dev/data, readOnly: true}]}]`, device)
	r.pod("writer", mappedClaim, "raw", false)

	for _, outage := range []func(){func() {}, func() { must.Do(r, node.Release(r.state)) }, func() { r.unmountAll(r.state) }} {
		r.agent.Kill()
		outage()
		r.start().ready()
		r.mounted("writer")
		verify := r.fill(r.at("writer", "data"))
		for _, name := range []string{"claim", "options", "host"} {
			r.mounted(name)
			r.refuses(r.at(name, "data"), syscall.EPERM)
			verify(r.at(name, "data"))
		}
		verify(device)
		r.check(views() == 3, "%d loop devices show the device, want one for each reader", views())
	}
	r.finish()
	r.check(views() == 0, "%d loop devices are left", views())
	r.fill(device)
}

func TestAReadOnlyCSIVolumeTakesNoWritesWhateverItsDriverDoes(t *testing.T) {
	r := newRig(t).withDriver().start()
	r.disk("options", `mountOptions: ["ro,noexec"]`)
	r.pod("options", "securityContext: {fsGroup: 2000}\n"+mountedClaim, "options", false)
	r.mounted("options")
	r.refuses(r.at("options", "data", "file"), syscall.EROFS)
	r.disk("raw", "volumeMode: Block", "mountOptions: [ro]")
	r.pod("raw", mappedClaim, "raw", false)
	r.mounted("raw")
	r.refuses(r.at("raw", "data"), syscall.EPERM)
	r.finish()

	// From here on the tap plays a driver that takes no notice of the request's readonly.
	careless := func(spec string, disk pair, publish func(target string) error) {
		created := make(chan string, 1)
		target := sync.OnceValue(func() string { return filepath.Join(r.state, "pods", <-created, "volumes", "data") })
		var play hook
		play = func(context.Context, func() error) error {
			r.tap.once("NodePublishVolume", disk.id(), play)
			return publish(target())
		}
		r.tap.once("NodePublishVolume", disk.id(), play)
		created <- string(r.pod(disk.claim.Name, spec, disk.claim.Name, true).UID)
	}
	careless(mountedClaim, r.disk("nested"), func(target string) (err error) {
		for _, path := range []string{target, filepath.Join(target, "inner")} {
			err = errors.Join(err, os.Mkdir(path, 0o755), unix.Mount("tmpfs", path, "tmpfs", 0, ""))
		}
		return err
	})
	r.mounted("nested")
	r.refuses(r.at("nested", "data", "file"), syscall.EROFS)
	r.refuses(r.at("nested", "data", "inner", "file"), syscall.EROFS)

	device := r.loopDevice("disk.img", nil)
	careless(mappedClaim, r.disk("device", "volumeMode: Block"), func(target string) error {
		if _, err := os.Lstat(target); err == nil {
			return nil
		}
		return errors.Join(os.WriteFile(target, nil, 0o600), unix.Mount(device, target, "", unix.MS_BIND, ""))
	})
	r.event("device", "FailedMount", "published it so that it takes writes")
	r.absent(r.at("device"))
}
