package explain

import (
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// closest returns the candidate that name is most likely a slip for, or "".
func closest(name string, candidates []string) (best string) {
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

func didYouMean(name string, candidates []string) string {
	if meant := closest(name, candidates); meant != "" {
		return "; did you mean " + meant + "?"
	}
	return ""
}

// speller remembers guesses, and stops making them after maxGuesses: each one
// looks at every object of a kind, and thousands of bad names are no slip.
type speller map[Ref]string

const (
	maxGuesses = 50
	digits     = "0123456789"
)

func (s speller) guess(wrong Ref, candidates func() []string) string {
	if _, known := s[wrong]; !known && len(s) < maxGuesses {
		// data-1 is no slip for data-0, and holds other data; but gp3 may well do for gp2.
		s[wrong] = closest(wrong.Name, filter(candidates(), func(name string) bool {
			return wrong.Kind == kindClass || strings.TrimRight(name, digits) != strings.TrimRight(wrong.Name, digits)
		}))
	}
	return s[wrong]
}

// listOf writes "pod a" or "pods a, b and c", cut short if there are many.
func listOf(noun string, names []string) string {
	const most = 5
	names = slices.Sorted(slices.Values(names))
	switch {
	case len(names) == 1:
		return noun + " " + names[0]
	case len(names) > most:
		names = append(names[:most-1], fmt.Sprintf("%d more", len(names)-most+1))
	}
	return noun + "s " + strings.Join(names[:len(names)-1], ", ") + " and " + names[len(names)-1]
}

func namesOf[T metav1.Object](objects []T) (names []string) {
	for _, object := range objects {
		names = append(names, object.GetName())
	}
	return names
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
