//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func init() { onThreeNodes("slow copies are reported, and cancelled with their objects", cancelCopies) }

// inStores lists the paths in the nodes' stores that have a text in them.
func (b *box) inStores(t *testing.T, text string) (paths []string) {
	t.Helper()
	stores := append(must.Get(filepath.Glob(filepath.Join(b.dir, "nodes", "*", "store")))(t), filepath.Join(b.dir, "store"))
	for _, store := range stores {
		must.Do(t, filepath.WalkDir(store, func(path string, _ fs.DirEntry, err error) error {
			if errors.Is(err, fs.ErrNotExist) {
				return nil
			}
			if strings.Contains(path, text) {
				paths = append(paths, path)
			}
			return err
		}))
	}
	return paths
}

// stall holds up whoever opens the image of an idle volume or snapshot: the kernel asks for a permission that nobody gives.
func (b *box) stall(t *testing.T, id string) (release func()) {
	t.Helper()
	for _, path := range b.inStores(t, id) {
		if info := must.Get(os.Stat(path))(t); info.Size() >= 32*mebibyte {
			watch := must.Get(unix.FanotifyInit(unix.FAN_CLASS_CONTENT|unix.FAN_CLOEXEC, unix.O_RDONLY))(t)
			release = sync.OnceFunc(func() { must.Do(t, unix.Close(watch)) })
			t.Cleanup(release)
			must.Do(t, unix.FanotifyMark(watch, unix.FAN_MARK_ADD, unix.FAN_OPEN_PERM, unix.AT_FDCWD, path))
			return release
		}
	}
	t.Fatalf("no store has an image of %s", id)
	return nil
}

// awaitLog waits for a line that has both a message and its subject.
func (b *box) awaitLog(t *testing.T, message, subject string) {
	t.Helper()
	testenv.Eventually(t, "a log to say "+message, func() error {
		for _, path := range b.logs() {
			for line := range strings.Lines(string(must.Get(os.ReadFile(path))(t))) {
				if strings.Contains(line, message) && strings.Contains(line, subject) {
					return nil
				}
			}
		}
		return errors.New("none does")
	})
}

func cancelCopies(t *testing.T, b *box) {
	b.up(t, claim("slow", "")+claim("slower", ""))
	source := b.takeSnapshot(t, "slow")
	content := "vsc/" + b.field(t, "vs/slow", ".status.boundVolumeSnapshotContentName")
	releases := []func(){
		b.stall(t, b.field(t, content, ".status.snapshotHandle")), b.stall(t, b.field(t, "pvc/slower", ".spec.volumeName")),
	}
	// A copy that was started again would be finished, and its volume kept.
	b.run(t, strings.Replace(keepingClass("kept-at-once", "1h"), "WaitForFirstConsumer", "Immediate", 1)+
		claim("unwanted", "storageClassName: kept-at-once, "+source)+snapshot("unwanted", "slower"), "kubectl", "create", "-f", "-")
	uids := []string{b.field(t, "pvc/unwanted", ".metadata.uid"), b.field(t, "vs/unwanted", ".metadata.uid")}
	b.awaitEvent(t, "pvc/unwanted", "Copying", "Copied ")
	b.awaitEvent(t, "volumesnapshot/unwanted", "Copying", "Copied ")

	b.kubectl(t, "delete", "pvc/unwanted", "vs/unwanted", "--wait=false")
	for i, uid := range uids {
		b.awaitLog(t, "cancelling a copy", uid)
		releases[i]()
	}
	// The sources are held until the provisioner and the snapshotter have finished.
	b.kubectl(t, "delete", "vs/slow", "pvc/slower", "--timeout="+testenv.Patience.String())
	b.kubectl(t, "wait", "--for=delete", "vs/unwanted", "--timeout="+testenv.Patience.String())
	for _, uid := range uids {
		testenv.Eventually(t, "the copy for "+uid+" to leave nothing", func() error {
			objects := b.kubectl(t, "get", "pv,vsc,configmaps", "-A", "-o", "yaml")
			if left := b.inStores(t, uid); len(left) > 0 || strings.Contains(objects, uid) {
				return fmt.Errorf("it has the files %v, or is named by a volume, a content or an order", left)
			}
			return nil
		})
	}
}
