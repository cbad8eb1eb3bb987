//go:build linux

package soak

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

// process is one of Stowage's servers, started again whenever it ends.
type process struct {
	role, place, metrics, log string
	// held keeps a process that has ended from being started.
	held    sync.Mutex
	current atomic.Pointer[testenv.Process]
}

func (p *process) String() string { return p.role + " (" + p.place + ")" }

func supervise(t *testing.T, w *world, role, place string, args ...string) *process {
	address := "127.0.0.1:" + testhost.FreePort(t)
	p := &process{role: role, place: place, metrics: "http://" + address + "/metrics"}
	p.log = filepath.Join(t.ArtifactDir(), p.String()+".log")
	binary, args := testenv.Binary(t), append(args, "--metrics-address="+address)
	start := func() error {
		p.held.Lock()
		defer p.held.Unlock()
		started, err := testenv.Launch(exec.Command(binary, args...))
		if err == nil {
			p.current.Store(started)
		}
		return err
	}
	must.Do(t, start())

	ctx, cancel := context.WithCancel(context.Background())
	var supervisor sync.WaitGroup
	supervisor.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-p.current.Load().Done():
			}
			p.judgeExit(t, w)
			p.keepOutput(t)
			sleep(ctx, 300*time.Millisecond)
			if ctx.Err() != nil {
				return
			}
			if err := start(); err != nil {
				t.Errorf("start %s: %v", p, err)
				return
			}
		}
	})
	t.Cleanup(func() {
		cancel()
		supervisor.Wait()
		p.current.Load().Kill()
		p.keepOutput(t)
	})
	return p
}

var lastWords = regexp.MustCompile(`(?m)^stowage: .*`)

// judgeExit accepts that a process gives up while it cannot reach the API server,
// as a leader must. The driver has no such excuse, and none may crash.
func (p *process) judgeExit(t *testing.T, w *world) {
	ended := p.current.Load()
	output := ended.Output()
	switch err := ended.Wait(); {
	case strings.Contains(output, "panic") || strings.Contains(output, "fatal error:"):
		t.Errorf("%s crashed:\n%s", p, output)
	case err != nil && err.Error() == "signal: killed":
	case p.role == "driver":
		t.Errorf("%s exited by itself: %v\n%s", p, err, ended.Tail())
	default:
		w.counts.add("exits by itself: "+p.role, 1)
		t.Logf("%s exited with %s", p, lastWords.FindString(output))
	}
}

// keepOutput adds the last run's output to a file that go test -artifacts keeps.
func (p *process) keepOutput(t *testing.T) {
	file, err := os.OpenFile(p.log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err == nil {
		_, err = fmt.Fprintf(file, "%s--- ended at %s\n", p.current.Load().Output(), time.Now().Format(time.RFC3339Nano))
		err = errors.Join(err, file.Close())
	}
	if err != nil {
		t.Error(err)
	}
}

// kill keeps the process dead until restart is called.
func (p *process) kill() (restart func()) {
	p.held.Lock()
	p.current.Load().Kill()
	return p.held.Unlock
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
