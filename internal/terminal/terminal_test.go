package terminal_test

import (
	"encoding/json"
	"errors"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/stowage/stowage/internal/terminal"
)

func TestControlCharactersAreEscaped(t *testing.T) {
	for in, want := range map[string]string{
		"größe 'x' \\":    "größe 'x' \\",
		"\x1b[31mred":     `\x1b[31mred`,
		"a\r\nb\tc":       `a\r\nb\tc`,
		"\u009b\u202eabc": `\u009b\u202eabc`,
		"\x9b":            "\ufffd",
	} {
		if got := terminal.Safe(in); got != want {
			t.Errorf("Safe(%q) = %q, want %q", in, got, want)
		}
	}
}

func TestACellCannotAddColumnsOrRows(t *testing.T) {
	var out strings.Builder
	if err := terminal.Table(&out, []string{"A", "B"}, [][]string{{"x\ty\n", "z"}}); err != nil {
		t.Fatal(err)
	}
	if want := "A        B\n" + `x\ty\n   z` + "\n"; out.String() != want {
		t.Errorf("got %q, want %q", out.String(), want)
	}
}

func TestAShellReadsAWordBackUnchanged(t *testing.T) {
	for _, word := range []string{"", "/plain/path", "two words", "it's", "$(echo x) `echo y` *", "~", `a\b"c`} {
		out, err := exec.Command("sh", "-c", "printf '[%s]' "+terminal.ShellWord(word)).Output()
		if err != nil || string(out) != "["+word+"]" {
			t.Errorf("the shell read %q as %s (error %v)", word, out, err)
		}
	}
}

func TestJSONHasNoRawControlCharacters(t *testing.T) {
	var out strings.Builder
	if err := terminal.JSON(&out, "<é>\x1b\x7f\u009b\u202e"); err != nil {
		t.Fatal(err)
	}
	if want := `"<é>\u001b\u007f\u009b\u202e"` + "\n"; out.String() != want {
		t.Errorf("got %s, want %s", out.String(), want)
	}
}

func FuzzNoControlCharacterGetsThrough(f *testing.F) {
	f.Add("größe 'x' \\ \x1b[2J\r\n\u009b\u202e\u061c\x9b\xff")
	f.Fuzz(func(t *testing.T, text string) {
		var encoded, table strings.Builder
		if err := errors.Join(terminal.JSON(&encoded, text), terminal.Table(&table, []string{text, text}, nil)); err != nil {
			t.Fatal(err)
		}
		asJSON, asTable := strings.TrimSuffix(encoded.String(), "\n"), strings.TrimSuffix(table.String(), "\n")
		isControl := func(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Bidi_Control) }
		for _, line := range []string{terminal.Safe(text), terminal.ShellWord(text), asJSON, asTable} {
			if !utf8.ValidString(line) || strings.ContainsFunc(line, isControl) {
				t.Errorf("%q is printed as %q", text, line)
			}
		}
		var back string
		if err := json.Unmarshal([]byte(encoded.String()), &back); err != nil || utf8.ValidString(text) && back != text {
			t.Errorf("the JSON of %q reads back as %q (error %v)", text, back, err)
		}
	})
}

func FuzzAWordIsOneWord(f *testing.F) {
	f.Add("/plain/path")
	f.Add("it's $HOME\n*")
	f.Fuzz(func(t *testing.T, word string) {
		quoted := terminal.ShellWord(word)
		// No shell runs on fuzzed text: outside single quotes there may be only \' and plain characters.
		var read strings.Builder
		for rest := quoted; rest != ""; {
			part := shellPart.FindStringSubmatch(rest)
			if part == nil {
				t.Fatalf("%q is quoted as %s, of which a shell would act on %s", word, quoted, rest)
			}
			read.WriteString(part[1] + part[2] + part[3])
			rest = rest[len(part[0]):]
		}
		if quoted == "" || read.String() != terminal.Safe(word) {
			t.Errorf("%q is quoted as %s", word, quoted)
		}
	})
}

var shellPart = regexp.MustCompile(`^(?:'([^']*)'|\\(')|([\pL\pN_./:=@,+-]+))`)
