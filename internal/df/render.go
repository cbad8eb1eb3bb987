package df

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/terminal"
)

const (
	none     = "-"
	barWidth = 10
	// mostSilentNamed bounds a warning about a right that is lacking for every node.
	mostSilentNamed = 20
)

// Render writes the tables. With namespaces, each starts with that column.
func (r Report) Render(w io.Writer, namespaces bool, now time.Time) error {
	var out bytes.Buffer
	table := func(header string, rows [][]string) {
		if len(rows) == 0 {
			return
		}
		if out.Len() > 0 {
			out.WriteByte('\n')
		}
		rows = slices.Insert(rows, 0, strings.Split("NAMESPACE,"+header, ","))
		for i := 0; !namespaces && i < len(rows); i++ {
			rows[i] = rows[i][1:]
		}
		// A buffer takes every write.
		_ = terminal.Table(&out, rows[0], rows[1:])
	}
	table("PVC,SIZE,USED,FREE,USE%,INODES,NODE,POD,SNAPSHOT,BACKUP", rowsOf(r.Claims, func(c Claim) []string {
		used, free, full, inodes := none, none, r.unmeasured(c), none
		if c.Bytes.Known() {
			used, free, full = amount.Short(c.Bytes.Used), amount.Short(c.Bytes.Available), bar(c.Bytes.Percent())
		}
		if c.Inodes.Known() {
			inodes = fmt.Sprintf("%.0f%%", math.Ceil(c.Inodes.Percent()))
		}
		return []string{
			c.Namespace, c.Name, amount.Short(c.Size), used, free, full, inodes,
			several(c.Nodes), several(c.Pods), ago(c.LastSnapshot, now), ago(c.LastBackup, now),
		}
	}))
	table("RETAINED PV,SIZE,WAS PVC,NODE,KEPT", rowsOf(r.Retained, func(v Retained) []string {
		kept := "until deleted"
		if !v.KeptUntil.IsZero() {
			kept = "for " + duration.HumanDuration(max(v.KeptUntil.Sub(now), 0))
		}
		return []string{v.Namespace, v.Name, amount.Short(v.Size), v.Claim, cmp.Or(v.Node, none), kept}
	}))
	table("SNAPSHOT,SIZE,PVC,KIND,TAKEN", rowsOf(r.Snapshots, func(s Snapshot) []string {
		size, kind, taken := none, "snapshot", "not ready"
		if s.Size > 0 {
			size = amount.Short(s.Size)
		}
		if s.Backup {
			kind = "backup"
		}
		if s.Ready {
			taken = ago(s.Taken, now)
		}
		return []string{s.Namespace, s.Name, size, cmp.Or(s.Claim, none), kind, taken}
	}))
	if out.Len() == 0 {
		out.WriteString("No PVC was found.\n")
	}
	_, err := out.WriteTo(w)
	return err
}

// unmeasured says why a claim has no figures.
func (r Report) unmeasured(c Claim) string {
	switch {
	case c.Volume == "":
		return "not bound"
	case slices.Contains(r.Unreadable, "pods"):
		return none
	case len(c.Pods) == 0:
		return "not in use"
	case c.Block:
		return "raw block"
	case slices.ContainsFunc(r.Silent, func(s Silent) bool { return slices.Contains(c.Nodes, s.Node) }):
		return "no answer"
	}
	return "not measured"
}

// Warnings returns what the tables lack and why, and what is wrong with the volumes, a line each and safe to print.
func (r Report) Warnings() (lines []string) {
	add := func(format string, args ...any) { lines = append(lines, terminal.Safe(fmt.Sprintf(format, args...))) }
	for _, c := range r.Claims {
		for _, p := range c.Problems {
			add("PVC %s/%s: %s: %s", c.Namespace, c.Name, p.Reason, p.Message)
		}
	}
	for i, s := range r.Silent {
		if i == mostSilentNamed {
			add("%d more nodes gave no statistics; -o json names them", len(r.Silent)-i)
			break
		}
		add("node %s gave no statistics: %s", s.Node, s.Reason)
	}
	if len(r.Unreadable) > 0 {
		add("you may not list %s, so what they would show is left out", strings.Join(r.Unreadable, ", "))
	}
	return lines
}

// Render writes the table. The bar is the share of a pool that new volumes cannot have.
func (p Pools) Render(w io.Writer) error {
	if len(p.Pools) == 0 {
		_, err := fmt.Fprintln(w, "No driver publishes its room. One does so for its classes with volumeBindingMode: WaitForFirstConsumer.")
		return err
	}
	header := []string{"NODE", "POOL", "DRIVER", "SIZE", "PROMISED", "FREE", "TAKEN"}
	return terminal.Table(w, header, rowsOf(p.Pools, func(p Pool) []string {
		size, taken := none, none
		if p.Size > 0 {
			size, taken = amount.Short(p.Size), bar(100*float64(p.Size-p.Free)/float64(p.Size))
		}
		return []string{p.Node, p.Name, cmp.Or(p.Driver, none), size, amount.Short(p.Promised), amount.Short(p.Free), taken}
	}))
}

func rowsOf[T any](items []T, row func(T) []string) (rows [][]string) {
	for _, item := range items {
		rows = append(rows, row(item))
	}
	return rows
}

// bar rounds its number up, as df(1) does.
func bar(percent float64) string {
	filled := min(max(int(math.Round(percent/100*barWidth)), 0), barWidth)
	return fmt.Sprintf("%s%s %3.0f%%", strings.Repeat("█", filled), strings.Repeat("░", barWidth-filled), math.Ceil(percent))
}

func several(names []string) string {
	switch len(names) {
	case 0:
		return none
	case 1:
		return names[0]
	}
	return fmt.Sprintf("%s +%d", names[0], len(names)-1)
}

func ago(then, now time.Time) string {
	if then.IsZero() {
		return none
	}
	return duration.HumanDuration(max(now.Sub(then), 0)) + " ago"
}
