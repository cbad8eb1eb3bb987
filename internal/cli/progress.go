package cli

import (
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/stowage/stowage/internal/terminal"
)

// progressBar redraws one line on a terminal, and elsewhere prints a line for each tenth.
type progressBar struct {
	out io.Writer
	// width is zero unless out is a terminal.
	width int
	// rate, if set, adds the speed and the time left.
	rate  *rateMeter
	last  string
	tenth int64
	open  bool
}

func (p *progressBar) Say(line string) {
	p.endLine()
	_, _ = fmt.Fprintln(p.out, terminal.Safe(line))
}

func (p *progressBar) Progress(done, total int64) {
	if total <= 0 {
		return
	}
	done = min(max(done, 0), total)
	percent := int64(float64(done) / float64(total) * 100)
	text := fmt.Sprintf("%d%%, %s of %s", percent, humanize.IBytes(uint64(done)), humanize.IBytes(uint64(total)))
	longestText := len("100%, 1023 MiB of 1023 MiB")
	if p.rate != nil {
		text += p.rate.phrase(time.Now(), done, total)
		longestText += len(", 1023 MiB/s, 10h59m59s left")
	}
	switch {
	case text == p.last:
	case p.width > 0:
		cells := min(max(p.width-longestText-4, 0), 40)
		filled := cells * int(percent) / 100
		_, _ = fmt.Fprintf(p.out, "\r[%-*s] %-*s", cells, strings.Repeat("=", filled), longestText, text)
		p.open = true
	case percent/10 > p.tenth:
		p.tenth = percent / 10
		p.Say("Copied " + text)
	}
	p.last = text
}

func (p *progressBar) endLine() {
	if p.open {
		_, _ = fmt.Fprintln(p.out)
	}
	p.open = false
}

// rateMeter measures a copy's speed over its last seconds.
type rateMeter struct{ samples []rateSample }

type rateSample struct {
	at   time.Time
	done int64
}

// phrase is empty while there is nothing to go by, or nothing left.
func (m *rateMeter) phrase(now time.Time, done, total int64) string {
	const window = 10 * time.Second
	// Only a change is a sample, since the nodes report less often than they are asked.
	if len(m.samples) == 0 || m.samples[len(m.samples)-1].done != done {
		m.samples = append(m.samples, rateSample{now, done})
	}
	for len(m.samples) > 1 && (now.Sub(m.samples[0].at) > window || m.samples[0].done > done) {
		m.samples = m.samples[1:]
	}
	first, last := m.samples[0], m.samples[len(m.samples)-1]
	if done == total || last.done <= first.done || !last.at.After(first.at) {
		return ""
	}
	rate := float64(last.done-first.done) / last.at.Sub(first.at).Seconds()
	left := time.Duration(min(float64(total-done)/rate, 1e9)) * time.Second
	return fmt.Sprintf(", %s/s, %s left", humanize.IBytes(uint64(rate)), left)
}
