//go:build linux

package driver_test

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestDataOutlivesARebootAndGoesWithItsVolume(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		v, data := r.claim("data", "", 16*mib), random(mib)
		if files, err := os.ReadDir(v.up()); err != nil || len(files) > 0 {
			t.Fatalf("a new volume holds %v, %v", files, err)
		}
		write(t, v.target("pod")+"/file", data)

		r.stop()
		wantContents(t, v.target("pod")+"/file", data)
		r.unmountAll(r.path("mnt"))
		must.Do(t, driver.Release(r.options.Store))
		if left := r.devices(); len(left) > 0 {
			t.Fatalf("Release left %v", left)
		}
		r.start()
		wantContents(t, v.up()+"/file", data)

		wantCode(t, v.delete(), codes.FailedPrecondition, "published at")
		wantCode(t, v.unstage(), codes.FailedPrecondition, "published at")
		v.down()
		must.Do(t, v.delete())
		v.down()
		for _, path := range []string{v.file(""), v.target("pod")} {
			if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
				t.Errorf("%s is left", path)
			}
		}
	})
}

func TestTheSizeIsEnforced(t *testing.T) {
	t.Parallel()
	v := start(t, driver.ModeLoop).claim("data", "ext4", 32*mib)
	if size := fill(t, v.up()+"/file", random(mib)); size < 22*mib || size > 32*mib {
		t.Errorf("a volume of 32 MiB took %d bytes", size)
	}
	stats, err := v.NodeGetVolumeStats(t.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: v.id, VolumePath: v.target("pod")})
	must.Do(t, err)
	if bytes, inodes := stats.Usage[0], stats.Usage[1]; bytes.Used < 22*mib || bytes.Available > mib || inodes.Used == 0 {
		t.Errorf("the statistics of a full volume are %v", stats)
	}
}

func TestASmallClaimIsRoundedUpWithinItsLimit(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeLoop)
	for filesystem, least := range map[string]int64{"ext4": 16 * mib, "xfs": 300 * mib} {
		v := r.claim(filesystem, filesystem, 1)
		v.request.CapacityRange.LimitBytes = least - 1
		wantCode(t, v.create(), codes.OutOfRange, "limit")
		v.request.CapacityRange.LimitBytes = least
		response, err := r.CreateVolume(t.Context(), v.request)
		must.Do(t, err)
		if got := response.Volume.CapacityBytes; got != least {
			t.Errorf("%s has %d bytes, want %d", filesystem, got, least)
		}
		write(t, v.up()+"/file", random(100))
	}
}

func TestReadOnlyAndMountOptionsHold(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		if r.options.Symlink {
			t.Skip("a symlink has no options")
		}
		v, data := r.claim("data", "", 16*mib, "noexec,nodev"), random(100)
		write(t, v.up()+"/file", data)
		must.Do(t, v.publish("reader", true))
		wantContents(t, v.target("reader")+"/file", data)
		if err := os.WriteFile(v.target("reader")+"/file", nil, 0o600); !errors.Is(err, unix.EROFS) {
			t.Errorf("writing through a read-only target: %v", err)
		}
		write(t, v.target("pod")+"/more", data)
		var mount unix.Statfs_t
		must.Do(t, unix.Statfs(v.target("reader"), &mount))
		if want := int64(unix.ST_NODEV | unix.ST_NOEXEC); mount.Flags&want != want {
			t.Errorf("mounted with flags %#x", mount.Flags)
		}
		wantCode(t, v.publish("reader", false), codes.AlreadyExists, "another way")
	})
}

func TestOnePodMeansOneAlsoAfterARestart(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		v := r.claim("data", "", 16*mib)
		v.capability().AccessMode.Mode = csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
		v.up()
		r.stop()
		r.start()
		wantCode(t, v.publish("second", false), codes.FailedPrecondition, "one pod")
		must.Do(t, v.unpublish("pod"))
		must.Do(t, v.publish("second", false))
	})
}

func TestATargetOfAnotherVolumeIsLeftAlone(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		mine, other, data := r.claim("mine", "", 16*mib), r.claim("other", "", 16*mib), random(100)
		write(t, mine.up()+"/file", data)
		other.up()
		_, err := r.NodePublishVolume(t.Context(), &csi.NodePublishVolumeRequest{
			VolumeId: other.id, StagingTargetPath: other.staging(), TargetPath: mine.target("pod"), VolumeCapability: other.capability(),
		})
		wantCode(t, err, codes.FailedPrecondition, "something else")
		for _, id := range []string{other.id, "unknown"} {
			_, err := r.NodeUnpublishVolume(t.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: mine.target("pod")})
			if err == nil {
				t.Errorf("volume %s was unpublished from a target that it does not have", id)
			}
		}
		wantContents(t, mine.target("pod")+"/file", data)
	})
}

func TestAnUnstagedVolumeIsNotPublished(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeLoop)
	for _, kind := range []string{"ext4", "block"} {
		v := r.claim(kind, kind, 16*mib)
		must.Do(t, errors.Join(v.create(), os.Mkdir(v.staging(), 0o750)))
		wantCode(t, v.publish("pod", false), codes.FailedPrecondition, "not staged")
	}
}

