// Package throttle paces requests to the API server by what it can take rather
// than by a fixed rate: a bounded number are in flight, a 429 holds all of them
// back, and events give way to other writes.
package throttle

import (
	"context"
	"net/http"
	"path"
	"strconv"
	"sync/atomic"
	"time"
)

const (
	// busy is the number of requests in flight from which events wait.
	busy = 2
	// eventPatience bounds that wait, so a controller that is never idle still
	// reports something.
	eventPatience = time.Second
	eventPoll     = 25 * time.Millisecond
	longestPause  = 30 * time.Second
)

// Transport is an http.RoundTripper for a Kubernetes client.
type Transport struct {
	next        http.RoundTripper
	slots       chan struct{}
	pausedUntil *atomic.Pointer[time.Time]
}

// New returns a wrapper for rest.Config.Wrap. All the transports that it wraps
// share one allowance of inFlight requests, and one pause.
func New(inFlight int) func(http.RoundTripper) http.RoundTripper {
	slots, pausedUntil := make(chan struct{}, inFlight), new(atomic.Pointer[time.Time])
	return func(next http.RoundTripper) http.RoundTripper {
		return &Transport{next: next, slots: slots, pausedUntil: pausedUntil}
	}
}

// RoundTrip sends the request once its turn has come. A watch holds its slot only
// until the server starts to answer.
func (t *Transport) RoundTrip(request *http.Request) (*http.Response, error) {
	if err := t.enter(request); err != nil {
		if request.Body != nil {
			_ = request.Body.Close()
		}
		return nil, err
	}
	defer func() { <-t.slots }()
	response, err := t.next.RoundTrip(request)
	if err == nil && response.StatusCode == http.StatusTooManyRequests {
		// client-go repeats this request itself. The pause is for all the others.
		seconds, err := strconv.Atoi(response.Header.Get("Retry-After"))
		if err != nil {
			seconds = 1
		}
		until := time.Now().Add(min(time.Duration(seconds)*time.Second, longestPause))
		t.pausedUntil.Store(&until)
	}
	return response, err
}

// WrappedRoundTripper lets client-go reach the connection pool underneath.
func (t *Transport) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t *Transport) enter(request *http.Request) error {
	ctx := request.Context()
	if writesEvent(request) {
		for waited := time.Duration(0); len(t.slots) >= busy && waited < eventPatience; waited += eventPoll {
			if err := sleep(ctx, eventPoll); err != nil {
				return err
			}
		}
	}
	select {
	case t.slots <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	for until := t.pausedUntil.Load(); until != nil && time.Now().Before(*until); until = t.pausedUntil.Load() {
		if err := sleep(ctx, time.Until(*until)); err != nil {
			<-t.slots
			return err
		}
	}
	return nil
}

func writesEvent(request *http.Request) bool {
	switch request.Method {
	case http.MethodPost:
		return path.Base(request.URL.Path) == "events"
	case http.MethodPatch:
		// A claim in a namespace called "events" has one more element after that.
		return path.Base(path.Dir(request.URL.Path)) == "events"
	}
	return false
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
