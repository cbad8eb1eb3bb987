package cli

import (
	"strings"
	"testing"
)

func TestProgressIsABarOnATerminalAndLinesElsewhere(t *testing.T) {
	for width, want := range map[int]string{
		0: "Copied 50%, 512 B of 1.0 KiB\nCopied 100%, 1.0 KiB of 1.0 KiB\ndone\\x1b\n",
		40: "\r[          ] 0%, 1 B of 1.0 KiB        \r[=====     ] 50%, 512 B of 1.0 KiB     " +
			"\r[=====     ] 51%, 530 B of 1.0 KiB     \r[==========] 100%, 1.0 KiB of 1.0 KiB  \ndone\\x1b\n",
	} {
		var out strings.Builder
		bar := &progressBar{out: &out, width: width}
		bar.Progress(0, 0)
		for _, done := range []int64{1, 512, 512, 530, 2000} {
			bar.Progress(done, 1024)
		}
		bar.Say("done\x1b")
		if out.String() != want {
			t.Errorf("at width %d it printed %q, want %q", width, out.String(), want)
		}
	}
}
