//go:build linux

package mounts

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOptionsSplitIntoFlagsAndData(t *testing.T) {
	for _, c := range []struct {
		list  []string
		flags uintptr
		data  string
	}{
		{[]string{"defaults", "noatime,data=journal"}, unix.MS_NOATIME, "data=journal"},
		{[]string{"noauto,x-systemd.automount", "ro, noexec"}, unix.MS_RDONLY | unix.MS_NOEXEC, ""},
		{[]string{"noatime", "relatime", "ro", "rw"}, unix.MS_RELATIME, ""},
		{[]string{`context="u:r:t:s0:c1,ro,c2",nodev`}, unix.MS_NODEV, `context="u:r:t:s0:c1,ro,c2"`},
	} {
		if o, err := Parse(c.list); err != nil || o.flags != c.flags || o.data() != c.data {
			t.Errorf("%q gave flags %#x and data %q, %v", c.list, o.flags, o.data(), err)
		}
	}
}

func TestOptionsThatReachElsewhereAreRefused(t *testing.T) {
	for _, option := range []string{
		"bind", "ro,logdev=/x", `a="b,journal_dev=1,c"`, `context="open`, "a\x00b", strings.Repeat("a", 5000),
	} {
		if _, err := Parse([]string{option}); !errors.Is(err, ErrOption) {
			t.Errorf("%.40q: %v", option, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add("rw,noatime", `context="a,b"`)
	f.Fuzz(func(t *testing.T, first, second string) {
		o, err := Parse([]string{first, second, "ro"})
		if err != nil {
			return
		}
		if !o.ReadOnly() {
			t.Error("an earlier option undid ro")
		}
		for option := range strings.SplitSeq(o.data(), ",") {
			if key, _, _ := strings.Cut(option, "="); slices.Contains(forbidden, key) {
				t.Errorf("%q reached the filesystem", option)
			}
		}
	})
}
