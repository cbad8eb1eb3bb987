// Package prose puts names and numbers into sentences, and guesses what a misspelt name meant.
package prose

import (
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	corev1 "k8s.io/api/core/v1"
)

// Sentence gives text a capital and a full stop.
func Sentence(text string) string {
	text = strings.TrimSpace(text)
	if text == "" {
		return text
	}
	head, size := utf8.DecodeRuneInString(text)
	if !strings.ContainsAny(text[len(text)-1:], ".?") {
		text += "."
	}
	return string(unicode.ToUpper(head)) + text[size:]
}

// Closest returns the candidate that name is most likely a slip for, or "".
func Closest(name string, candidates []string) (best string) {
	limit := min(1+len(name)/5, 3)
	for _, candidate := range candidates {
		if candidate == name || candidate == "" || len(candidate) > 253 || max(len(candidate)-len(name), len(name)-len(candidate)) > limit {
			continue
		}
		d := distance(strings.ToLower(name), strings.ToLower(candidate))
		if d < limit || d == limit && (best == "" || candidate < best) {
			best, limit = candidate, d
		}
	}
	return best
}

// distance counts insertions, deletions, replacements and swaps of neighbours.
func distance(a, b string) int {
	older, old, row := make([]int, len(b)+1), make([]int, len(b)+1), make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := 1; i <= len(a); i++ {
		older, old, row = old, row, older
		row[0] = i
		for j := 1; j <= len(b); j++ {
			replace := old[j-1]
			if a[i-1] != b[j-1] {
				replace++
			}
			row[j] = min(replace, old[j]+1, row[j-1]+1)
			if i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1] {
				row[j] = min(row[j], older[j-2]+1)
			}
		}
	}
	return row[len(b)]
}

// DidYouMean returns a clause with the closest candidate, or "".
func DidYouMean(name string, candidates []string) string {
	if meant := Closest(name, candidates); meant != "" {
		return "; did you mean " + meant + "?"
	}
	return ""
}

// Count writes "1 pod" or "2 pods".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// List writes "pod a" or "pods a, b and c".
func List(noun string, names []string) string {
	if len(names) != 1 {
		noun += "s"
	}
	return noun + " " + Join(slices.Sorted(slices.Values(names)))
}

// Join writes "a, b and c", cut short if there are many.
func Join(names []string) string {
	const most = 5
	switch {
	case len(names) < 2:
		return strings.Join(names, "")
	case len(names) > most:
		names = append(slices.Clone(names[:most-1]), fmt.Sprintf("%d more", len(names)-most+1))
	}
	return strings.Join(names[:len(names)-1], ", ") + " and " + names[len(names)-1]
}

// Time writes an instant the same way on every machine.
func Time(t time.Time) string { return t.UTC().Format(time.RFC3339) }

// Since is a clause for a time, or "" for the zero time.
func Since(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return " (since " + Time(t) + ")"
}

// Event quotes an event. whose is "the pod's", or the like.
func Event(whose string, event *corev1.Event) string {
	return fmt.Sprintf("%s last %s event says: %s", whose, event.Reason, event.Message)
}
