//go:build linux || darwin

package directory

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func addFiles(t *testing.T, dir string, count int) {
	t.Helper()
	for range count {
		must.Do(t, must.Get(os.CreateTemp(dir, ""))(t).Close())
	}
}

func TestASmallTreeIsAlwaysWalkedAndALargeOneRests(t *testing.T) {
	m, dir := newMeter(), t.TempDir()
	m.patience = time.Hour
	wantFiles := func(want int64) {
		t.Helper()
		if size := must.Get(m.size(dir))(t); size.Files != want {
			t.Fatalf("counted %d files, want %d", size.Files, want)
		}
	}
	wantFiles(1)
	addFiles(t, dir, fewFiles)
	began := time.Now()
	wantFiles(1 + fewFiles)
	// No machine looks at a file in under 100 ns.
	if rest := m.readings[dir].due.Sub(began); rest < restFactor*fewFiles*100*time.Nanosecond {
		t.Errorf("it rests for %v", rest)
	}
	m.readings[dir].due = time.Now().Add(time.Hour)
	addFiles(t, dir, 1)
	wantFiles(1 + fewFiles)
	m.forget(dir)
	wantFiles(2 + fewFiles)
}

func TestAWalkThatOutlastsItsCallerEndsInTheBackground(t *testing.T) {
	m, dir := newMeter(), t.TempDir()
	m.patience = 0
	addFiles(t, dir, 10)
	if size := must.Get(m.size(dir))(t); size.Files > 1 {
		t.Fatalf("the caller waited for %d files", size.Files)
	}
	testenv.Eventually(t, "the whole tree is counted", func() error {
		if size, err := m.size(dir); err != nil || size.Files != 11 {
			return fmt.Errorf("%+v, %w", size, err)
		}
		return nil
	})
	m.forget(dir)
}
