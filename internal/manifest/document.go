package manifest

import (
	"bytes"
	"encoding/json"

	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
)

type document struct {
	line int
	json []byte
}

// split returns the documents of a stream that are not empty, as JSON.
func split(text []byte) ([]document, error) {
	if !utilyaml.IsJSONBuffer(text) {
		return splitYAML(text)
	}
	documents, end := leadingJSON(text)
	rest := bytes.TrimSpace(text[end:])
	switch {
	case len(rest) == 0:
		return documents, nil
	case bytes.HasPrefix(rest, []byte("---")), bytes.HasPrefix(rest, []byte("#")):
		// As with kubectl, YAML can follow. The blank lines keep its line numbers right.
		blank := bytes.Repeat([]byte("\n"), lines(text[:end]))
		more, err := splitYAML(append(blank, text[end:]...))
		return append(documents, more...), err
	default:
		// A YAML document may start with a brace too.
		return splitYAML(text)
	}
}

// leadingJSON returns the JSON values that text starts with, and where they end.
func leadingJSON(text []byte) (documents []document, end int) {
	// A decoder would keep two more copies of a large List.
	if json.Valid(text) {
		value := bytes.TrimSpace(text)
		return []document{{1 + lines(text[:bytes.IndexByte(text, '{')]), value}}, len(text)
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	line, counted := 1, 0
	for {
		var raw json.RawMessage
		if decoder.Decode(&raw) != nil {
			return documents, end
		}
		end = int(decoder.InputOffset())
		start := end - len(raw)
		line += lines(text[counted:start])
		counted = start
		documents = append(documents, document{line, raw})
	}
}
