package engine_test

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/controller/kit/contain"
	"github.com/stowage/stowage/internal/node/engine"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of the model test")
	seeds     = flag.Uint64("seeds", 1000, "how many seeds the model test runs")
)

var (
	podNames   = []string{"a", "b", "c"}
	claimNames = []string{"shared", "attached", "exclusive"}
)

// model runs the real engine on a world. A worker runs only if the engine woke it or it failed, so a
// lost wake-up shows as a state that never converges. Wherever a worker does I/O, other workers may run
// and events may arrive, which is every order that the engine's lock allows but for which of two
// overlapping workers ends first.
type model struct {
	world
	random *rand.Rand
	trace  []string
	serial int
	calm   bool
	depth  int

	engine *engine.Engine
	// due holds the workers to run, by name, and busy those that are running.
	due  map[string]func() error
	busy map[string]bool
	// watch holds the changes that the engine has yet to hear of, in order, and told the pods it has heard of.
	watch  []func()
	told   map[types.UID]*corev1.Pod
	listed bool
}

const injected = "an injected panic"

// onlyInjected is a log that fails the test if the engine contains a panic of its own making.
type onlyInjected struct {
	slog.Handler
	t *testing.T
}

func (onlyInjected) Enabled(_ context.Context, level slog.Level) bool {
	return level >= slog.LevelError
}

func (h onlyInjected) Handle(_ context.Context, record slog.Record) error {
	for attribute := range record.Attrs {
		if attribute.Key == "panic" && attribute.Value.String() != injected {
			h.t.Errorf("the engine panicked: %v", record)
		}
	}
	return nil
}

func TestAnyOrderOfEventsAndFaultsIsSafeAndConverges(t *testing.T) {
	slog.SetDefault(slog.New(onlyInjected{slog.DiscardHandler, t}))
	operations := map[string]int{}
	for seed := *firstSeed; seed < *firstSeed+*seeds && !t.Failed(); seed++ {
		m := &model{random: rand.New(rand.NewPCG(seed, 0))}
		m.world = world{
			fatalf: func(format string, args ...any) {
				if !t.Failed() {
					t.Errorf("-seed %d: %s\n%s", seed, fmt.Sprintf(format, args...), strings.Join(m.trace, "\n"))
				}
				runtime.Goexit()
			},
			around: func(operation string, effect func()) error {
				operations[operation]++
				return m.disturb(operation, effect)
			},
			needs: m.needs, removed: m.remove,
		}
		m.empty()
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			m.run()
		}()
		<-ended
	}
	t.Logf("operations: %v", operations)
}

func (m *model) run() {
	for _, name := range claimNames {
		m.replaceClaim(name)
	}
	m.start()
	for range 150 {
		m.stepOrCrash()
	}

	m.calm = true
	clear(m.running)
	m.connect()
	for _, name := range claimNames {
		if claim := m.claims[name]; claim == nil || claim.DeletionTimestamp != nil {
			m.replaceClaim(name)
		}
	}
	m.settle()
	m.checkConverged()

	for _, name := range podNames {
		m.change(name, func(pod *corev1.Pod) { pod.DeletionTimestamp = &metav1.Time{} })
	}
	m.settle()
	left := len(m.pods) + len(m.records) + len(m.published) + len(m.staged) + len(m.directories) + len(m.names) + len(m.inUse)
	m.require(left == 0, "left behind: %+v", m.world)
	m.require(len(m.engine.State(paths{}, types.NamespacedName{}).Pods) == 0, "the engine still holds pods")
}

func (m *model) log(format string, args ...any) {
	m.trace = append(m.trace, strings.Repeat("  ", m.depth)+fmt.Sprintf(format, args...))
}

func pick[T any](m *model, from []T) T { return from[m.random.IntN(len(from))] }

// stepOrCrash gives a step a goroutine of its own. Ending that kills the engine wherever its workers are,
// which a panic would not.
func (m *model) stepOrCrash() {
	survived := make(chan bool, 1)
	go func() {
		defer close(survived)
		m.step()
		m.checkSafe()
		survived <- true
	}()
	if <-survived {
		return
	}
	m.depth = 0
	if m.random.IntN(2) == 0 {
		m.log("reboot")
		clear(m.staged)
		clear(m.published)
		clear(m.running)
	}
	m.start()
}

func (m *model) step() {
	switch n := m.random.IntN(100); {
	case n < 55:
		m.work()
	case n < 78:
		m.deliver()
	case n < 82:
		m.connect()
	case n < 83:
		m.log("crash")
		runtime.Goexit()
	default:
		m.event()
	}
}

// disturb lets things happen before and after an effect, and may fail on either side of it.
func (m *model) disturb(operation string, effect func()) error {
	meanwhile := func() (failed bool) {
		m.depth++
		for !m.calm && m.depth < 4 && m.random.IntN(3) == 0 {
			m.step()
		}
		m.depth--
		return !m.calm && m.random.IntN(14) == 0
	}
	if meanwhile() {
		m.log("%s is refused", operation)
		if m.random.IntN(8) == 0 {
			panic(injected)
		}
		return errors.New("refused")
	}
	m.log("%s", operation)
	effect()
	if meanwhile() {
		m.log("%s gets no answer", operation)
		return errors.New("no answer")
	}
	return nil
}

// start begins a new engine from what is on the disk.
func (m *model) start() { m.startOn(&m.world, &m.world) }

