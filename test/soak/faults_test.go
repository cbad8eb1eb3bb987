//go:build linux

package soak

import (
	"context"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"
)

type fault struct {
	name    string
	inflict func()
}

// inflictFaults deals from a shuffled deck of all faults until the time is up,
// and through the whole deck at least once.
func (w *world) inflictFaults(ctx context.Context, t *testing.T, length time.Duration) {
	random := rand.New(rand.NewPCG(*seed, 0))
	about := func(d time.Duration) { sleep(ctx, time.Duration(random.Int64N(2*int64(d)))) }
	deck := []fault{
		{"restarts of the API server", func() { w.StopAPIServer(t); w.StartAPIServer(t) }},
		{"restarts of etcd", func() { w.RestartEtcd(t) }},
		{"compactions", func() { w.Compact(t) }},
		{"spells of a bad network", func() {
			w.network.bad.Store(true)
			defer w.network.bad.Store(false)
			sleep(ctx, 4*time.Second)
		}},
		{"reboots of a node", func() { w.nodes[[]string{"node-a", "node-b"}[random.IntN(2)]].reboot(t) }},
	}
	for _, p := range w.processes {
		deck = append(deck, fault{"kills: " + p.role, func() {
			defer p.kill()()
			about(300 * time.Millisecond)
		}})
	}

	end := time.Now().Add(length)
	for dealt := 0; dealt < len(deck) || time.Now().Before(end); dealt++ {
		if dealt%len(deck) == 0 {
			random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		}
		about(2 * time.Second)
		if ctx.Err() != nil {
			return
		}
		next := deck[dealt%len(deck)]
		next.inflict()
		w.counts.add(next.name, 1)
	}
}

// annoy inflicts only those faults that no process should end over.
func (w *world) annoy(ctx context.Context, t *testing.T, length time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, length)
	defer cancel()
	for ctx.Err() == nil {
		w.network.bad.Store(true)
		sleep(ctx, time.Second)
		w.network.bad.Store(false)
		w.counts.add("spells of a bad network", 1)
		w.Compact(t)
		w.counts.add("compactions", 1)
		sleep(ctx, 5*time.Second)
	}
}

func (n *node) reboot(t *testing.T) {
	n.power.Lock()
	defer n.power.Unlock()
	for _, p := range n.processes {
		defer p.kill()()
	}
	n.powerOff(t)
}

// network lies between Stowage's processes and the API server.
type network struct {
	bad    atomic.Bool
	counts *counts
}

// carry delays requests while the network is bad, and loses the answers to some
// writes that did happen.
func (n *network) carry(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if n.bad.Load() {
			sleep(request.Context(), rand.N(300*time.Millisecond))
			if request.Method != http.MethodGet && rand.IntN(5) == 0 {
				next.ServeHTTP(httptest.NewRecorder(), request)
				n.counts.add("answers lost", 1)
				w.WriteHeader(http.StatusBadGateway)
				return
			}
		}
		next.ServeHTTP(w, request)
	})
}
