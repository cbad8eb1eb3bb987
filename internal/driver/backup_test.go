//go:build linux

package driver_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/procfs"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/backup"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testdisk"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/tests3"
)

// backingUpTo gives a driver that has not started the repository "vault".
func (r *rig) backingUpTo(url string) *rig {
	r.options.Repositories = map[string]driver.Repository{"vault": {URL: url, SecretDir: tests3.Secret(r.t, tests3.Settings())}}
	return r
}

// of says whose claim the volume is.
func (v *volume) of(namespace string) *volume {
	return v.with("csi.storage.k8s.io/pvc/namespace", namespace).with("csi.storage.k8s.io/pvc/name", v.id)
}

func (v *volume) backUp(name string) error {
	_, err := v.CreateSnapshot(v.t.Context(), &csi.CreateSnapshotRequest{
		Name: name, SourceVolumeId: v.id, Parameters: map[string]string{control.RepositoryParameter: "vault"},
	})
	return err
}

func vault(name string) string { return control.BackupHandle("vault", name) }

// fromBackup describes a claim of the same kind as v on r's node.
func (v *volume) fromBackup(r *rig, backup, name string) *volume {
	restored := r.claim(name, "", 1).of("shop").restoring(vault(backup))
	restored.request.VolumeCapabilities = v.request.VolumeCapabilities
	return restored
}

func (r *rig) deleteBackup(name string) error {
	_, err := r.DeleteSnapshot(r.t.Context(), &csi.DeleteSnapshotRequest{SnapshotId: vault(name)})
	return err
}

func sizeOf(t *testing.T, dir string) int64 {
	return must.Get(filecopy.Measure(t.Context(), dir))(t).Bytes
}

// backupCommand runs stowage backup, and returns its output and exit code.
func backupCommand(t *testing.T, url string, args ...string) (string, int) {
	cmd := exec.Command(testenv.Binary(t), slices.Concat([]string{"backup"}, args, []string{"--repository", url})...)
	cmd.Env = tests3.Environment()
	output, _ := cmd.CombinedOutput()
	return string(output), cmd.ProcessState.ExitCode()
}

func TestBackupsUnderAWriterCostWhatChangedAndEachRestoresAlone(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"ext4", "block"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			repository := t.TempDir()
			a, b := newRig(t, driver.ModeLoop).backingUpTo(repository).start(), newRig(t, driver.ModeLoop).backingUpTo(repository).start()
			// The size ends in the middle of a chunk.
			v := a.claim("data", kind, 80*mib+4096).of("shop")
			v.request.CapacityRange.LimitBytes = 80*mib + 4096
			path, data := v.up(), random(24*mib)
			bulk := path
			if kind != "block" {
				bulk += "/bulk"
			}
			write(t, bulk, data)
			l := startTape(t, v.dataAt(path), 64)
			must.Do(t, v.backUp("first"))
			before := sizeOf(t, repository)
			must.Do(t, v.expand(200*mib))
			must.Do(t, v.backUp("second"))
			written := l.stop()
			must.Do(t, errors.Join(v.backUp("third"), v.backUp("third")))
			if grown := sizeOf(t, repository) - before; grown > 4*mib {
				t.Errorf("two more backups took %d bytes", grown)
			}

			must.Do(t, b.deleteBackup("first"))
			wantCode(t, v.fromBackup(a, "first", "gone").create(), codes.NotFound, "no such backup")
			second := v.fromBackup(b, "second", "second").up()
			l.last(t, v.dataAt(second))
			must.Do(t, a.deleteBackup("second"))
			third := v.fromBackup(b, "third", "third").up()
			if last := l.last(t, v.dataAt(third)); last != written {
				t.Errorf("the last backup has %d of %d writes", last, written)
			}
			got := must.Get(os.ReadFile(strings.Replace(bulk, path, third, 1)))(t)
			if !bytes.Equal(got[mib:len(data)], data[mib:]) {
				t.Error("what the first backup sent is not in the third")
			}
			wantCode(t, v.fromBackup(b, "third", "theirs").of("rival").create(), codes.InvalidArgument, "another namespace")
		})
	}
}

// readBy returns how much a process has read.
func readBy(t *testing.T, p *testenv.Process) int64 {
	return int64(must.Get(must.Get(procfs.NewProc(p.Pid()))(t).IO())(t).RChar)
}

