//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestLifecycle(t *testing.T) {
	asEachUser(t, func(t *testing.T, b *box) {
		b.up(t, class("xfs", "csi.storage.k8s.io/fstype: xfs"))
		t.Run("a mounted volume grows, and its clone mounts beside it", func(t *testing.T) { growAndClone(t, b) })
		t.Run("a snapshot restores to a larger claim", func(t *testing.T) { snapshotAndRestore(t, b) })
		if b.user == root {
			t.Run("a size that cannot be met is recovered from", func(t *testing.T) { recoverFromTooMuch(t, b) })
			t.Run("a block volume grows and is restored", func(t *testing.T) { blockVolume(t, b) })
		}
	})
}

// growAndClone uses xfs, since growing a mounted ext4 takes a capability that root in a container may lack.
func growAndClone(t *testing.T, b *box) {
	b.up(t, sizedClaim("grows", "300Mi", "storageClassName: xfs")+pod("grows", "grows"))
	dir, data := b.mounted(t, "grows", "data").Path, noise("grows", 4*mebibyte)
	b.write(t, filepath.Join(dir, "file"), string(data))
	// An open file shows that the volume is not unmounted on the way.
	open, err := os.Open(filepath.Join(dir, "file"))
	must.Do(t, err)
	defer func() { must.Do(t, open.Close()) }()
	before := filesystemBytes(t, dir)

	b.requestSize(t, "grows", "400Mi")
	b.awaitField(t, "pvc/grows", ".status.capacity.storage", "400Mi")
	if gain := filesystemBytes(t, dir) - before; b.user == root && gain < 99*mebibyte {
		t.Errorf("the filesystem gained %d bytes, want 100 MiB", gain)
	}
	assertChecksum(t, open.Name(), data)

	b.up(t, sizedClaim("clone", "400Mi", "storageClassName: xfs, "+fromClaim("grows"))+pod("clone", "clone"))
	copied := filepath.Join(b.mounted(t, "clone", "data").Path, "file")
	assertChecksum(t, copied, data)
	b.write(t, copied, "changed in the clone")
	assertChecksum(t, open.Name(), data)
}

func snapshotAndRestore(t *testing.T, b *box) {
	b.up(t, claim("journal", "")+pod("journal", "journal"))
	dir := b.mounted(t, "journal", "data").Path

	// The writer replaces the files of a ring in turn and never syncs. A copy of
	// one moment therefore holds whole records, with no gap in their numbers.
	const ring = 16
	record := func(n int64) []byte { return fmt.Appendf(nil, "%d\n%s", n, noise(strconv.FormatInt(n, 10), 64<<10)) }
	var written atomic.Int64
	var stop atomic.Bool
	write := func() error {
		n, draft := written.Load(), filepath.Join(dir, "draft")
		err := errors.Join(os.WriteFile(draft, record(n), 0o644), os.Rename(draft, filepath.Join(dir, strconv.FormatInt(n%ring, 10))))
		written.Add(1)
		return err
	}
	for range ring {
		must.Do(t, write())
	}
	ended := make(chan error, 1)
	go func() {
		var err error
		// A directory cannot be frozen, so the driver copies one only while it is still.
		for b.user == root && err == nil && !stop.Load() {
			err = write()
		}
		ended <- err
	}()
	defer stop.Store(true)
	before := written.Load()
	source := b.takeSnapshot(t, "journal")
	stop.Store(true)
	must.Do(t, <-ended)
	after := written.Load()
	for range ring {
		must.Do(t, write())
	}

	b.up(t, sizedClaim("restored", "64Mi", source)+pod("restored", "restored"))
	restored := b.mounted(t, "restored", "data").Path
	oldest, newest := after, int64(0)
	for i := range ring {
		path := filepath.Join(restored, strconv.Itoa(i))
		data, err := os.ReadFile(path)
		must.Do(t, err)
		var n int64
		_, err = fmt.Sscanln(string(data), &n)
		must.Do(t, err)
		assertChecksum(t, path, record(n))
		oldest, newest = min(oldest, n), max(newest, n)
	}
	if newest-oldest != ring-1 || newest < before-1 || newest >= after {
		t.Errorf("the copy has records %d to %d, and was taken between %d and %d", oldest, newest, before, after)
	}
	if size := filesystemBytes(t, restored); b.user == root && size <= 32*mebibyte {
		t.Errorf("the restored filesystem has %d bytes, no more than its source's volume", size)
	}

	contains(t, b.kubectl(t, "get", "vs", "journal"), "READYTOUSE", "true", "32Mi", "snapcontent-")
	b.kubectl(t, "delete", "vs", "journal", "--timeout="+testenv.Patience.String())
	if left := b.kubectl(t, "get", "vsc", "-o", "name"); left != "" {
		t.Errorf("the snapshot left %s", left)
	}
	assertChecksum(t, filepath.Join(restored, strconv.FormatInt(newest%ring, 10)), record(newest))
}

// recoverFromTooMuch grows ext4, which every host can do once the pod is replaced.
func recoverFromTooMuch(t *testing.T, b *box) {
	b.up(t, claim("greedy", "")+pod("greedy", "greedy"))
	data := noise("greedy", mebibyte)
	b.write(t, filepath.Join(b.mounted(t, "greedy", "data").Path, "file"), string(data))
	b.requestSize(t, "greedy", "1Pi")
	b.awaitField(t, "pvc/greedy", ".status.allocatedResourceStatuses.storage", "ControllerResizeInfeasible")
	b.kubectl(t, "delete", "pod", "greedy")
	b.requestSize(t, "greedy", "64Mi")
	b.awaitField(t, "pvc/greedy", ".status.allocatedResourceStatuses.storage", "NodeResizePending")

	b.up(t, pod("modest", "greedy"))
	b.awaitField(t, "pvc/greedy", ".status.capacity.storage", "64Mi")
	dir := b.mounted(t, "modest", "data").Path
	if size := filesystemBytes(t, dir); size <= 32*mebibyte {
		t.Errorf("the filesystem has %d bytes", size)
	}
	assertChecksum(t, filepath.Join(dir, "file"), data)
}

func blockVolume(t *testing.T, b *box) {
	device := func(name, size, extra string) string {
		user := strings.Replace(pod(name, name), "volumeMounts: [{name: data, mountPath:", "volumeDevices: [{name: data, devicePath:", 1)
		b.up(t, sizedClaim(name, size, "volumeMode: Block, "+extra)+user)
		return b.mounted(t, name, "data").Path
	}
	raw := device("raw", "8Mi", "")
	b.write(t, raw, string(noise("raw", 8*mebibyte)))
	b.requestSize(t, "raw", "16Mi")
	b.awaitField(t, "pvc/raw", ".status.capacity.storage", "16Mi")
	assertChecksum(t, raw, append(noise("raw", 8*mebibyte), make([]byte, 8*mebibyte)...))

	data := noise("grown", 16*mebibyte)
	b.write(t, raw, string(data))
	source := b.takeSnapshot(t, "raw")
	b.write(t, raw, "overwritten")
	assertChecksum(t, device("raw-restored", "16Mi", source), data)
}
