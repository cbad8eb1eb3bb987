package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"

	"go.yaml.in/yaml/v3"
)

const (
	// maxDepth is also where the JSON and YAML parsers stop.
	maxDepth = 10000
	// maxAliased bounds what the aliases of a file expand to, in bytes. The
	// YAML library counts nodes only, so it lets one long string repeat for ever.
	maxAliased = 16 << 20
	nodeCost   = 32
)

// slips are what pasting from a web page or a chat brings along. The YAML parser
// trips over them without saying what it tripped over.
var slips = []struct {
	pattern *regexp.Regexp
	name    string
}{
	{regexp.MustCompile("(?m)^```"), "a Markdown fence, which must go"},
	{regexp.MustCompile(`(?m)^[ \t]*(//|/\*)`), "a comment that does not start with #"},
	{regexp.MustCompile(`(?m)(^ *|:|-)\x{a0}`), "a no-break space in place of a space"},
	{regexp.MustCompile(`(?m)^ *\t`), "a tab in its indentation, where YAML needs spaces"},
}

func withLikelyCause(err error, text []byte) error {
	for _, slip := range slips {
		if at := slip.pattern.FindIndex(text); at != nil {
			return fmt.Errorf("%w (line %d has %s)", err, 1+lines(text[:at[0]]), slip.name)
		}
	}
	return err
}

func splitYAML(text []byte) ([]document, error) {
	rest, items := liftItems(text)
	return parseYAML(text, rest, items)
}

// parseYAML parses what liftItems has left of a text.
func parseYAML(text, rest []byte, items lifted) ([]document, error) {
	var documents []document
	c := converter{lifted: items}
	decoder := yaml.NewDecoder(bytes.NewReader(rest))
	for {
		var root yaml.Node
		if err := decoder.Decode(&root); errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, withLikelyCause(err, text)
		}
		node := root.Content[0]
		value, err := c.convert(node, 0, false)
		if err != nil {
			return nil, err
		}
		if value == nil {
			continue
		}
		data, err := json.Marshal(value)
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", node.Line, err)
		}
		documents = append(documents, document{node.Line, data})
	}
}

// converter turns YAML nodes into the values that kubectl would send, within
// limits, and with a line number in each error.
type converter struct {
	aliased int
	lifted  lifted
}

func (c *converter) convert(node *yaml.Node, depth int, inAlias bool) (any, error) {
	if depth > maxDepth {
		return nil, fmt.Errorf("line %d: nested more than %d deep", node.Line, maxDepth)
	}
	if inAlias {
		c.aliased += nodeCost + len(node.Value)
		if c.aliased > maxAliased {
			return nil, fmt.Errorf("line %d: aliases expand past the limit of %d MiB", node.Line, maxAliased>>20)
		}
	}
	switch node.Kind {
	case yaml.AliasNode:
		return c.convert(node.Alias, depth+1, true)
	case yaml.MappingNode:
		return c.mapping(node, depth, inAlias)
	case yaml.SequenceNode:
		items := make([]any, len(node.Content))
		for i, item := range node.Content {
			value, err := c.convert(item, depth+1, inAlias)
			if err != nil {
				return nil, err
			}
			items[i] = value
		}
		if first := c.lifted[node.Line]; first != nil && depth == 1 {
			return slices.Concat(first, items[1:]), nil
		}
		return items, nil
	default:
		return scalar(node)
	}
}

func (c *converter) mapping(node *yaml.Node, depth int, inAlias bool) (map[string]any, error) {
	fields := make(map[string]any, len(node.Content)/2)
	var merged []any
	for i := 0; i < len(node.Content); i += 2 {
		key := node.Content[i]
		if inAlias {
			c.aliased += len(key.Value)
		}
		value, err := c.convert(node.Content[i+1], depth+1, inAlias)
		if err != nil {
			return nil, err
		}
		_, repeated := fields[key.Value]
		list, isList := value.([]any)
		switch {
		case key.Kind != yaml.ScalarNode:
			return nil, fmt.Errorf("line %d: a key must be plain text; is this a template that was not rendered?", key.Line)
		case key.Tag == "!!merge" && isList:
			merged = append(merged, list...)
		case key.Tag == "!!merge":
			merged = append(merged, value)
		case repeated:
			return nil, fmt.Errorf("line %d: the field %q is given twice (objects need a line of --- between them)", key.Line, key.Value)
		default:
			fields[key.Value] = value
		}
	}
	for _, value := range merged {
		defaults, ok := value.(map[string]any)
		if !ok {
			return nil, fmt.Errorf("line %d: << takes a mapping or a list of mappings", node.Line)
		}
		for name, value := range defaults {
			if _, set := fields[name]; !set {
				fields[name] = value
			}
		}
	}
	return fields, nil
}

// scalar follows YAML 1.1, as Kubernetes does: a bare yes or off is a boolean.
// A date stays text.
func scalar(node *yaml.Node) (any, error) {
	switch node.Tag {
	case "!!timestamp":
		return node.Value, nil
	case "!!str":
		var truth bool
		if node.Style == 0 && len(node.Value) <= len("yes") && node.Decode(&truth) == nil {
			return truth, nil
		}
		return node.Value, nil
	default:
		var value any
		err := node.Decode(&value)
		return value, err
	}
}
