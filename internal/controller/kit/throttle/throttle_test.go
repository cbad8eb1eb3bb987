package throttle_test

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stowage/stowage/internal/controller/kit/throttle"
)

type server func(*http.Request) *http.Response

func (s server) RoundTrip(request *http.Request) (*http.Response, error) { return s(request), nil }

func send(t *testing.T, transport http.RoundTripper, method, path string) {
	if _, err := transport.RoundTrip(httptest.NewRequest(method, path, nil)); err != nil {
		t.Error(err)
	}
}

func TestRequestsInFlightAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var arrived atomic.Int32
		answer := make(chan *http.Response)
		transport := throttle.New(3)(server(func(*http.Request) *http.Response { arrived.Add(1); return <-answer }))
		for range 5 {
			go send(t, transport, http.MethodPut, "/api/v1/persistentvolumes/v")
		}
		for _, want := range []int32{3, 4, 5, 5, 5} {
			synctest.Wait()
			if got := arrived.Load(); got != want {
				t.Errorf("%d requests have arrived, want %d", got, want)
			}
			answer <- &http.Response{StatusCode: http.StatusOK}
		}
	})
}

func TestA429HoldsBackEveryRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := throttle.New(3)(server(func(*http.Request) *http.Response {
			return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"4"}}}
		}))
		start := time.Now()
		send(t, transport, http.MethodPut, "/api/v1/persistentvolumes/a")
		send(t, transport, http.MethodPut, "/api/v1/persistentvolumes/b")
		if waited := time.Since(start); waited != 4*time.Second {
			t.Errorf("the next request waited %s", waited)
		}
	})
}

func TestEventsGiveWayToOtherWritesButNotForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		done := make(chan struct{})
		defer close(done)
		transport := throttle.New(9)(server(func(request *http.Request) *http.Response {
			if request.Method == http.MethodPut {
				<-done
			}
			return &http.Response{StatusCode: http.StatusOK}
		}))
		waits := func(method, path string) bool {
			start := time.Now()
			send(t, transport, method, path)
			return time.Since(start) > 0
		}
		if waits(http.MethodPost, "/api/v1/namespaces/a/events") {
			t.Error("an event waited on an idle connection")
		}
		for range 2 {
			go send(t, transport, http.MethodPut, "/api/v1/persistentvolumes/v")
		}
		synctest.Wait()
		if !waits(http.MethodPost, "/api/v1/namespaces/a/events") || !waits(http.MethodPatch, "/api/v1/namespaces/a/events/e") {
			t.Error("an event went ahead on a busy connection")
		}
		if waits(http.MethodPatch, "/api/v1/namespaces/events/persistentvolumeclaims/c") {
			t.Error("a claim in the namespace events was taken for an event")
		}
	})
}
