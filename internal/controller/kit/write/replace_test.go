package write

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestCompiledForIsTheReleaseInGoMod(t *testing.T) {
	module, err := os.ReadFile("../../../../go.mod")
	if err != nil {
		t.Fatal(err)
	}
	if line := fmt.Sprintf("\tk8s.io/api v0.%d.", compiledFor.Minor()); !strings.Contains(string(module), line) {
		t.Errorf("go.mod has no %q: update compiledFor", line)
	}
}

func TestWholeObjectsAreSentOnlyToAnOlderServer(t *testing.T) {
	at := func(offset int) string { return fmt.Sprintf("v1.%d.2-eks-1a2b", int(compiledFor.Minor())+offset) }
	for version, want := range map[string]bool{
		at(-1): true, at(0): false, at(1): false, "v2.0.0": false, "v0.0.0-master": false, "": false,
	} {
		if got := olderThanOurTypes(version); got != want {
			t.Errorf("%q: got %t", version, got)
		}
	}
}
