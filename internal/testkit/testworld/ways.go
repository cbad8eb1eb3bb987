package testworld

import (
	"net/http"
	"path"
	"strings"
	"sync"

	"k8s.io/client-go/rest"
)

// Through returns a way to the API server on which intercept sees each request first, and says
// whether it has dealt with it.
func (w *World) Through(intercept func(http.ResponseWriter, *http.Request) (answered bool)) *rest.Config {
	config := w.Proxy(w, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(out http.ResponseWriter, request *http.Request) {
			if !intercept(out, request) {
				next.ServeHTTP(out, request)
			}
		})
	})
	config.UserAgent = "stowage-controller"
	return config
}

// Writes reports whether a request writes one of this world's claims or volumes.
func (w *World) Writes(request *http.Request) bool {
	url := request.URL.Path
	return request.Method != http.MethodGet && strings.Contains(url, "/persistentvolume") && strings.Contains(url, w.ID)
}

// Lagging returns a way to the API server on which the watches of a resource can be frozen, so that
// a cache falls behind. see, if not nil, is given each request first.
func (w *World) Lagging(resource string, see func(*http.Request)) (_ *rest.Config, freeze func() (thaw func())) {
	var frozen sync.RWMutex
	config := w.Proxy(w, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(out http.ResponseWriter, request *http.Request) {
			if see != nil {
				see(request)
			}
			if path.Base(request.URL.Path) == resource && request.URL.Query().Has("watch") {
				out = freezable{out, &frozen}
			}
			next.ServeHTTP(out, request)
		})
	})
	return config, func() func() {
		frozen.Lock()
		thaw := sync.OnceFunc(frozen.Unlock)
		w.Cleanup(thaw)
		return thaw
	}
}

type freezable struct {
	http.ResponseWriter
	frozen *sync.RWMutex
}

func (f freezable) Write(data []byte) (int, error) {
	f.frozen.RLock()
	defer f.frozen.RUnlock()
	return f.ResponseWriter.Write(data)
}

func (f freezable) Unwrap() http.ResponseWriter { return f.ResponseWriter }

// Panicking returns a way to the API server that panics, in the goroutine of the caller, over the
// requests for which poisoned is true.
func (w *World) Panicking(poisoned func(*http.Request) bool) *rest.Config {
	config := rest.CopyConfig(w.Config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(request *http.Request) (*http.Response, error) {
			if poisoned(request) {
				panic("poisoned request for " + request.URL.Path)
			}
			return next.RoundTrip(request)
		})
	})
	return config
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }
