//go:build linux

package soak

import (
	"context"
	"flag"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

var (
	duration = flag.Duration("duration", time.Minute, "how long to churn")
	seed     = flag.Uint64("seed", 1, "seed of the tenants' steps and of the order of faults")
	tenants  = flag.Int("tenants", 6, "how many tenants work at once")
)

func TestMain(m *testing.M) { testcluster.Main(m) }

func TestDataOutlivesEveryFault(t *testing.T) {
	testenv.RequireRoot(t)
	if testing.Short() {
		t.Skip("takes over a minute")
	}
	t.Logf("seed %d", *seed)
	w := newWorld(t)
	defer w.counts.report(t)
	var all []*tenant
	for i := range *tenants {
		all = append(all, newTenant(t, w, rand.New(rand.NewPCG(*seed, uint64(i+1)))))
	}

	churn(t, w, all, func(ctx context.Context) { w.inflictFaults(ctx, t, *duration*7/10) })

	// A process that is killed leaks nothing, so growth is measured while none is.
	// The first round fills the caches and pools that the second must not outgrow.
	churn(t, w, all, func(ctx context.Context) { w.annoy(ctx, t, *duration/10) })
	before, err := w.footprints()
	must.Do(t, err)
	churn(t, w, all, func(ctx context.Context) { w.annoy(ctx, t, *duration*2/10) })
	w.requireFlat(t, before)

	tripEveryCheck(t, all[0])
}

// churn keeps the tenants at work until meanwhile returns. Then each reads all of
// its data back from fresh mounts and deletes it, and nothing may be left.
func churn(t *testing.T, w *world, all []*tenant, meanwhile func(context.Context)) {
	ctx, cancel := context.WithCancel(t.Context())
	group, ctx := errgroup.WithContext(ctx)
	defer func() { cancel(); _ = group.Wait() }() // Also when meanwhile fails the test.
	stop := make(chan struct{})
	for _, tenant := range all {
		group.Go(func() error { return tenant.work(ctx, stop) })
	}
	meanwhile(ctx)
	close(stop)
	if err := group.Wait(); err != nil {
		w.describe(t)
		t.Fatal(err)
	}
	if err := until(t.Context(), "everything to be cleaned up", w.leaks); err != nil {
		w.describe(t)
		t.Fatal(err)
	}
}

type counts struct {
	mu sync.Mutex
	of map[string]int
}

func (c *counts) add(what string, n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.of[what] += n
}

func (c *counts) report(t *testing.T) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, what := range slices.Sorted(maps.Keys(c.of)) {
		t.Logf("%12d  %s", c.of[what], what)
	}
}
