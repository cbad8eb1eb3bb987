//go:build linux

package bench

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

var (
	bindingScale   = flag.Float64("binding.scale", 1, "factor on the counts and waits of BenchmarkBinding and BenchmarkScale")
	bindingRepeats = flag.Int("binding.repeats", 5, "runs of each burst by Stowage and the floor, of which the median counts")
	bindingOnly    = flag.String("binding.only", "", "run only these contenders, such as Stowage,floor")
	stowageFlags   = flag.String("binding.flags", "", "more flags for stowage controller")
)

func scaled[T int | time.Duration](n T) T { return max(1, T(float64(n)**bindingScale)) }

func entered(all ...contender) []contender {
	return slices.DeleteFunc(all, func(who contender) bool { return *bindingOnly != "" && !strings.Contains(*bindingOnly, string(who)) })
}

const bindingMethod = `Each contender gets a fresh kube-apiserver and etcd, except in the idle rows, where two watch the same one.
"As shipped" is kube-controller-manager with only the controllers that Stowage runs here, "limit lifted" the same with
--kube-api-qps=100000, and the floor a client that makes just the four writes of each bind, 64 binds at a time, with no watch.
A time runs from the first create to the moment when a watch shows the last claim Bound. Writes are counted by the API
server, events included, less the load's own. Bursts by Stowage and the floor alternate, and the median counts.`

// BenchmarkBinding sets Stowage beside kube-controller-manager and the floor.
func BenchmarkBinding(b *testing.B) {
	testenv.Binary(b)
	table := &bindingTable{}
	for _, row := range []struct {
		name string
		run  func(*testing.B)
	}{
		{"burst", table.burst}, {"delayed", table.delayed}, {"pairs", table.pairs}, {"single", table.single},
		{"late", table.late}, {"idle", table.idle}, {"matching", table.matching},
	} {
		b.Run(row.name, row.run)
	}
	report(b, "Binding", bindingMethod, []string{"WORK", "AS SHIPPED", "LIMIT LIFTED", "STOWAGE", "FLOOR", "RATIOS"}, table.rows)
}

type bindingTable struct{ rows [][]string }

func addBindingRow[T int | int64 | time.Duration](table *bindingTable, work string, results map[contender]T, ratios ...string) {
	row := []string{work}
	for _, who := range []contender{asShipped, limitLifted, stowageBind, writesFloor} {
		cell := "-"
		if result, ok := results[who]; ok {
			cell = figure(result)
		}
		row = append(row, cell)
	}
	table.rows = append(table.rows, append(row, strings.Join(slices.DeleteFunc(ratios, func(r string) bool { return r == "" }), "; ")))
	fmt.Println(strings.Join(table.rows[len(table.rows)-1], " | "))
}

// figure formats a duration, a size in bytes (int64) or a count.
func figure[T int | int64 | time.Duration](value T) string {
	switch value := any(value).(type) {
	case time.Duration:
		unit := time.Duration(1)
		for value/unit >= 1000 {
			unit *= 10
		}
		return value.Round(unit).String()
	case int64:
		return fmt.Sprintf("%d MiB", value>>20)
	}
	return fmt.Sprint(value)
}

func fasterThan(who contender, times map[contender]time.Duration) string {
	if times[who] == 0 || times[stowageBind] == 0 {
		return ""
	}
	return ratio(times[who], times[stowageBind]) + " faster than " + string(who)
}

func shareOf[T measure](who contender, results map[contender]T) string {
	if results[who] == 0 || results[stowageBind] == 0 {
		return ""
	}
	return ratio(results[stowageBind], results[who]) + " of " + string(who)
}

