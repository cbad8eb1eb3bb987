package mountoptions

import "testing"

func TestTheLastOfRoAndRwDecides(t *testing.T) {
	for _, c := range []struct {
		list     []string
		readOnly bool
	}{
		{nil, false},
		{[]string{"ro"}, true},
		{[]string{"ro,noexec"}, true},
		{[]string{"noexec, ro"}, true},
		{[]string{"rw", "nodev,ro"}, true},
		{[]string{"ro", "nodev,rw"}, false},
		{[]string{"errors=remount-ro"}, false},
		{[]string{`context="a,ro,b"`}, false},
		{[]string{`ro,context="a,rw,b"`}, true},
	} {
		if got := ReadOnly(c.list); got != c.readOnly {
			t.Errorf("%q is read-only: %v", c.list, got)
		}
	}
}
