package contain

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	toolscache "k8s.io/client-go/tools/cache"
	cachetesting "k8s.io/client-go/tools/cache/testing"

	"github.com/stowage/stowage/internal/testkit/must"
)

func TestAnInformerOutlivesAnObjectOverWhichEverythingPanics(t *testing.T) {
	nameOf := func(object any) string {
		name := object.(*corev1.Pod).Name
		if name == "poison" {
			panic("poison")
		}
		return name
	}
	source := cachetesting.NewFakeControllerSource()
	defer source.Shutdown()
	pods := NewInformer(source, &corev1.Pod{}, 0, nil)
	must.Do(t, pods.SetTransform(func(object any) (any, error) {
		nameOf(object)
		return object, nil
	}))
	must.Do(t, pods.AddIndexers(toolscache.Indexers{"name": func(object any) ([]string, error) { return []string{nameOf(object)}, nil }}))
	seen := make(chan string, 16)
	see := func(object any) { seen <- nameOf(object) }
	handler := toolscache.ResourceEventHandlerFuncs{AddFunc: see, UpdateFunc: func(_, after any) { see(after) }, DeleteFunc: see}
	must.Get(pods.AddEventHandler(handler))(t)
	must.Get(pods.AddEventHandlerWithResyncPeriod(handler, 0))(t)
	must.Get(pods.AddEventHandlerWithOptions(handler, toolscache.HandlerOptions{}))(t)
	go pods.RunWithContext(t.Context())

	pod := func(name string) *corev1.Pod { return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}} }
	awaitHandlers := func(name string) {
		source.Add(pod(name))
		for range 3 {
			if got := <-seen; got != name {
				t.Fatalf("a handler saw %s, want %s", got, name)
			}
		}
	}
	source.Add(pod("poison"))
	awaitHandlers("a")
	source.Modify(pod("poison"))
	awaitHandlers("b")
	if _, cached, _ := pods.GetStore().GetByKey("poison"); !cached {
		t.Error("the object is not in the cache, where it would protect its claims")
	}
	source.Delete(pod("poison"))
	awaitHandlers("c")
	if names := slices.Sorted(slices.Values(pods.GetIndexer().ListIndexFuncValues("name"))); !slices.Equal(names, []string{"a", "b", "c"}) {
		t.Errorf("the index has %q", names)
	}
}