// race times a burst. prepare returns the burst itself, in which the load makes
// loadWrites writes.
func (table *bindingTable) race(b *testing.B, work string, slow []contender, loadWrites int, prepare func(*arena) func() time.Duration) {
	order := entered(slow...)
	for range *bindingRepeats {
		order = append(order, entered(stowageBind, writesFloor)...)
	}
	samples := map[contender][]time.Duration{}
	times, writes, conflicts := map[contender]time.Duration{}, map[contender]int{}, map[contender]int{}
	for _, who := range order {
		a := newArena(b)
		burst := prepare(a)
		p := a.start(who)
		time.Sleep(500 * time.Millisecond) // The start-up has its last effects.
		before, serverCPU := a.requests(), cpuTime(a.APIServerPid())
		took := burst()
		fmt.Printf("  %s: %s, with %s of the API server's CPU", who, figure(took), figure(cpuTime(a.APIServerPid())-serverCPU))
		if p != nil {
			fmt.Printf(" and %s of its own since its start", figure(cpuTime(p.Pid())))
		}
		fmt.Println()
		after := a.requests()
		a.close()
		samples[who] = append(samples[who], took)
		times[who] = median(samples[who])
		writes[who] = max(writes[who], after.writes-before.writes-loadWrites)
		conflicts[who] = max(conflicts[who], after.conflicts-before.conflicts)
	}
	addBindingRow(table, work, times, fasterThan(asShipped, times), fasterThan(limitLifted, times), shareOf(writesFloor, times))
	addBindingRow(table, "  writes, at most", writes)
	addBindingRow(table, "  conflicts, at most", conflicts)
}

func (table *bindingTable) burst(b *testing.B) {
	n := scaled(1000)
	table.race(b, fmt.Sprintf("%d claims at once onto %[1]d volumes", n),
		[]contender{asShipped, limitLifted}, n, func(a *arena) func() time.Duration {
			volumes := a.availableVolumes("burst", n)
			return func() time.Duration { return a.timeClaims(volumes) }
		})
}

func (table *bindingTable) delayed(b *testing.B) {
	n := scaled(1000)
	table.race(b, "the same with 10 ms added to each request", []contender{limitLifted}, n, func(a *arena) func() time.Duration {
		volumes := a.availableVolumes("burst", n)
		a.delay(10 * time.Millisecond)
		return func() time.Duration { return a.timeClaims(volumes) }
	})
}

func (table *bindingTable) pairs(b *testing.B) {
	n := scaled(1000)
	table.race(b, fmt.Sprintf("%d pairs that name each other", n), []contender{limitLifted}, 2*n, func(a *arena) func() time.Duration {
		volumes := make([]*corev1.PersistentVolume, n)
		for i := range volumes {
			volumes[i] = arenaVolume(fmt.Sprint("pair-", i))
			volumes[i].Spec.ClaimRef = &corev1.ObjectReference{Namespace: metav1.NamespaceDefault, Name: volumes[i].Name}
		}
		return func() time.Duration {
			return a.timeUntilBound(volumes, func(ctx context.Context, i int) error {
				volume, err := a.core.PersistentVolumes().Create(ctx, volumes[i], metav1.CreateOptions{})
				if err != nil {
					return err
				}
				claim := arenaClaim(volume.Name)
				claim.Spec.VolumeName = volume.Name
				return a.submit(ctx, claim, volume)
			})
		}
	})
}

// oneByOne times claims singly, slowly enough to stay under the shipped rate limit.
func (a *arena) oneByOne(volumes []*corev1.PersistentVolume) time.Duration {
	var samples []time.Duration
	for i := range volumes {
		time.Sleep(200 * time.Millisecond)
		samples = append(samples, a.timeClaims(volumes[i:i+1]))
	}
	return median(samples)
}

func (table *bindingTable) single(b *testing.B) {
	crowd := scaled(5000)
	measure := func(crowded bool, all ...contender) map[contender]time.Duration {
		times := map[contender]time.Duration{}
		for _, who := range entered(all...) {
			a := newArena(b)
			if crowded {
				a.seedCrowd(crowd)
			}
			volumes := a.availableVolumes("single", scaled(41))
			a.start(who)
			times[who] = a.oneByOne(volumes)
			a.close()
		}
		return times
	}
	quiet, crowded := measure(false, asShipped, stowageBind, writesFloor), measure(true, limitLifted, stowageBind)
	addBindingRow(table, "one claim on a quiet cluster, median", quiet, shareOf(asShipped, quiet), shareOf(writesFloor, quiet))
	addBindingRow(table, fmt.Sprintf("one claim beside %d Released volumes and %[1]d stuck claims", crowd), crowded,
		ratio(crowded[stowageBind], quiet[stowageBind])+" of a quiet cluster", fasterThan(limitLifted, crowded))
}

