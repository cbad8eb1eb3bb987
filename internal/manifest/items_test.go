package manifest

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// listLines returns a List of several batches, as kubectl writes it.
func listLines() []string {
	text := "apiVersion: v1\nitems:\n"
	for i := range 12 {
		text += fmt.Sprintf("- apiVersion: v1\n  data:\n    long: %s\n    script: |+\n      - a\n      # b\n\n"+
			"    quoted: 'one\n      two'\n  kind: ConfigMap\n  metadata:\n    name: c%d\n", strings.Repeat("x", batchSize/3), i)
	}
	return strings.SplitAfter(text+"kind: List\nmetadata:\n  resourceVersion: \"\"\n", "\n")
}

func TestTheItemsOfAListAreParsedApart(t *testing.T) {
	list := strings.Join(listLines(), "")
	head, entries, _ := strings.Cut(strings.Replace(list, "\nkind: List\nmetadata:\n  resourceVersion: \"\"\n", "", 1), "items:")
	for name, text := range map[string]string{
		"kubectl's": list,
		"CRLF":      strings.ReplaceAll(list, "\n", "\r\n"),
		"two":       list + "--- # more\n" + list,
		"indented":  head + "kind: List\nitems:\n# first\n" + strings.ReplaceAll(entries, "\n", "\n  "),
	} {
		if rest, _ := liftItems([]byte(text)); len(rest) > len(text)/3 {
			t.Errorf("%s: %d of %d bytes are left to parse at once", name, len(rest), len(text))
		}
		wantSameAsAtOnce(t, name, text)
	}
}

func wantSameAsAtOnce(t *testing.T, name, text string) (failed bool) {
	t.Helper()
	want, wantErr := parseYAML([]byte(text), []byte(text), nil)
	got, err := splitYAML([]byte(text))
	if fmt.Sprint(err) != fmt.Sprint(wantErr) || !cmp.Equal(want, got, cmp.Comparer(func(a, b document) bool {
		return a.line == b.line && slices.Equal(a.json, b.json)
	})) {
		t.Errorf("%s: got %d documents and the error %v, which differ from %d and %v", name, len(got), err, len(want), wantErr)
	}
	return err != nil
}

func TestParsingItemsApartChangesNoResultAndNoError(t *testing.T) {
	slips := []string{
		"- a\n", "-\n", "---\n", "...\n", "items:\n", "a: \"open\n", "  a: 'open\n", "  a: [open,\n", "shut\"\n", "shut'\n",
		"  a: &anchor b\n", "  b: *anchor\n", "  kind: Twice\n", " a: b\n", "# note\n", "a: |\n", "  a: .nan\n", "\r- a\n", "  a: \u2028\n",
		"  <<: {a: b}\n", "? a\n", "kind: Other\n", "]\n", "\tb: c\n",
	}
	random, outcomes := rand.New(rand.NewPCG(1, 1)), map[bool]int{}
	for range 250 {
		lines, name := listLines(), ""
		for range 1 + random.IntN(2) {
			// The lines that begin a List or a batch matter most.
			at := []int{random.IntN(len(lines)), random.IntN(3), 1 + 36*random.IntN(5) + random.IntN(3)}[random.IntN(3)]
			slip := slips[random.IntN(len(slips))]
			lines, name = slices.Insert(lines, at, slip), fmt.Sprintf("%s%q at %d ", name, slip, at)
		}
		outcomes[wantSameAsAtOnce(t, name, strings.Join(lines, ""))]++
	}
	if min(outcomes[true], outcomes[false]) < 25 {
		t.Errorf("too few texts fail, or too few pass: %v", outcomes)
	}
	list := strings.Join(listLines(), "")
	wantSameAsAtOnce(t, "all in a string", "a: \"\n"+strings.ReplaceAll(list, `"`, "")+"\"\n")
}
