package cli

import (
	"strings"
	"testing"
	"time"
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

func TestTheRateIsThatOfTheLastSeconds(t *testing.T) {
	var meter rateMeter
	for _, c := range []struct {
		second, mebibytes int64
		want              string
	}{
		{0, 0, ""}, {2, 20, ", 10 MiB/s, 18s left"}, {3, 20, ", 10 MiB/s, 18s left"}, {20, 20, ""},
		{21, 100, ""}, {23, 140, ", 20 MiB/s, 3s left"}, {24, 10, ""}, {25, 200, ""},
	} {
		if got := meter.phrase(time.Unix(c.second, 0), c.mebibytes<<20, 200<<20); got != c.want {
			t.Errorf("at %d s with %d MiB the phrase is %q, want %q", c.second, c.mebibytes, got, c.want)
		}
	}
}