func (table *bindingTable) late(b *testing.B) {
	const resync = 15 * time.Second
	n, times := scaled(21), map[contender]time.Duration{}
	for _, who := range entered(asShipped, stowageBind) {
		a := newArena(b)
		a.start(who)
		volumes, arrived := make([]*corev1.PersistentVolume, n), make([]time.Time, n)
		for i := range n {
			volumes[i] = arenaVolume(fmt.Sprint("late-", i))
			volumes[i].Labels = map[string]string{"for": volumes[i].Name}
			claim := arenaClaim(volumes[i].Name)
			claim.Spec.Selector = &metav1.LabelSelector{MatchLabels: volumes[i].Labels}
			must.Do(a.b, a.submit(b.Context(), claim, nil))
		}
		// The volumes arrive evenly over one period of upstream's resync.
		for i := range n {
			time.Sleep(scaled(resync) / time.Duration(n))
			arrived[i] = time.Now()
			must.Do(a.b, a.Client.Create(b.Context(), volumes[i]))
		}
		var samples []time.Duration
		for i := range n {
			samples = append(samples, a.awaitBound(volumes[i].Name).Sub(arrived[i]))
		}
		times[who] = median(samples)
		a.close()
	}
	addBindingRow(table, "a volume arrives for a waiting claim, median", times, fasterThan(asShipped, times))
}

func (table *bindingTable) idle(b *testing.B) {
	table.idleWith(b, scaled(1000), scaled(10*time.Second))
	table.idleWith(b, scaled(10_000), scaled(time.Minute))
}

func (table *bindingTable) idleWith(b *testing.B, n int, period time.Duration) {
	a := newArena(b)
	defer a.close()
	claim, volume := a.modelPair()
	a.Seed(b, func(yield func(client.Object) bool) {
		for i := range n {
			c, v := clonePair(claim, volume, i)
			_ = yield(c) && yield(v)
		}
	})
	// With its limit, upstream would spend eight minutes reading each volume once.
	uncachePrograms(b)
	processes := map[contender]*testenv.Process{}
	for _, who := range entered(limitLifted, stowageBind) {
		processes[who] = a.launch(who, bindingControllers)
	}
	if p := processes[stowageBind]; p != nil {
		awaitOutput(b, p, "binding claims")
	}
	time.Sleep(3 * time.Second)
	a.awaitCalm()

	memory, cpu, writes, before := map[contender]int64{}, map[contender]time.Duration{}, map[contender]int{}, a.requests()
	data := map[contender]int64{}
	for who, p := range processes {
		cpu[who] = -cpuTime(p.Pid())
	}
	time.Sleep(period)
	for who, p := range processes {
		cpu[who] += cpuTime(p.Pid())
		memory[who], writes[who] = peakRSS(p.Pid()), a.requests().writes-before.writes
		data[who] = peakData(p.Pid())
	}
	addBindingRow(table, fmt.Sprintf("%d bound pairs: peak memory", n), memory, shareOf(limitLifted, memory))
	addBindingRow(table, "  without the pages of the program's file", data, shareOf(limitLifted, data))
	addBindingRow(table, fmt.Sprintf("  CPU when idle for %s", period), cpu, shareOf(limitLifted, cpu))
	addBindingRow(table, "  writes by either in that time", writes)
}

// uncachePrograms makes both programs come from disk. The kernel maps far more of a
// file that has just been written, as Stowage's has, than of one that it has read.
func uncachePrograms(b *testing.B) {
	for _, path := range []string{testenv.Binary(b), testenv.Program(b, "kube-controller-manager")} {
		file := must.Value(os.Open(path))
		if err := errors.Join(file.Sync(), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED), file.Close()); err != nil {
			b.Fatal(err)
		}
	}
}

// peakData leaves out mapped files, whose share depends on how the kernel caches them.
func peakData(pid int) int64 {
	return peakRSS(pid) - int64(must.Value(must.Value(procfs.NewProc(pid)).NewStatus()).RssFile)
}

func awaitOutput(b *testing.B, p *testenv.Process, text string) {
	testenv.Eventually(b, text, func() error {
		if !strings.Contains(p.Output(), text) {
			return fmt.Errorf("the output ends with %s", p.Tail())
		}
		return nil
	})
}
