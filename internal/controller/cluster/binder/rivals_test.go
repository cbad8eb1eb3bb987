package binder_test

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(line)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func TestItWarnsOfAnotherBinder(t *testing.T) {
	w := testworld.New(t)
	var logged logBuffer
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&logged, nil)))
	w.RunController(w.Config, controller.Options{})
	w.BindPair("alone")
	const warning = "another binder"
	if strings.Contains(logged.String(), warning) {
		t.Fatalf("it warns of itself:\n%s", logged.String())
	}
	startKubeBinder(w, w.Config)
	n := 0
	testenv.Eventually(t, "the warning", func() error {
		if strings.Contains(logged.String(), warning) {
			return nil
		}
		n++
		volume := w.NewVolume(fmt.Sprint(n))
		volume.Spec.ClaimRef = &corev1.ObjectReference{Namespace: w.ID, Name: "later"}
		w.Create(volume)
		return errors.New("none yet")
	})
}
