package testworld

import (
	"fmt"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// Create creates the objects, in no order.
func (w *World) Create(objects ...client.Object) {
	w.Helper()
	var group errgroup.Group
	group.SetLimit(16)
	for _, object := range objects {
		group.Go(func() error { return w.Client.Create(w.Context(), object) })
	}
	must.Do(w, group.Wait())
}

// Add changes an object, creates it and returns it.
func Add[T client.Object](w *World, object T, changes ...func(T)) T {
	w.Helper()
	for _, change := range changes {
		change(object)
	}
	w.Create(object)
	return object
}

// Reload fills an object from the API server.
func (w *World) Reload(object client.Object) error {
	return w.Client.Get(w.Context(), client.ObjectKeyFromObject(object), object)
}

// Read reloads an object that must exist, and returns it.
func Read[T client.Object](w *World, object T) T {
	w.Helper()
	must.Do(w, w.Reload(object))
	return object
}

// Edit changes the newest version of an object. It tries until the change is accepted, because
// admission reads classes from a cache, which may not have a new one yet.
func Edit[T client.Object](w *World, object T, change func(T)) {
	w.Helper()
	testenv.Eventually(w, "an edit of "+object.GetName(), func() error {
		change(Read(w, object))
		return w.Client.Update(w.Context(), object)
	})
}

// EditStatus is Edit for the status.
func EditStatus[T client.Object](w *World, object T, change func(T)) {
	w.Helper()
	testenv.Eventually(w, "an edit of the status of "+object.GetName(), func() error {
		change(Read(w, object))
		return w.Client.Status().Update(w.Context(), object)
	})
}

// Patch applies a JSON merge patch.
func (w *World) Patch(object client.Object, patch string) {
	w.Helper()
	must.Do(w, w.Client.Patch(w.Context(), object, client.RawPatch(types.MergePatchType, []byte(patch))))
}

// Delete deletes an object with no grace period.
func (w *World) Delete(object client.Object) {
	w.Helper()
	must.Do(w, w.Client.Delete(w.Context(), object, client.GracePeriodSeconds(0)))
}

// Until waits for a condition on an object, which it keeps fresh.
func (w *World) Until(object client.Object, what string, holds func() bool) {
	w.Helper()
	testenv.Eventually(w, what, func() error {
		if err := w.Reload(object); err != nil || holds() {
			return err
		}
		object.SetManagedFields(nil)
		return fmt.Errorf("it is %v", object)
	})
}

// Exists waits until there is an object of that name.
func (w *World) Exists(object client.Object) {
	w.Helper()
	testenv.Eventually(w, object.GetName()+" to exist", func() error { return w.Reload(object) })
}

// InPhase waits until a claim or a volume has a phase.
func (w *World) InPhase(object client.Object, phase string) {
	w.Helper()
	w.Until(object, object.GetName()+" to be "+phase, func() bool {
		if claim, ok := object.(*corev1.PersistentVolumeClaim); ok {
			return string(claim.Status.Phase) == phase
		}
		return string(object.(*corev1.PersistentVolume).Status.Phase) == phase
	})
}

// Absent returns an error while an object exists.
func (w *World) Absent(object client.Object) error {
	switch err := w.Reload(object); {
	case err == nil:
		return fmt.Errorf("%s is still there, with the finalizers %q", object.GetName(), object.GetFinalizers())
	case apierrors.IsNotFound(err):
		return nil
	default:
		return err
	}
}

// Gone waits until an object no longer exists.
func (w *World) Gone(object client.Object) {
	w.Helper()
	testenv.Eventually(w, object.GetName()+" to go", func() error { return w.Absent(object) })
}

// Told waits for an event about an object whose message holds the text.
func (w *World) Told(object client.Object, reason, text string) {
	w.Helper()
	testenv.Eventually(w, "an event about "+object.GetName(), func() error { return w.FindEvent(w.Context(), object, reason, text) })
}

// AtLeast is for waiting on a count.
func AtLeast[T int | int32](got, want T) error {
	if got < want {
		return fmt.Errorf("%d of %d", got, want)
	}
	return nil
}
