//go:build linux

package setup

import (
	"path/filepath"
	"strings"
	"testing"
)

func FuzzAHostPathStaysUnderWhatIsAllowed(f *testing.F) {
	for _, seed := range []string{"/srv", "/srv/a/b", "/srv2", "/srv/../etc", "srv/a", "/data/deep//x/.."} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, path string) {
		clean := filepath.Clean(path)
		inside := strings.HasPrefix(clean+"/", "/srv/") || strings.HasPrefix(clean+"/", "/data/deep/")
		found, err := Allowed{"/srv/a", "/srv", "/data/deep/"}.locate(path)
		if inside != (err == nil) || inside && filepath.Join(found.top, found.name) != clean {
			t.Errorf("%q is located at %+v, %v", path, found, err)
		}
	})
}
