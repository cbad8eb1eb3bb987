package explain

import (
	"testing"

	"github.com/stowage/stowage/internal/explain/input"
)

func FuzzATargetReadsBackAsItIsPrinted(f *testing.F) {
	for _, text := range []string{"pvc/data", "PersistentVolume/a", "statefulsets.apps/db", "vs/-x", "pod/a/b", "pod/", "data"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		target, err := input.ParseTarget(text)
		if err != nil {
			return
		}
		if again, err := input.ParseTarget(target.String()); err != nil || again != target || target.Name == "" {
			t.Errorf("%q gives %+v, which reads back as %+v (error %v)", text, target, again, err)
		}
	})
}
