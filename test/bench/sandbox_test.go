//go:build linux

package bench

import (
	"os/exec"
	"testing"
	"time"

	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func BenchmarkSandbox(b *testing.B) {
	testenv.RequireRoot(b)
	binary := testenv.Binary(b)
	testenv.Program(b, "kube-apiserver")

	steps := []struct {
		name  string
		args  []string
		times []time.Duration
	}{
		{name: "up, from an empty directory to a mounted volume", args: []string{"up", "--example"}},
		{name: "up, while it runs", args: []string{"up", "--example"}},
		{name: "down", args: []string{"down"}},
		{name: "up, after down", args: []string{"up"}},
		{name: "down --purge", args: []string{"down", "--purge"}},
	}
	var floors []time.Duration
	for range 5 {
		began := time.Now()
		bare := testcluster.Start(b, testcluster.Options{})
		floors = append(floors, time.Since(began))
		bare.Stop()

		dir := "--dir=" + b.TempDir()
		b.Cleanup(func() { _ = exec.Command(binary, "down", dir).Run() })
		for i, step := range steps {
			began := time.Now()
			if output, err := exec.Command(binary, append(step.args, dir)...).CombinedOutput(); err != nil {
				b.Fatalf("%s: %v\n%s", step.name, err, output)
			}
			steps[i].times = append(step.times, time.Since(began))
		}
	}

	floor := median(floors)
	rows := [][]string{{"etcd and kube-apiserver alone, until ready", floor.Round(10 * time.Millisecond).String(), ratio(floor, floor)}}
	for _, step := range steps {
		rows = append(rows, []string{step.name, median(step.times).Round(10 * time.Millisecond).String(), ratio(median(step.times), floor)})
	}
	report(b, "The sandbox", "wall time of each command, as root with the programs cached; medians of five rounds.",
		[]string{"WORK", "TIME", "AGAINST THE API SERVER'S START"}, rows)
}
