// Package contain keeps a panic over one object from stopping the work on all the others.
// controller-runtime does so for a reconciler, but not for the code that an informer calls.
package contain

import (
	"fmt"
	"log/slog"
	"runtime/debug"
)

// Panic runs work, and turns a panic into an error that it also logs, with the stack. Work must
// release what it holds with defer.
func Panic(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
			slog.Error("contained a panic", "panic", cause, "stack", string(debug.Stack()))
		}
	}()
	return work()
}
