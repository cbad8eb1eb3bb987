package controller_test

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes/scheme"
)

// spamBurst is how many events client-go sends about one object before it drops all
// but one in five minutes. A resync each second uses that up on a claim that waits.
const spamBurst = 25

// eventLog takes a controller's events in place of the API server.
type eventLog struct {
	mu sync.Mutex
	// objects has the names of the objects that got each kind of event.
	objects map[string]sets.Set[string]
	// sent counts each object's events, repeats included.
	sent map[string]int
}

func newEventLog() *eventLog {
	return &eventLog{objects: map[string]sets.Set[string]{}, sent: map[string]int{}}
}

func (l *eventLog) intercept(w http.ResponseWriter, request *http.Request) bool {
	if !strings.Contains(request.URL.Path, "/events") {
		return false
	}
	body, _ := io.ReadAll(request.Body) // A short body fails to decode.
	l.mu.Lock()
	defer l.mu.Unlock()
	var event corev1.Event
	if request.Method == http.MethodPatch {
		object, _, _ := strings.Cut(path.Base(request.URL.Path), ".")
		l.sent[object]++
	} else if _, _, err := scheme.Codecs.UniversalDeserializer().Decode(body, nil, &event); err == nil &&
		event.Namespace == metav1.NamespaceDefault && event.InvolvedObject.Kind != "Pod" {
		kind := path.Join(event.Source.Component, event.InvolvedObject.Kind, event.Type, event.Reason)
		l.objects[kind] = l.objects[kind].Union(sets.New(event.InvolvedObject.Name))
		l.sent[event.InvolvedObject.Name]++
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = io.WriteString(w, `{"apiVersion":"v1","kind":"Event"}`)
	return true
}

func (l *eventLog) kinds() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Sorted(maps.Keys(l.objects))
}

// sameKindsAs compares kinds as a whole, since the order in which kube-controller-manager
// happens to see things gives it a few events more on single objects. It may lack a kind
// only if its client had stopped sending events about every object concerned.
func (l *eventLog) sameKindsAs(theirs *eventLog) (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	theirs.mu.Lock()
	defer theirs.mu.Unlock()
	for kind, objects := range theirs.objects {
		if l.objects[kind] == nil {
			err = errors.Join(err, fmt.Errorf("only kube-controller-manager recorded %s, for %v", kind, sets.List(objects)))
		}
	}
	for kind, objects := range l.objects {
		for object := range objects {
			if theirs.objects[kind] == nil && theirs.sent[object] < spamBurst {
				err = errors.Join(err, fmt.Errorf("only Stowage recorded %s, for %s, on which the other recorded %d events",
					kind, object, theirs.sent[object]))
			}
		}
	}
	return err
}
