// Package move does the work of `stowage move`, with the user's own rights: it plans, creates VolumeMoves and follows them.
// The moves themselves are the cluster's work, and go on without it.
package move

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/kube"
)

const (
	pace = 200 * time.Millisecond
	// silence is how long a new move may go unseen before the user is told.
	silence = 15 * time.Second
)

// Reporter tells the user what happens. Text may come from the cluster.
type Reporter interface {
	Say(line string)
	Progress(doneBytes, totalBytes int64)
}

// Options says what to do with each claim.
type Options struct {
	// Spec lacks only the claim.
	Spec   api.MoveSpec
	DryRun bool
	// Confirm is asked after the plan of a failover has been shown.
	Confirm  func() error
	Reporter Reporter
}

// Mover moves claims.
type Mover struct {
	Options
	api client.Client

	// mu guards the reporter and the progress, which is that of all moves together.
	mu       sync.Mutex
	progress map[client.ObjectKey]api.MoveStatus
}

// New does not reach the cluster yet.
func New(config *rest.Config, options Options) (*Mover, error) {
	config = rest.CopyConfig(config)
	// The pace of its loops is the limit.
	config.QPS = -1
	cluster, err := client.New(config, client.Options{Scheme: kube.Scheme})
	if err != nil {
		return nil, fmt.Errorf("connect to the cluster: %w", err)
	}
	return &Mover{Options: options, api: cluster, progress: map[client.ObjectKey]api.MoveStatus{}}, nil
}

// Claim moves one claim, and those that must go with it.
func (m *Mover) Claim(ctx context.Context, key client.ObjectKey) error {
	p, err := m.start(ctx, key)
	if err != nil || m.DryRun {
		return err
	}
	return errors.Join(m.followAll(ctx, p)...)
}

func (m *Mover) say(format string, args ...any) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.Reporter.Say(fmt.Sprintf(format, args...))
}

// start shows the plan, and creates its moves unless this is a dry run.
func (m *Mover) start(ctx context.Context, key client.ObjectKey) (*plan, error) {
	p, err := m.plan(ctx, key)
	if err != nil {
		return nil, err
	}
	for _, line := range p.lines {
		m.say("%s", line)
	}
	if m.DryRun || p.moves[0].UID != "" {
		return p, nil
	}
	if m.Spec.FromStandby {
		if err := m.Confirm(); err != nil {
			return nil, err
		}
	}
	for _, move := range p.moves {
		if err := m.submit(ctx, move); err != nil {
			return nil, fmt.Errorf("create the VolumeMove of claim %s: %w", move.Name, err)
		}
	}
	return p, nil
}

// submit creates a move in place of one that has ended.
func (m *Mover) submit(ctx context.Context, move *api.VolumeMove) error {
	return wait.PollUntilContextTimeout(ctx, pace, time.Minute, true, func(ctx context.Context) (bool, error) {
		earlier, err := read.Namespaced[api.VolumeMove](ctx, m.api, move.Namespace, move.Name)
		switch {
		case err != nil:
			return false, err
		case earlier == nil:
			return true, m.api.Create(ctx, move)
		case underWay(earlier):
			return false, errors.New("another is under way: " + cancelHint(earlier))
		}
		return false, client.IgnoreNotFound(m.api.Delete(ctx, earlier, client.Preconditions{UID: &earlier.UID}))
	})
}

// followAll returns the outcome of each of a plan's moves.
func (m *Mover) followAll(ctx context.Context, p *plan) []error {
	outcomes := make([]error, len(p.moves))
	var following sync.WaitGroup
	for i, move := range p.moves {
		following.Go(func() { outcomes[i] = m.follow(ctx, move) })
	}
	following.Wait()
	return outcomes
}

func (m *Mover) follow(ctx context.Context, move *api.VolumeMove) error {
	began, told := time.Now(), map[string]bool{"": true}
	tell := func(news string) {
		if !told[news] {
			told[news] = true
			m.say("Claim %s: %s", move.Name, news)
		}
	}
	err := wait.PollUntilContextCancel(ctx, pace, true, func(ctx context.Context) (bool, error) {
		switch next, err := read.Namespaced[api.VolumeMove](ctx, m.api, move.Namespace, move.Name); {
		case apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err):
			return false, err
		case err != nil:
			// The work goes on through an API server's restart.
			if ctx.Err() == nil {
				tell(err.Error())
			}
		case next == nil || next.UID != move.UID:
			return false, fmt.Errorf("the VolumeMove of claim %s was deleted", move.Name)
		case next.Status.Phase == "" && time.Since(began) > silence:
			tell("no controller has seen the move yet: is volume-move-controller running?")
		default:
			move = next
			m.show(move)
			if !move.Status.Phase.Ended() {
				tell(move.Status.Message)
			}
		}
		return move.Status.Phase.Ended(), nil
	})
	switch {
	case ctx.Err() != nil:
		return fmt.Errorf("the move of claim %s goes on in the cluster: %s", move.Name, cancelHint(move))
	case err != nil:
		return err
	case move.Status.Phase == api.MoveFailed:
		return fmt.Errorf("claim %s keeps its volume: %s", move.Name, move.Status.Message)
	}
	m.say("Claim %s has its new volume, on node %s: %s", move.Name, move.Status.ToNode, move.Status.Message)
	return nil
}

func (m *Mover) show(move *api.VolumeMove) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.progress[client.ObjectKeyFromObject(move)] = move.Status
	var done, total int64
	for _, status := range m.progress {
		switch status.Phase {
		case api.MoveFailed:
		case api.MoveSucceeded:
			done, total = done+status.TotalBytes, total+status.TotalBytes
		default:
			done, total = done+status.DoneBytes, total+status.TotalBytes
		}
	}
	m.Reporter.Progress(done, total)
}
