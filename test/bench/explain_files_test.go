//go:build linux

package bench

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"sigs.k8s.io/yaml"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// application is a claim, its volume and its pod, as kubectl writes them. NUMBER stands for a number of six digits.
const application = `apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data-NUMBER
  namespace: default
  uid: 00000000-0000-0000-0001-000000NUMBER
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: 1Gi
  storageClassName: fast
  volumeName: disk-NUMBER
status:
  capacity:
    storage: 1Gi
  phase: Bound
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: disk-NUMBER
  uid: 00000000-0000-0000-0002-000000NUMBER
spec:
  accessModes:
  - ReadWriteOnce
  capacity:
    storage: 1Gi
  claimRef:
    name: data-NUMBER
    namespace: default
    uid: 00000000-0000-0000-0001-000000NUMBER
  csi:
    driver: none.example
    volumeHandle: hNUMBER
  storageClassName: fast
status:
  phase: Bound
---
apiVersion: v1
kind: Pod
metadata:
  name: app-NUMBER
  namespace: default
  uid: 00000000-0000-0000-0003-000000NUMBER
spec:
  containers:
  - image: none
    name: app
    volumeMounts:
    - mountPath: /data
      name: data
  nodeName: node
  volumes:
  - name: data
    persistentVolumeClaim:
      claimName: data-NUMBER
status:
  phase: Running
`

// dumpForm is one way to write many objects to a file.
type dumpForm struct {
	name, head, between, tail string
	object                    func(yaml string) string
}

func dumpForms() []dumpForm {
	indentedJSON := func(object string) string {
		var out bytes.Buffer
		if err := json.Indent(&out, must.Value(yaml.YAMLToJSON([]byte(object))), "        ", "    "); err != nil {
			panic(err)
		}
		return "        " + out.String()
	}
	return []dumpForm{
		{"JSON List", "{\n    \"apiVersion\": \"v1\",\n    \"items\": [\n", ",\n", "\n    ],\n    \"kind\": \"List\"\n}\n", indentedJSON},
		{"JSON objects", "", "\n", "\n", func(object string) string { return string(must.Value(yaml.YAMLToJSON([]byte(object)))) }},
		{"YAML List", "apiVersion: v1\nitems:\n", "", "kind: List\n", func(object string) string {
			return "- " + strings.ReplaceAll(strings.TrimSpace(object), "\n", "\n  ") + "\n"
		}},
		{"YAML documents", "", "---\n", "", func(object string) string { return object }},
	}
}

// write has one claim in a thousand lose its volume, so that there is something to report.
func (f dumpForm) write(b *testing.B, path string, objects int) {
	var kinds []string
	for object := range strings.SplitSeq(application, "---\n") {
		kinds = append(kinds, f.object(object))
	}
	file := must.Get(os.Create(path))(b)
	out, before := bufio.NewWriter(file), f.head
	for i := 0; objects > 0; i++ {
		object := strings.ReplaceAll(kinds[i%3], "NUMBER", fmt.Sprintf("%06d", i/3))
		switch i % 3000 {
		case 0:
			object = strings.Replace(object, "Bound", "Lost", 1)
		case 1:
			continue
		}
		_, _ = out.WriteString(before + object) // Flush reports an error.
		before = f.between
		objects--
	}
	_, err := out.WriteString(f.tail)
	must.Do(b, errors.Join(err, out.Flush(), file.Close()))
}

// BenchmarkExplainFiles gives explain one dump in each of its forms. STOWAGE_BENCH_PEER names another build to compare with.
func BenchmarkExplainFiles(b *testing.B) {
	const objects = 100_000
	programs := []string{testenv.Binary(b)}
	if peer := os.Getenv("STOWAGE_BENCH_PEER"); peer != "" {
		programs = append(programs, peer)
	}
	var rows [][]string
	reports := map[[sha256.Size]byte]bool{}
	for _, form := range dumpForms() {
		path := filepath.Join(b.TempDir(), "dump")
		form.write(b, path, objects)
		for i, program := range programs {
			cmd, start := exec.Command(program, "explain", "-f", path), time.Now()
			output, err := cmd.Output()
			row := []string{form.name, fmt.Sprint(must.Get(os.Stat(path))(b).Size()/1e6, " MB"), []string{"this", "peer"}[i]}
			switch {
			case bytes.Contains(output, []byte("data-001000")):
				usage := cmd.ProcessState.SysUsage().(*syscall.Rusage)
				cpu := cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
				row = append(row, fmt.Sprintf("%.1f s", time.Since(start).Seconds()), fmt.Sprintf("%.1f s", cpu.Seconds()),
					fmt.Sprint(usage.Maxrss>>10, " MiB"))
			case i == 0:
				b.Fatalf("%s: %v\n%.2000s", form.name, err, output)
			default:
				row = append(row, "refused", "", "")
			}
			if rows = append(rows, row); i == 0 {
				reports[sha256.Sum256(output)] = true
			}
		}
	}
	if len(reports) != 1 {
		b.Errorf("the forms give %d different reports", len(reports))
	}
	report(b, fmt.Sprintf("Explaining a dump of %d objects", objects),
		"stowage explain -f, from start to exit, once; memory is the peak resident set.",
		[]string{"FORM", "FILE", "BUILD", "TIME", "CPU", "MEMORY"}, rows)
}
