package manifest

import (
	"bytes"
	"encoding/json"
	"regexp"
	"runtime"
	"slices"

	"go.yaml.in/yaml/v3"
	"golang.org/x/sync/errgroup"
)

// The YAML parser builds a tree of a whole document, some fifty times its size, and a dump of a cluster is one List.
// So the items of a List are parsed apart, in batches, and the parser gets the rest with blank lines in their place.
// Whatever might read otherwise when apart is left in, so results and errors are those of parsing it all at once.

const batchSize = 16 << 10

// lifted holds items as JSON, by the line of the one entry that stands in for them.
type lifted map[int][]any

var (
	itemsKey      = regexp.MustCompile(`\Aitems: *\r?\n`)
	documentStart = regexp.MustCompile(`\A---\s`)
)

// liftItems returns the text without the items that it has converted.
func liftItems(text []byte) (rest []byte, items lifted) {
	// The parser has more ways to end a line, and a directive can change what a tag means.
	has := func(part string) bool { return bytes.Contains(text, []byte(part)) }
	if slices.ContainsFunc([]string{"\u0085", "\u2028", "\u2029", "%TAG"}, has) ||
		bytes.Count(text, []byte("\r")) != bytes.Count(text, []byte("\r\n")) {
		return text, nil
	}
	items = lifted{}
	// A document's head is what comes before its items. It is negative once they are passed.
	head, at, copied, line := 0, 0, 0, 1
	for current := range bytes.Lines(text) {
		at += len(current)
		switch {
		case documentStart.Match(current):
			head = at - len(current)
		case head >= 0 && itemsKey.Match(current):
			skip, indent, batches := splitEntries(text[at:])
			if len(batches) > 1 && endsWithItems(text[head:at]) {
				if converted, length := convertBatches(batches); length > 0 {
					start := at + skip
					items[line+1+lines(text[at:start])] = converted
					rest = append(append(rest, text[copied:start+indent]...), "- 0"...)
					copied = start + length
					rest = append(rest, bytes.Repeat([]byte("\n"), lines(text[start:copied]))...)
				}
			}
			head = -1
		}
		line++
	}
	if copied == 0 {
		return text, nil
	}
	return append(rest, text[copied:]...), items
}

func lines(text []byte) int { return bytes.Count(text, []byte("\n")) }

// endsWithItems reports whether the last line of a document's head is a key of its top level, and not part of a string.
func endsWithItems(head []byte) bool {
	var root yaml.Node
	if yaml.Unmarshal(head, &root) != nil || len(root.Content) == 0 || root.Content[0].Kind != yaml.MappingNode {
		return false
	}
	fields := root.Content[0].Content
	return len(fields) >= 2 && fields[len(fields)-2].Line == lines(head)
}

// splitEntries cuts the block sequence that text begins with, after skip bytes of comments, into batches of whole entries.
// The last entry is in none, so that what follows it is read in its true place.
func splitEntries(text []byte) (skip, indent int, batches [][]byte) {
	indent = -1
	start, at := 0, 0
	for line := range bytes.Lines(text) {
		content := bytes.TrimLeft(line, " ")
		column := len(line) - len(content)
		switch {
		case indent >= 0 && column > indent, len(bytes.TrimSpace(content)) == 0, content[0] == '#':
		case !bytes.HasPrefix(content, []byte("- ")) || column < indent:
			return skip, indent, batches
		case indent < 0:
			skip, indent, start = at, column, at
		case at-start >= batchSize:
			batches, start = append(batches, text[start:at]), at
		}
		at += len(line)
	}
	return skip, indent, batches
}

// convertBatches returns the items of the batches before the first that cannot be read alone, and the length of their text.
func convertBatches(batches [][]byte) (items []any, length int) {
	converted := make([][]any, len(batches))
	var workers errgroup.Group
	workers.SetLimit(min(runtime.GOMAXPROCS(0), 4))
	for i, batch := range batches {
		workers.Go(func() error {
			converted[i] = convertBatch(batch)
			return nil
		})
	}
	_ = workers.Wait() // A batch that fails is parsed again with the rest, which reports why.
	for i := 0; i < len(batches) && converted[i] != nil; i++ {
		items, length = append(items, converted[i]...), length+len(batches[i])
	}
	return items, length
}

// convertBatch fails for a cut through a quoted string, which is then left open, and for an anchor, which others may use.
func convertBatch(batch []byte) (items []any) {
	var root yaml.Node
	if yaml.Unmarshal(batch, &root) != nil || hasAnchor(&root) {
		return nil
	}
	var c converter
	for _, node := range root.Content[0].Content {
		value, err := c.convert(node, 2, false)
		if err != nil {
			return nil
		}
		data, err := json.Marshal(value)
		if err != nil {
			return nil
		}
		items = append(items, json.RawMessage(data))
	}
	return items
}

func hasAnchor(node *yaml.Node) bool {
	return node.Anchor != "" || slices.ContainsFunc(node.Content, hasAnchor)
}
