//go:build linux

package loop

import (
	"strings"
	"testing"
)

func FuzzParseNote(f *testing.F) {
	for _, seed := range []string{"boot:1024", "boot:0", "boot:-1", "other:2000", "2000", "boot:99999999999999999999"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, note string) {
		if index, ok := parseNote(note, "boot"); ok && (index < firstIndex || !strings.HasPrefix(note, "boot:")) {
			t.Errorf("it names device %d, which is not ours to remove", index)
		}
	})
}
