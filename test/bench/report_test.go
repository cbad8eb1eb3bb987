//go:build linux

package bench

import (
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/terminal"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

// report prints a benchmark's results with the method that gave them.
func report(b *testing.B, title, method string, header []string, rows [][]string) {
	b.Helper()
	fmt.Printf("\n%s\n\n", title)
	if err := terminal.Table(os.Stdout, header, rows); err != nil {
		b.Fatal(err)
	}
	fmt.Printf("\nMethod: %s\n\n", method)
}

type measure interface {
	~int | ~int64 | ~uint64 | ~float64
}

// ratio formats a over b.
func ratio[T measure](a, b T) string { return fmt.Sprintf("%.2f×", float64(a)/float64(b)) }

func median[T measure](samples []T) T {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// peakRSS returns the most memory that a process has held, in bytes.
func peakRSS(pid int) int64 {
	return int64(must.Value(must.Value(procfs.NewProc(pid)).NewStatus()).VmHWM)
}

// cpuTime returns the CPU time of a process, over all its threads. It reads the
// scheduler's clock, as /proc counts in steps of 10 ms.
func cpuTime(pid int) time.Duration {
	const schedulerClock = 2 // CPUCLOCK_SCHED, as clock_getcpuclockid(3) encodes it.
	var now unix.Timespec
	if err := unix.ClockGettime(int32(^pid<<3|schedulerClock), &now); err != nil {
		panic(err)
	}
	return time.Duration(now.Nano())
}
