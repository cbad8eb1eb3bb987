//go:build linux

package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

const movedSet = `
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec: {containers: [{name: c, image: none, volumeMounts: [{name: data, mountPath: /data}]}]}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 6Gi}}, storageClassName: stowage-wait}
`

func BenchmarkMove(b *testing.B) {
	testenv.RequireRoot(b)
	testenv.Program(b, "kube-apiserver")
	var rows [][]string
	for _, bytes := range []int64{400 << 20, 4 << 30} {
		rows = append(rows, moveBesideRsync(b, bytes))
	}
	report(b, "Moving a volume",
		"a three-node sandbox on one disk, one run a size. A writer overwrites 10 MB/s at random in pieces of 64 KiB, with an fsync each "+
			"megabyte. A gap runs from when the pod's file was last seen to when it is next seen, looking every 2 ms. The peer stops the "+
			"writer, copies the volume's files with a local rsync -aS, syncs them, and restarts the pod. Memory is each driver's peak RSS.",
		[]string{"DATA", "GAP", "STOP, RSYNC, START", "WHOLE MOVE", "RSYNC AND SYNC", "RATIO", "RSYNC ALONE", "SOURCE", "TARGET"}, rows)
}

// movingBox is a sandbox with the StatefulSet in it.
type movingBox struct {
	b   *testing.B
	dir string
	// files has the path of the pod's file on each node.
	files []string
}

func (s movingBox) run(stdin, program string, args ...string) []byte {
	cmd := exec.Command(program, args...)
	cmd.Stdin, cmd.Env = strings.NewReader(stdin), append(os.Environ(), "KUBECONFIG="+filepath.Join(s.dir, "kubeconfig"))
	output, err := cmd.Output()
	if exit := new(exec.ExitError); errors.As(err, &exit) {
		s.b.Fatalf("%s: %v\n%s%s", cmd, err, output, exit.Stderr)
	}
	must.Do(s.b, err)
	return output
}

func (s movingBox) nodeDir(node string) string {
	if node == "stowage" {
		return s.dir
	}
	return filepath.Join(s.dir, "nodes", node)
}

// mounted returns the pod's file, or "".
func (s movingBox) mounted() string {
	for _, file := range s.files {
		if _, err := os.Stat(file); err == nil {
			return file
		}
	}
	return ""
}

// gap returns what waits for the pod's file to go and to come back, and gives the time between.
func (s movingBox) gap() func() time.Duration {
	took := make(chan time.Duration, 1)
	go func() {
		for seen, gone := time.Now(), false; s.b.Context().Err() == nil; time.Sleep(2 * time.Millisecond) {
			switch here := s.mounted() != ""; {
			case here && gone:
				took <- time.Since(seen)
				return
			case here:
				seen = time.Now()
			default:
				gone = true
			}
		}
	}()
	return func() time.Duration { return (<-took).Round(10 * time.Millisecond) }
}

// write goes on wherever the volume is mounted. A write that fails has met the unmount.
func (s movingBox) write(ctx context.Context, bytes int64) {
	piece, noise := make([]byte, 64<<10), rand.NewChaCha8([32]byte{1})
	for tick := time.Tick(time.Second * (1 << 20) / 10e6); ctx.Err() == nil; <-tick {
		file, err := os.OpenFile(s.mounted(), os.O_WRONLY, 0)
		if err != nil {
			continue
		}
		for range 16 {
			_, _ = noise.Read(piece)
			_, _ = file.WriteAt(piece, rand.Int64N(bytes>>16)<<16)
		}
		_ = errors.Join(file.Sync(), file.Close())
	}
}

func moveBesideRsync(b *testing.B, bytes int64) []string {
	s, stowage, kubectl := movingBox{b: b, dir: b.TempDir()}, testenv.Binary(b), testenv.Program(b, "kubectl")
	defer s.run("", stowage, "down", "--purge", "--dir="+s.dir)
	s.run(movedSet, stowage, "up", "--nodes=3", "--dir="+s.dir, "-f", "-")
	var status struct {
		Volumes   []struct{ Node, Path string }
		Processes []struct {
			Name, Node string
			PID        int
		}
	}
	must.Do(b, json.Unmarshal(s.run("", stowage, "status", "--dir="+s.dir, "-o", "json"), &status))
	from, to, path := status.Volumes[0].Node, "stowage-2", filepath.Join(status.Volumes[0].Path, "file")
	if from == to {
		to = "stowage-3"
	}
	s.files = []string{path, filepath.Join(s.nodeDir(to), must.Get(filepath.Rel(s.nodeDir(from), path))(b))}
	file := must.Get(os.Create(path))(b)
	_, err := io.CopyBuffer(struct{ io.Writer }{file}, io.LimitReader(rand.NewChaCha8([32]byte{}), bytes), make([]byte, 1<<20))
	must.Do(b, errors.Join(err, file.Sync(), file.Close()))

	ctx, stopWriter := context.WithCancel(b.Context())
	var writing sync.WaitGroup
	defer writing.Wait()
	defer stopWriter()
	writing.Go(func() { s.write(ctx, bytes) })

	gap, began := s.gap(), time.Now()
	s.run("", stowage, "move", "pvc/data-db-0", "--to-node="+to)
	ownGap, whole := gap(), time.Since(began)
	memory := map[string]string{}
	for _, process := range status.Processes {
		if strings.HasPrefix(process.Name, "driver") {
			memory[process.Node] = humanize.IBytes(uint64(peakRSS(process.PID)))
		}
	}

	// The peer copies the files, and so reads no holes. Its restart is timed apart, since that unmounts them.
	stopWriter()
	writing.Wait()
	copied := filepath.Join(b.TempDir(), "copy")
	s.run("", "sync", "--file-system", b.TempDir())
	began = time.Now()
	s.run("", "rsync", "-aS", filepath.Dir(s.mounted())+"/", copied)
	alone := time.Since(began)
	s.run("", "sync", "--file-system", copied)
	durable := time.Since(began)
	gap = s.gap()
	s.run("", kubectl, "delete", "pod/db-0")
	peerGap := durable + gap()
	must.Do(b, os.RemoveAll(copied))

	seconds := func(d time.Duration) string { return fmt.Sprintf("%.1fs", d.Seconds()) }
	return []string{
		humanize.IBytes(uint64(bytes)), ownGap.String(), seconds(peerGap), seconds(whole), seconds(durable), ratio(whole, durable),
		seconds(alone), memory[from], memory[to],
	}
}
