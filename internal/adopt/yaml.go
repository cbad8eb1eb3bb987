package adopt

import (
	"bytes"
	"encoding/json"
	"errors"
	"reflect"

	"go.yaml.in/yaml/v3"
	sigsyaml "sigs.k8s.io/yaml"

	"github.com/stowage/stowage/internal/terminal"
)

// YAML returns the objects as one stream.
func (r Result) YAML() ([]byte, error) {
	var stream bytes.Buffer
	for _, object := range r.Objects {
		stream.WriteString("---\n")
		if text, faithful := asYAML(object.Object); faithful {
			stream.Write(text)
		} else if err := terminal.JSON(&stream, object.Object); err != nil {
			return nil, err
		}
	}
	return stream.Bytes(), nil
}

// asYAML also reports whether kubectl reads the same object back. The library garbles a few texts, such as lines that start with a tab.
func asYAML(object map[string]any) (_ []byte, faithful bool) {
	var text bytes.Buffer
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	encoder.CompactSeqIndent()
	var meant, read any
	plain, err := json.Marshal(object)
	err = errors.Join(err, json.Unmarshal(plain, &meant), encoder.Encode(object), encoder.Close(), sigsyaml.Unmarshal(text.Bytes(), &read))
	return text.Bytes(), err == nil && reflect.DeepEqual(meant, read)
}
