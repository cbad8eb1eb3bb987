package sieve_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/stowage/stowage/internal/kube/sieve"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

// rig keeps the config maps of a namespace that are marked as its own, and those that it has asked for.
type rig struct {
	*testing.T
	ns      string
	objects corev1client.ConfigMapInterface
	sieve   *sieve.Sieve[*corev1.ConfigMap]
	store   cache.Store

	asked, misses sync.Map
	// paged refuses a watch that begins with the initial events, as an older API server does.
	paged             bool
	expired, refusing atomic.Bool
	watching          atomic.Pointer[watch.Interface]
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	cluster := testcluster.Shared(t)
	r := &rig{T: t, ns: cluster.Namespace(t), store: cache.NewStore(cache.MetaNamespaceKeyFunc)}
	r.objects = cluster.Clientset.CoreV1().ConfigMaps(r.ns)
	r.sieve = sieve.New(r.keeps, func(key types.NamespacedName, err error) { r.misses.Store(key.Name, fmt.Sprint(err)) })
	return r
}

func (r *rig) keeps(object *corev1.ConfigMap) bool {
	_, asked := r.asked.Load(object.Name)
	return asked || object.Data["own"] == "true"
}

func (r *rig) ask(name string) {
	r.asked.Store(name, true)
	r.sieve.Fetch(types.NamespacedName{Namespace: r.ns, Name: name})
}

func (r *rig) ListWithContext(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	if r.refusing.Load() {
		return nil, errors.New("refused")
	}
	options.Limit = min(options.Limit, 3)
	return r.objects.List(ctx, options)
}

func (r *rig) WatchWithContext(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	if initial := options.SendInitialEvents != nil; initial && r.paged {
		return nil, apierrors.NewBadRequest("sendInitialEvents is forbidden")
	} else if !initial && r.expired.Swap(false) {
		return nil, apierrors.NewResourceExpired("too old")
	}
	events, err := r.objects.Watch(ctx, options)
	if err == nil {
		r.watching.Store(&events)
	}
	return events, err
}

// forward is a store that lets no object go back in time.
type forward struct {
	cache.Store
	t *testing.T
}

func (f forward) Update(item any) error {
	if old, has, _ := f.Get(item); has {
		was, is := old.(*corev1.ConfigMap), item.(*corev1.ConfigMap)
		if order, _ := resourceversion.CompareResourceVersion(is.ResourceVersion, was.ResourceVersion); order < 0 {
			f.t.Errorf("%s went back from version %s to %s", is.Name, was.ResourceVersion, is.ResourceVersion)
		}
	}
	return f.Store.Update(item)
}

func (r *rig) start() {
	reflector := cache.NewReflectorWithOptions(r.sieve.Over(r), &corev1.ConfigMap{}, forward{r.store, r.T},
		cache.ReflectorOptions{Backoff: &wait.Backoff{Duration: time.Millisecond}})
	var running sync.WaitGroup
	running.Go(func() { reflector.RunWithContext(r.Context()) })
	r.Cleanup(running.Wait)
}

func (r *rig) put(name string, own bool) {
	object := &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Data: map[string]string{"own": fmt.Sprint(own), "at": time.Now().String()},
	}
	_, err := r.objects.Update(r.Context(), object, metav1.UpdateOptions{})
	if apierrors.IsNotFound(err) {
		_, err = r.objects.Create(r.Context(), object, metav1.CreateOptions{})
	}
	must.Do(r, err)
}

func (r *rig) settles() {
	r.Helper()
	want := map[string]string{}
	for _, object := range must.Value(r.objects.List(r.Context(), metav1.ListOptions{})).Items {
		if r.keeps(&object) {
			want[object.Name] = object.ResourceVersion
		}
	}
	testenv.Eventually(r.T, "the store has what is kept, and no more", func() error {
		got := map[string]string{}
		for _, item := range r.store.List() {
			if object := item.(*corev1.ConfigMap); r.sieve.Has(sieve.KeyOf(object)) {
				got[object.Name] = object.ResourceVersion
			}
		}
		if !maps.Equal(got, want) || len(r.store.List()) != len(want) {
			return fmt.Errorf("it has %v of %v, want %v", got, r.store.ListKeys(), want)
		}
		return nil
	})
}

func TestTheStoreFollowsWhatIsKeptThroughFetchesAndBrokenWatches(t *testing.T) {
	for seed := range uint64(4) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			r, random := newRig(t), rand.New(rand.NewPCG(seed, 0))
			r.paged = seed%2 == 1
			const names = 40
			for i := range names {
				r.put(fmt.Sprint("map-", i), i%4 == 0)
			}
			r.start()
			for step := range 120 {
				name := fmt.Sprint("map-", random.IntN(names))
				switch choice := random.IntN(12); {
				case choice < 6:
					r.put(name, choice < 3)
				case choice < 8:
					_ = r.objects.Delete(t.Context(), name, metav1.DeleteOptions{})
				case choice < 10:
					r.ask(name)
				case r.watching.Load() != nil:
					r.expired.Store(choice == 11)
					(*r.watching.Load()).Stop()
				}
				if step%30 == 29 {
					r.settles()
				}
			}
		})
	}
}

func TestAFetchThatBringsNothingSaysWhyAndAFailedOneIsRepeated(t *testing.T) {
	r := newRig(t)
	missed := func(name, why string) {
		testenv.Eventually(t, name+" is missed", func() error {
			if got, _ := r.misses.Load(name); got != why {
				return fmt.Errorf("the cause is %v", got)
			}
			return nil
		})
	}
	r.put("foreign", false)
	r.start()
	r.ask("absent")
	missed("absent", "<nil>")

	r.refusing.Store(true)
	r.ask("foreign")
	missed("foreign", "refused")
	r.refusing.Store(false)
	r.settles()
}