func (m *model) startOn(host engine.Host, cluster engine.Cluster) {
	m.due, m.busy, m.told = map[string]func() error{}, map[string]bool{}, map[types.UID]*corev1.Pod{}
	m.watch, m.listed, m.connected, m.cachedClaims = nil, false, false, nil
	m.engine = engine.New(host, cluster, engine.Wakers{Pod: m.wakePod, Volume: m.wakeVolume, InUse: m.wakeNode}, engine.API)
	var found []engine.Found
	for uid := range m.directories {
		name, _, _ := strings.Cut(string(uid), "-")
		f := engine.Found{UID: uid, Name: types.NamespacedName{Name: name}, Named: m.names[name] == uid}
		for at, mount := range m.records {
			if at.pod != uid {
				continue
			}
			have := podvolumes.Have{Mount: mount, Phase: podvolumes.Mounted}
			if !m.finished[at] || m.published[at].Volume == "" {
				have.Phase, m.finished[at], f.Named = podvolumes.Uncertain, false, false
				m.unnameIfBare(uid)
			}
			f.Mounts = append(f.Mounts, have)
		}
		found = append(found, f)
	}
	m.engine.Restore(found)
	m.wakeNode()

	for _, name := range slices.Sorted(maps.Keys(m.pods)) {
		m.announce(m.pods[name])
	}
	m.watch = append(m.watch, func() {
		m.log("all pods are read")
		m.listed = true
		m.engine.Read(engine.API)
	})
	m.due["claims"] = m.refreshClaims
}

func (m *model) wakePod(uid types.UID) {
	m.due["pod "+string(uid)] = func() error { return m.engine.SyncPod(context.Background(), uid) }
}

func (m *model) wakeVolume(id podvolumes.VolumeID) {
	m.due["volume "+string(id[:6])] = func() error { return m.engine.SyncVolume(context.Background(), id) }
}

func (m *model) wakeNode() {
	m.due["node"] = func() error {
		names, written := m.engine.InUse(m.inUse)
		err := contain.Panic(func() error { return m.around("write node", func() { m.inUse = names }) })
		if err != nil {
			return err
		}
		var attached []corev1.AttachedVolume
		for _, name := range names {
			attached = append(attached, corev1.AttachedVolume{Name: name})
		}
		written(attached)
		return nil
	}
}

func (m *model) wakePods() {
	for uid := range m.told {
		m.wakePod(uid)
	}
}

func (m *model) refreshClaims() error {
	m.cachedClaims = maps.Clone(m.claims)
	m.wakePods()
	return nil
}

func (m *model) work() {
	idle := slices.DeleteFunc(slices.Sorted(maps.Keys(m.due)), func(name string) bool { return m.busy[name] })
	if len(idle) == 0 {
		return
	}
	name := pick(m, idle)
	worker := m.due[name]
	delete(m.due, name)
	m.log("run %s", name)
	m.busy[name] = true
	if worker() != nil {
		m.due[name] = worker
	}
	m.busy[name] = false
}

func (m *model) deliver() {
	if len(m.watch) > 0 {
		next := m.watch[0]
		m.watch = m.watch[1:]
		next()
	}
}

func (m *model) connect() {
	if !m.connected {
		m.connected = true
		m.engine.DriverConnected()
	}
}

func (m *model) settle() {
	for steps := 0; len(m.due)+len(m.watch) > 0; steps++ {
		m.require(steps < 2000, "the workers never come to rest: %v", slices.Collect(maps.Keys(m.due)))
		m.deliver()
		m.work()
		m.checkSafe()
	}
}

// needs counts every place as needed until the engine can know better.
func (m *model) needs(at place) bool { return !m.listed || podvolumes.Wanted(m.told[at.pod]) }

// checkSafe holds at every moment at which the agent could be killed.
func (m *model) checkSafe() {
	recorded := map[podvolumes.VolumeID]podvolumes.Mount{}
	for _, mount := range m.records {
		recorded[mount.Volume] = mount
	}
	for id := range m.staged {
		mount, known := recorded[id]
		m.require(known, "volume %s is staged with no record", id)
		m.require(!mount.Attached || slices.Contains(m.inUse, mount.UniqueName()), "%s is staged, and not in use", mount.Handle)
	}
}

func (m *model) checkConverged() {
	holders := map[podvolumes.VolumeID]types.UID{}
	wanted := map[types.UID]bool{}
	for _, pod := range m.pods {
		m.require(pod.DeletionTimestamp == nil, "%s was never removed", pod.UID)
		wanted[pod.UID] = podvolumes.Wanted(pod)
	}
	for at, mount := range m.records {
		m.require(wanted[at.pod], "%v was never torn down", at)
		holders[mount.Volume] = at.pod
	}
	for _, pod := range m.pods {
		if !wanted[pod.UID] {
			continue
		}
		complete := true
		for _, use := range podvolumes.Uses(pod) {
			at := place{pod.UID, use.Volume.Name}
			want, err := podvolumes.Resolver{Pod: pod, Objects: &m.world}.Resolve(use, nil)
			m.require(err == nil, "resolve %v: %v", at, err)
			if m.finished[at] {
				m.require(m.content[at] == want.Content, "%v has stale files", at)
			} else {
				complete = false
				m.require(want.Exclusive && cmp.Or(holders[want.Volume], pod.UID) != pod.UID, "%v was never mounted", at)
			}
		}
		m.require(complete == (m.progress[pod.UID] == podvolumes.Complete), "%s is reported as %d", pod.UID, m.progress[pod.UID])
		m.require(!complete || m.names[pod.Name] == pod.UID, "%s has no stable directory", pod.UID)
	}
}

type paths struct{}

func (paths) Named(_, pod string) string                                { return pod }
func (paths) Target(m podvolumes.Mount) string                          { return m.Name }
func (paths) SubPathTarget(podvolumes.Mount, podvolumes.SubPath) string { return "" }
