//go:build linux

package e2e

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

const mebibyte = 1 << 20

// mountedNow returns the volumes of the pods whose names start with prefix,
// all of which must be mounted already.
func mountedNow(t *testing.T, b *box, prefix string, want int) []boxVolume {
	t.Helper()
	var volumes []boxVolume
	status := b.status(t)
	for _, v := range status.Volumes {
		if strings.HasPrefix(v.Pod, prefix) && v.State == "Mounted" {
			volumes = append(volumes, v)
		}
	}
	if len(volumes) != want {
		t.Fatalf("up returned with %+v, want %d mounted for %s", status.Volumes, want, prefix)
	}
	return volumes
}

// noise returns bytes that follow from the seed, and that no hole or stale block would match.
func noise(seed string, length int) []byte {
	data := make([]byte, length)
	_, _ = rand.NewChaCha8(sha256.Sum256([]byte(seed))).Read(data)
	return data
}

func assertChecksum(t *testing.T, path string, want []byte) {
	t.Helper()
	file, err := os.Open(path)
	must.Do(t, err)
	sum := sha256.New()
	_, err = io.CopyN(sum, file, int64(len(want)))
	must.Do(t, errors.Join(err, file.Close()))
	if wantSum := sha256.Sum256(want); !bytes.Equal(sum.Sum(nil), wantSum[:]) {
		t.Errorf("%s has checksum %x, want %x", path, sum.Sum(nil), wantSum)
	}
}

func filesystemBytes(t *testing.T, path string) int64 {
	t.Helper()
	var stat syscall.Statfs_t
	must.Do(t, syscall.Statfs(path, &stat))
	return int64(stat.Blocks) * stat.Bsize
}

func (b *box) requestSize(t *testing.T, claim, size string) {
	t.Helper()
	b.kubectl(t, "patch", "pvc", claim, "-p", `{"spec":{"resources":{"requests":{"storage":"`+size+`"}}}}`)
}

func (b *box) awaitField(t *testing.T, object, field, want string) {
	t.Helper()
	output, err := b.try("", "kubectl", "wait", object, "--for=jsonpath={"+field+"}="+want, "--timeout="+testenv.Patience.String())
	if err != nil {
		t.Fatalf("%s%s", output, b.kubectl(t, "describe", object))
	}
}

// field returns one field of an object, given as in .spec.volumeName.
func (b *box) field(t *testing.T, object, field string) string {
	t.Helper()
	return b.kubectl(t, "get", object, "-o", "jsonpath={"+field+"}")
}

// takeSnapshot takes a snapshot of a claim, under the claim's name, and returns the way to name it as a source.
func (b *box) takeSnapshot(t *testing.T, claim string) string {
	t.Helper()
	b.up(t, snapshot(claim, claim))
	if ready := b.field(t, "vs/"+claim, ".status.readyToUse"); ready != "true" {
		t.Fatalf("up returned while readyToUse of snapshot %s is %q", claim, ready)
	}
	return fromSnapshot(claim)
}

// fill replaces a file in the volume "data" of a pod with bytes that no other call gives, and returns them.
func (b *box) fill(t *testing.T, pod string) []byte {
	t.Helper()
	b.fills++
	data := noise(fmt.Sprint(pod, b.fills), mebibyte)
	b.write(t, filepath.Join(b.mounted(t, pod, "data").Path, "file"), string(data))
	return data
}

// assertData checks the file that fill writes.
func (b *box) assertData(t *testing.T, pod string, want []byte) {
	t.Helper()
	assertChecksum(t, filepath.Join(b.mounted(t, pod, "data").Path, "file"), want)
}
