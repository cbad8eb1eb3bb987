package world

import (
	"strings"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
)

// speller remembers guesses, and stops making them after maxGuesses: each one
// looks at every object of a kind, and thousands of bad names are no slip.
type speller map[input.Ref]string

const (
	maxGuesses = 50
	digits     = "0123456789"
)

func (s speller) Guess(wrong input.Ref, candidates func() []string) string {
	if _, known := s[wrong]; !known && len(s) < maxGuesses {
		// data-1 is no slip for data-0, and holds other data; but gp3 may well do for gp2.
		s[wrong] = prose.Closest(wrong.Name, pick.All(candidates(), func(name string) bool {
			return wrong.Kind == input.KindClass || strings.TrimRight(name, digits) != strings.TrimRight(wrong.Name, digits)
		}))
	}
	return s[wrong]
}
