package move

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/stowage/stowage/internal/api"
)

// Verb is what a write does.
type Verb string

// The verbs. All but Create and the evictions hold only for the version of the object that was seen.
const (
	Create       Verb = "create"
	Update       Verb = "update"
	UpdateStatus Verb = "report on"
	Delete       Verb = "delete"
	Evict        Verb = "evict"
	// EvictAtOnce does not wait for a node that is lost to confirm.
	EvictAtOnce Verb = "evict at once"
	// TryEvict and TryCreate are dry runs. TryCreate passes if only the name is in the way.
	TryEvict  Verb = "try to evict"
	TryCreate Verb = "try to create"
)

// Object is an object of the API.
type Object interface {
	metav1.Object
	runtime.Object
}

// Write is one request. Seen is what an update starts from.
type Write struct {
	Verb         Verb
	Object, Seen Object
	// Spec, if set, is that of the object whose place a new one takes, in JSON. The fields that our types lack come from it.
	Spec string
}

// Step is what to do next, and why. The writes are made in order until one fails. With none, the reason says what is awaited.
type Step struct {
	Writes []Write
	Reason string
}

func wait(format string, args ...any) Step { return Step{Reason: fmt.Sprintf(format, args...)} }

func do(verb Verb, object Object, reason string) Step {
	return Step{Writes: []Write{{Verb: verb, Object: object}}, Reason: reason}
}

// remake creates, or tries to, a PV or a claim in the place of one that had a spec.
func remake(verb Verb, object Object, spec, reason string) Step {
	return Step{Writes: []Write{{Verb: verb, Object: object, Spec: spec}}, Reason: reason}
}

func update[T Object](seen T, reason string, change func(T)) Step {
	next := seen.DeepCopyObject().(T)
	change(next)
	return Step{Writes: []Write{{Verb: Update, Object: next, Seen: seen}}, Reason: reason}
}

// then puts another step's writes after this one's, and takes its reason.
func (s Step) then(next Step) Step {
	return Step{Writes: slices.Concat(s.Writes, next.Writes), Reason: next.Reason}
}

func advance(t *api.VolumeTransfer, stage api.Stage, reason string) Step {
	return update(t, reason, func(t *api.VolumeTransfer) { t.Spec.Stage = stage })
}

func undo(t *api.VolumeTransfer, stage api.Stage, cause string) Step {
	return update(t, cause, func(t *api.VolumeTransfer) { t.Spec.Stage, t.Spec.Cause = stage, cause })
}

func onPods(verb Verb, pods []corev1.Pod) (step Step) {
	for i := range pods {
		step = step.then(do(verb, &pods[i], "stopping pod "+pods[i].Name))
	}
	return step
}

func held(object Object) bool { return slices.Contains(object.GetFinalizers(), api.MoveFinalizer) }

func hold(object Object, reason string) Step {
	return update(object, reason, func(o Object) { o.SetFinalizers(append(o.GetFinalizers(), api.MoveFinalizer)) })
}

func release(object Object, reason string, others ...string) Step {
	return update(object, reason, func(o Object) { o.SetFinalizers(without(o.GetFinalizers(), append(others, api.MoveFinalizer)...)) })
}

func without(all []string, unwanted ...string) []string {
	return slices.DeleteFunc(slices.Clone(all), func(item string) bool { return slices.Contains(unwanted, item) })
}
