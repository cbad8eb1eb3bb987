package report

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/terminal"
)

// Style is how a report is drawn. The zero value suits a pipe or a log.
type Style struct {
	Color bool
	// Width is where prose wraps; zero is never. Commands are not wrapped, so
	// that they can be copied.
	Width int
}

// Of the findings of one cause, so many are drawn in full, and so many more by name.
const (
	drawnInFull = 3
	drawnByName = 20
)

const drawnGaps = 8

type color string

const (
	plain  color = ""
	bold   color = "1"
	faint  color = "2"
	red    color = "1;31"
	green  color = "32"
	yellow color = "33"
	cyan   color = "36"
)

type page struct {
	strings.Builder
	Style
}

// Render writes the report for a person to read.
func (r *Report) Render(w io.Writer, style Style) error {
	p := &page{Style: style}
	for rest := r.Findings; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n].Cause == rest[0].Cause {
			n++
		}
		p.group(rest[:n])
		rest = rest[n:]
	}
	for _, chain := range r.Healthy {
		p.chain(chain)
	}
	p.unseen(r.Unseen)
	p.unchecked(r.Unchecked)
	p.verdict(r)
	_, err := io.WriteString(w, p.String())
	return err
}

// paint is the one way by which text gets onto the page.
func (p *page) paint(c color, text string) string {
	text = terminal.Safe(text)
	if p.Color && c != plain {
		return "\x1b[" + string(c) + "m" + text + "\x1b[0m"
	}
	return text
}

func (p *page) line(parts ...string) {
	p.WriteString(strings.TrimRight(strings.Join(parts, ""), " ") + "\n")
}

// prose writes text after a label, with later lines under its first word.
func (p *page) prose(indent string, labelColor color, label string, c color, text string) {
	margin := len(indent) + utf8.RuneCountInString(label)
	lead, line := indent+p.paint(labelColor, label), ""
	for _, word := range strings.Fields(text) {
		if p.Width > 0 && line != "" && margin+utf8.RuneCountInString(line+" "+word) >= p.Width {
			p.line(lead, p.paint(c, line))
			lead, line = strings.Repeat(" ", margin), ""
		}
		line = strings.TrimPrefix(line+" "+word, " ")
	}
	p.line(lead, p.paint(c, line))
}

func (p *page) group(findings []*Finding) {
	cause := findings[0].Cause
	tag := string(cause)
	if len(findings) > 1 {
		tag += ", " + prose.Count(len(findings), "object")
	}
	p.line(p.paint(red, "✗ "+Titles[cause]), " ", p.paint(faint, "("+tag+")"))
	p.line()
	for _, finding := range findings[:min(len(findings), drawnInFull)] {
		p.finding(finding)
	}
	if len(findings) <= drawnInFull {
		return
	}
	rest := findings[drawnInFull:]
	p.line("  ", p.paint(bold, "Also:"))
	for _, finding := range rest[:min(len(rest), drawnByName)] {
		p.line("    ", p.paint(plain, finding.Object.String()), p.paint(faint, within(finding.Object)))
	}
	if len(rest) > drawnByName {
		p.line("    ", p.paint(faint, fmt.Sprintf("and %d more; -o json has them all", len(rest)-drawnByName)))
	}
	p.line()
}

func within(object input.Ref) string {
	if object.Namespace == "" {
		return ""
	}
	return " in " + object.Namespace
}

func (p *page) finding(f *Finding) {
	p.line("  ", p.paint(bold, f.Object.String()), p.paint(faint, within(f.Object)))
	p.prose("  ", plain, "", plain, prose.Sentence(f.Message))
	if len(f.Waiting) > 1 {
		p.prose("  ", plain, "", plain, prose.Sentence(prose.List("pod", f.Waiting)+" wait for it"))
	}
	p.line()
	p.chain(f.Chain)
	if len(f.Nearest) > 0 {
		p.line("  ", p.paint(bold, "Nearest volumes:"))
		for _, near := range f.Nearest {
			p.prose("    ", plain, near.Volume+" ", plain, strings.Join(near.Lacks, "; it "))
		}
		p.line()
	}
	for i, fix := range f.Fixes {
		label := "Fix: "
		if i > 0 {
			label = "Or:  "
		}
		p.prose("  ", green, label, plain, prose.Sentence(fix.Description))
		if fix.Warning != "" {
			p.prose("       ", yellow, "Warning: ", yellow, fix.Warning)
		}
		for command := range strings.Lines(fix.Command) {
			p.line("       ", p.paint(cyan, strings.TrimSuffix(command, "\n")))
		}
	}
	p.line()
}

func (p *page) chain(chain Chain) {
	names, width := make([]string, len(chain)), 0
	for i, link := range chain {
		names[i] = cmp.Or(terminal.Safe(link.Name), "-")
		if link.Role == RoleAttachment && len(names[i]) > 20 {
			names[i] = fmt.Sprintf("%.16s…", names[i]) // The rest is a digest.
		}
		width = max(width, utf8.RuneCountInString(names[i]))
	}
	for i, link := range chain {
		mark, arrow, c := "  ", "→ ", plain
		if i == 0 {
			arrow = "  "
		}
		if link.Broken {
			mark, c = "✗ ", red
		} else if link.Name == "" {
			c = faint
		}
		p.line("  ", p.paint(c, fmt.Sprintf("%s%s%-11s  %-*s  %s", mark, arrow, link.Role, width, names[i], link.State)))
	}
	p.line()
}

func (p *page) unseen(all []Unseen) {
	var forbidden, absent []string
	for _, unseen := range all {
		if unseen.Reason == input.NotInInput {
			absent = append(absent, unseen.Resource)
		} else {
			forbidden = append(forbidden, unseen.Resource)
		}
	}
	if len(forbidden) > 0 {
		p.prose("", yellow, "Could not see: ", plain,
			strings.Join(forbidden, ", ")+". Listing them is forbidden, so causes that lie there are missed.")
	}
	if len(absent) > 0 {
		p.prose("", yellow, "Not in the input: ", plain,
			strings.Join(absent, ", ")+". If the cluster has any, add them for a surer answer.")
	}
}

func (p *page) unchecked(all []Unchecked) {
	for _, gap := range all[:min(len(all), drawnGaps)] {
		var names []string
		for _, object := range gap.Objects {
			names = append(names, object.String())
		}
		p.prose("", yellow, "Not checked: ", plain, fmt.Sprintf("%s %s: %s.", gap.Check, prose.Join(names), gap.Reason))
	}
	if len(all) > drawnGaps {
		p.prose("", yellow, "Not checked: ", plain, fmt.Sprintf("%d more; -o json has them all.", len(all)-drawnGaps))
	}
}

func (p *page) verdict(r *Report) {
	checked := ""
	if !r.Targeted {
		checked = fmt.Sprintf(" among %s, %s and %s with volumes",
			prose.Count(r.Checked.Claims, "claim"), prose.Count(r.Checked.Volumes, "volume"), prose.Count(r.Checked.Pods, "pod"))
	}
	if r.Namespace != "" {
		checked += " in namespace " + r.Namespace
	}
	switch {
	case len(r.Findings) == 0 && len(r.Unseen)+len(r.Unchecked) > 0:
		p.line(p.paint(yellow, "? No storage is stuck"+checked+", as far as could be checked."))
	case len(r.Findings) == 0:
		p.line(p.paint(green, "✓ No storage is stuck"+checked+"."))
	case !r.Targeted:
		p.line(p.paint(bold, prose.Count(len(r.Findings), "finding")+checked+"."))
	}
}
