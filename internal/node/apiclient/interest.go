package apiclient

import (
	"context"
	"sync"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/kube/sieve"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// subject is something that a pod's volumes depend on.
type subject struct{ resource, namespace, name string }

// topic is a subject that at least one pod depends on.
type topic struct {
	pods map[types.UID]bool
	// A subject that no standing watch covers has one of these, fed until stop is called.
	secret    *mirror[*corev1.Secret]
	configMap *mirror[*corev1.ConfigMap]
	token     *token
	stop      func()
}

// interest wakes exactly the pods that read an object when they were last looked at.
type interest struct {
	wake func(types.UID)

	mu     sync.Mutex
	topics map[subject]*topic
	ofPod  map[types.UID]map[subject]bool
}

// announce makes a mirror publish its changes.
func announce[T object](in *interest, m *mirror[T], resource string) {
	m.resource = resource
	m.changed = func(before, after T) {
		var none T
		if after == none {
			after = before
		}
		in.publish(subject{resource, after.GetNamespace(), after.GetName()})
	}
	m.loaded = func(bool) {
		in.mu.Lock()
		defer in.mu.Unlock()
		for s, t := range in.topics {
			if s.resource == resource {
				in.wakeAll(t)
			}
		}
	}
}

// narrow makes a mirror hold only the objects that own accepts, and those that a pod depends on.
func narrow[T object](in *interest, m *mirror[T], own func(T) bool) {
	m.sought = map[types.NamespacedName]error{}
	m.sieve = sieve.New(
		func(o T) bool { return own(o) || in.has(subject{m.resource, o.GetNamespace(), o.GetName()}) },
		func(key types.NamespacedName, err error) {
			m.missed(key, err)
			in.publish(subject{m.resource, key.Namespace, key.Name})
		})
}

func (in *interest) has(s subject) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.topics[s] != nil
}

func (in *interest) publish(s subject) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if t := in.topics[s]; t != nil {
		in.wakeAll(t)
	}
}

func (in *interest) wakeAll(t *topic) {
	for uid := range t.pods {
		in.wake(uid)
	}
}

// Observe calls read with the cluster's objects. The pod is then woken by changes to those that it read,
// and to no others.
func (c *Client) Observe(uid types.UID, read func(podvolumes.Objects)) {
	v := view{c, uid, map[subject]bool{}}
	defer c.interest.keepOnly(uid, v.read)
	read(v)
}

// keepOnly ends a pod's interest in all but the given subjects.
func (in *interest) keepOnly(uid types.UID, read map[subject]bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for s := range in.ofPod[uid] {
		if read[s] {
			continue
		}
		t := in.topics[s]
		delete(t.pods, uid)
		if len(t.pods) == 0 {
			delete(in.topics, s)
			t.stop()
		}
	}
	in.ofPod[uid] = read
	if len(read) == 0 {
		delete(in.ofPod, uid)
	}
}

// view implements podvolumes.Objects. It subscribes before it reads, so no change falls between.
type view struct {
	c    *Client
	pod  types.UID
	read map[subject]bool
}

// subscribe calls start for a subject that no pod depended on.
func (v view) subscribe(s subject, start func(*topic)) *topic {
	in := &v.c.interest
	in.mu.Lock()
	defer in.mu.Unlock()
	t := in.topics[s]
	if t == nil {
		t = &topic{pods: map[types.UID]bool{}}
		in.topics[s] = t
		start(t)
	}
	t.pods[v.pod], v.read[s] = true, true
	return t
}

// feed runs until no pod depends on the topic.
func (v view) feed(t *topic, run func(context.Context)) {
	ctx, stop := context.WithCancel(v.c.ctx)
	t.stop = stop
	v.c.running.Go(func() { run(ctx) })
}

func lookUp[T object](v view, m *mirror[T], namespace, name string) (T, error) {
	key := types.NamespacedName{Namespace: namespace, Name: name}
	v.subscribe(subject{m.resource, namespace, name}, func(t *topic) { t.stop = func() { m.forget(key) } })
	return m.seek(key)
}

// lookUpAlone watches one object by its name, which is all that a node may do with a secret.
func lookUpAlone[T object](v view, s subject, field func(*topic) **mirror[T]) (T, error) {
	t := v.subscribe(s, func(t *topic) {
		m := &mirror[T]{
			resource: s.resource,
			changed:  func(T, T) { v.c.interest.publish(s) },
			loaded:   func(bool) { v.c.interest.publish(s) },
		}
		*field(t) = m
		v.feed(t, func(ctx context.Context) { m.run(ctx, v.c.api.CoreV1().RESTClient(), s.namespace, byName(s.name)) })
	})
	return (*field(t)).get(s.namespace, s.name)
}

func (v view) Node() (*corev1.Node, error) { return lookUp(v, &v.c.nodes, "", v.c.node.Name) }

func (v view) Claim(namespace, name string) (*corev1.PersistentVolumeClaim, error) {
	return lookUp(v, &v.c.claims, namespace, name)
}

func (v view) Volume(name string) (*corev1.PersistentVolume, error) {
	return lookUp(v, &v.c.volumes, "", name)
}

func (v view) Driver(name string) (*storagev1.CSIDriver, error) {
	return lookUp(v, &v.c.drivers, "", name)
}

func (v view) Attachment(name string) (*storagev1.VolumeAttachment, error) {
	return lookUp(v, &v.c.attachments, "", name)
}

func (v view) ConfigMap(namespace, name string) (*corev1.ConfigMap, error) {
	return lookUpAlone(v, subject{"configmaps", namespace, name}, func(t *topic) **mirror[*corev1.ConfigMap] { return &t.configMap })
}

func (v view) Secret(namespace, name string) (*corev1.Secret, error) {
	return lookUpAlone(v, subject{"secrets", namespace, name}, func(t *topic) **mirror[*corev1.Secret] { return &t.secret })
}