func TestABackupAfterTheFirstReadsOnlyWhatChanged(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"image", "directory"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, driver.ModeLoop).backingUpTo(t.TempDir())
			p := r.startProcess(nil)
			v, data := r.claim("data", "", 64*mib).of("shop").with("backend", kind), random(32*mib)
			path := v.up()
			write(t, path+"/bulk", data)
			n := 0
			// A file's times cannot be trusted in their first seconds.
			testenv.Eventually(t, "a backup that reads little", func() error {
				n++
				write(t, path+"/small", fmt.Append(nil, n))
				before := readBy(t, p)
				must.Do(t, v.backUp(fmt.Sprint("backup", n)))
				if read := readBy(t, p) - before; read > 8*mib || n == 1 {
					return fmt.Errorf("it read %d bytes", read)
				}
				return nil
			})

			// Nothing tracks this write.
			r.stop()
			copy(data, "changed")
			write(t, path+"/bulk", data[:7])
			r.startProcess(nil)
			must.Do(t, v.backUp("last"))
			write(t, path+"/bulk", []byte("spoiled"))
			v.down()
			if phase := must.Get(v.rollBack("one", vault("last"), control.Swap))(t); phase != control.Done {
				t.Fatalf("the rollback is %s", phase)
			}
			wantContents(t, v.up()+"/bulk", data)
			wantContents(t, path+"/small", fmt.Append(nil, n))
		})
	}
}

func TestEachFaultOfARepositoryHasItsOwnMessage(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	repository := testdisk.Mount(t, "ext4", 16*mib)
	must.Do(t, os.Remove(repository+"/lost+found"))
	r := newRig(t, driver.ModeLoop).backingUpTo(repository).start()
	v := r.claim("data", "block", 32*mib).of("shop")
	write(t, v.up(), random(mib))
	must.Do(t, v.backUp("small"))
	packs := must.Get(filepath.Glob(repository + "/p*/*/*.f"))(t)
	packs = append(packs, must.Get(filepath.Glob(repository+"/p*/*.f"))(t)...)

	damaged := must.Get(os.OpenFile(packs[0], os.O_WRONLY, 0))(t)
	_, err := damaged.WriteAt([]byte("damage"), 100_000)
	must.Do(t, errors.Join(err, damaged.Close()))
	wantCode(t, v.fromBackup(r, "small", "restored").create(), codes.DataLoss, "damaged")
	if ids := r.volumeIDs(); len(ids) != 1 {
		t.Errorf("a failed restore left %v", ids)
	}
	r.wantNoDrafts()
	if output, code := backupCommand(t, repository, "verify"); code != 1 || !strings.Contains(output, "✗ small of shop/data") {
		t.Errorf("verify ended with %d: %s", code, output)
	}

	write(t, v.target("pod"), random(24*mib))
	wantCode(t, v.backUp("large"), codes.FailedPrecondition, "the repository is full")

	stranger, secret := newRig(t, driver.ModeLoop), t.TempDir()
	stranger.options.Repositories = map[string]driver.Repository{"vault": {URL: repository, SecretDir: secret}}
	wantCode(t, v.fromBackup(stranger.start(), "small", "restored").create(), codes.Internal, "needs a password")
	must.Do(t, os.WriteFile(filepath.Join(secret, backup.PasswordSetting), []byte("guess"), 0o600))
	wantCode(t, v.fromBackup(stranger, "small", "restored").create(), codes.PermissionDenied, "the password is wrong")
}

func TestTheManualGetsDataOutWithTheKopiaProgram(t *testing.T) {
	t.Parallel()
	kopia, repository := testenv.Kopia(t), t.TempDir()
	r, data := newRig(t, driver.ModeLoop).backingUpTo(repository).start(), random(3*mib)
	for _, kind := range []string{"image", "directory"} {
		v := r.claim(kind, "", 80*mib).of("shop").with("backend", kind)
		write(t, v.up()+"/file", data)
		must.Do(t, v.backUp(kind))

		work, steps := r.path("mnt", kind+" work"), stepsIn(t, "repository.md", "With the kopia program")
		if kind == "image" {
			steps += "volume=restored\n" + manualSteps(t, "From a filesystem volume") + "cp rescued/file restored\n"
		}
		must.Do(t, os.Mkdir(work, 0o700))
		cmd := exec.Command("sh", "-ec", steps)
		cmd.Dir, cmd.Env = work, append(tests3.Environment(), "HOME="+work, "XDG_CONFIG_HOME=", "XDG_CACHE_HOME=",
			"PATH="+filepath.Dir(kopia)+":"+os.Getenv("PATH"), "REPOSITORY="+repository, "NAMESPACE=shop", "CLAIM="+kind)
		must.Do(t, testenv.StartCommand(t, cmd).Wait())
		wantContents(t, work+"/restored/file", data)
	}
}
