package manifest

import (
	"encoding/json"
	"maps"
	"slices"

	"go.yaml.in/yaml/v3"
)

// ApplyBody returns an unstructured object as the body of a server-side apply.
// The API server reads that body as YAML, which refuses or alters some valid
// JSON: a long key, or a raw DEL, C1 or line-separator character in a string.
func ApplyBody(object map[string]any) ([]byte, error) {
	node, err := nodeOf(object)
	if err != nil {
		return nil, err
	}
	return yaml.Marshal(node)
}

func nodeOf(value any) (*yaml.Node, error) {
	var node yaml.Node
	var content []any
	switch v := value.(type) {
	case string:
		return &yaml.Node{Kind: yaml.ScalarNode, Style: yaml.DoubleQuotedStyle, Value: v}, nil
	case []any:
		node.Kind, content = yaml.SequenceNode, v
	case map[string]any:
		node.Kind = yaml.MappingNode
		for _, name := range slices.Sorted(maps.Keys(v)) {
			content = append(content, name, v[name])
		}
	default:
		text, err := json.Marshal(v)
		return &yaml.Node{Kind: yaml.ScalarNode, Value: string(text)}, err
	}
	for _, item := range content {
		child, err := nodeOf(item)
		if err != nil {
			return nil, err
		}
		node.Content = append(node.Content, child)
	}
	return &node, nil
}