func TestRepeatedCallsAtOnceGiveOneDeviceAVolume(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeLoop)
	names := []string{"a", "b", "c", "d"}
	each := func(steps func(v *volume) error) {
		var group errgroup.Group
		for _, name := range slices.Repeat(names, 3) {
			group.Go(func() error { return steps(r.claim(name, "", 16*mib)) })
		}
		must.Do(t, group.Wait())
	}
	each(func(v *volume) error { return errors.Join(v.create(), v.stage(), v.publish("pod", false)) })
	if got := r.devices(); len(got) != len(names) {
		t.Errorf("devices: %v", got)
	}
	each(func(v *volume) error { return errors.Join(v.unpublish("pod"), v.unstage(), v.delete()) })
	if got := r.devices(); len(got) != 0 {
		t.Errorf("devices: %v", got)
	}
}

const nobody = 65534

func asNobody(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
}

func TestAnOrdinaryUserGetsDirectoriesAndSymlinks(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	r := newRig(t, "")
	must.Do(t, errors.Join(os.Chown(r.dir, nobody, nobody), os.Chown(r.path("mnt"), nobody, nobody)))
	r.startProcess(asNobody)
	v := r.claim("data", "ext4", mib)
	if _, err := os.Readlink(v.up()); err != nil {
		t.Fatal(err)
	}
	// Go's module cache, for one, is full of such directories.
	locked := v.target("pod") + "/locked"
	must.Do(t, errors.Join(os.Mkdir(locked, 0o555), os.WriteFile(locked+"/file", []byte("kept"), 0o444), os.Chown(locked, nobody, nobody)))
	clone := r.claim("clone", "", mib).cloning(v.id)
	wantContents(t, clone.up()+"/locked/file", []byte("kept"))
	v.down()
	must.Do(t, v.delete())
	if left, _ := filepath.Glob(r.path("store", "scratch", "*")); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
	wantCode(t, r.claim("raw", "block", mib).create(), codes.InvalidArgument, "loop mode")
}

func TestOtherUsersCannotReadThroughTheStore(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		testenv.RequireRoot(t)
		v := r.claim("data", "", 16*mib)
		write(t, v.up()+"/file", []byte("secret"))
		must.Do(t, v.snapshot("snap"))
		must.Do(t, errors.Join(os.Chmod(r.dir, 0o755), os.Chmod(r.options.Store, 0o755)))
		must.Do(t, os.WriteFile(r.path("store", "public"), nil, 0o644))
		readable := func(path string) bool {
			cmd := exec.Command("test", "-r", path)
			asNobody(cmd)
			return cmd.Run() == nil
		}
		if !readable(r.path("store", "public")) {
			t.Fatal("the other user cannot reach the store, so this shows nothing")
		}
		must.Do(t, filepath.WalkDir(r.options.Store, func(path string, entry fs.DirEntry, err error) error {
			if path != r.options.Store && entry.Name() != "public" && readable(path) {
				t.Errorf("another user can read %s", path)
			}
			return err
		}))
	})
}

func TestAnInlineVolumeLastsAsLongAsItsPod(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		publish := func(v *volume, pod, key, value string) error {
			_, err := r.NodePublishVolume(t.Context(), &csi.NodePublishVolumeRequest{
				VolumeId: v.id, TargetPath: v.target(pod), VolumeCapability: v.capability(),
				VolumeContext: map[string]string{"csi.storage.k8s.io/ephemeral": "true", "csi.storage.k8s.io/pod.name": pod, key: value},
			})
			return err
		}
		v, data := r.claim("csi-1234", "", 0), random(100)
		wantCode(t, publish(v, "pod", "size", "2Gi"), codes.OutOfRange, "1Gi at most")
		wantCode(t, publish(v, "pod", "size", "1e999999999"), codes.InvalidArgument, "size")
		wantCode(t, publish(v, "pod", "thin", "true"), codes.InvalidArgument, "thin")
		if publish(v, "no/such/parent", "size", "16Mi") == nil {
			t.Fatal("published under a directory that does not exist")
		}
		if _, err := os.Stat(v.file("")); err == nil {
			t.Fatal("a failed publish left a volume")
		}

		must.Do(t, publish(v, "pod", "size", "16Mi"))
		write(t, v.target("pod")+"/file", data)
		must.Do(t, publish(v, "pod", "size", "16Mi"))
		wantCode(t, publish(v, "other", "size", "16Mi"), codes.FailedPrecondition, "one pod")
		wantContents(t, v.target("pod")+"/file", data)
		must.Do(t, v.unpublish("pod"))
		if _, err := os.Stat(v.file("")); err == nil || len(r.devices()) > 0 {
			t.Error("the volume outlived its pod")
		}

		claimed := r.claim("claimed", "", 16*mib)
		must.Do(t, claimed.create())
		wantCode(t, publish(claimed, "pod", "size", "16Mi"), codes.AlreadyExists, "claimed")
	})
}
