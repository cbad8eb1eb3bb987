// Package mountoptions reads the mountOptions of a volume or a class, for the rules and for the code that mounts.
package mountoptions

import "strings"

// Option is the text between two commas.
type Option struct {
	Text string
	// Quoted is set inside a quoted value, such as an SELinux context. Such a piece is never a flag,
	// but a filesystem splits at every comma and may still take it for an option.
	Quoted bool
}

// Split returns the options in order. One element of the list may hold several, with commas between.
func Split(list []string) (options []Option) {
	for _, element := range list {
		quoted := false
		for piece := range strings.SplitSeq(element, ",") {
			if !quoted {
				piece = strings.TrimLeft(piece, " \t")
			}
			if !quoted && !strings.Contains(piece, `"`) {
				piece = strings.TrimRight(piece, " \t")
			}
			options = append(options, Option{piece, quoted})
			quoted = quoted != (strings.Count(piece, `"`)%2 != 0)
		}
	}
	return options
}

// ReadOnly reports whether the last of "ro" and "rw" is "ro".
func ReadOnly(list []string) (readOnly bool) {
	for _, option := range Split(list) {
		if !option.Quoted && (option.Text == "ro" || option.Text == "rw") {
			readOnly = option.Text == "ro"
		}
	}
	return readOnly
}
