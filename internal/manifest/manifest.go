// Package manifest reads Kubernetes objects from files as users save them:
// YAML or JSON, one document or many, with Lists, comments, CRLF or a BOM.
package manifest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// MaxSize is the most that one call reads, in bytes, beside indentation.
	MaxSize = 64 << 20
	// maxIndented bounds a file with its indentation, which is over half of what kubectl writes as JSON.
	maxIndented = 4 * MaxSize
)

var errTooLarge = fmt.Errorf("the input is larger than the limit of %d MiB", MaxSize>>20)

// IsManifest reports whether a file found in a directory is read. Hidden files
// are not, because editors keep their copies under such names.
func IsManifest(name string) bool {
	return !strings.HasPrefix(filepath.Base(name), ".") &&
		slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(name)))
}

// Read returns the objects of each path in turn. A path is a file, "-" for
// stdin, or a directory, of which it reads the manifests but no subdirectory.
func Read(paths []string, stdin io.Reader) ([]Object, error) {
	r := reader{left: MaxSize}
	for _, path := range paths {
		var err error
		if path == "-" {
			err = r.read("standard input", stdin)
		} else {
			err = r.readPath(path)
		}
		if err != nil {
			return nil, err
		}
	}
	return r.objects, nil
}

// Parse returns the objects of one stream. Errors name it as source.
func Parse(source string, stream io.Reader) ([]Object, error) {
	r := reader{left: MaxSize}
	if err := r.read(source, stream); err != nil {
		return nil, err
	}
	return r.objects, nil
}

type reader struct {
	left    int64
	objects []Object
}

func (r *reader) readPath(path string) error {
	info, err := os.Stat(path)
	if err != nil && strings.Contains(path, "://") {
		return fmt.Errorf("%s: only files are read; download it first, or pipe it to -f -", path)
	} else if err != nil {
		return err
	}
	if !info.IsDir() {
		return r.readFile(path)
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return err
	}
	entries = slices.DeleteFunc(entries, func(e os.DirEntry) bool { return e.IsDir() || !IsManifest(e.Name()) })
	if len(entries) == 0 {
		return fmt.Errorf("%s: the directory has no .yaml, .yml or .json file", path)
	}
	for _, entry := range entries {
		if err := r.readFile(filepath.Join(path, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}

func (r *reader) readFile(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(r.read(path, file), file.Close())
}

func (r *reader) read(source string, stream io.Reader) error {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(stream, unicode.BOMOverride(transform.Nop)), maxIndented+1))
	if err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	for line := range bytes.Lines(text) {
		r.left -= int64(len(bytes.TrimLeft(line, " ")))
	}
	if r.left < 0 || len(text) > maxIndented {
		return fmt.Errorf("%s: %w", source, errTooLarge)
	}
	documents, err := split(text)
	if err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	for _, doc := range documents {
		objects, err := flatten(source, doc.json, metav1.TypeMeta{}, 0)
		if err != nil {
			return fmt.Errorf("%s: the document at line %d: %w", source, doc.line, err)
		}
		r.objects = append(r.objects, objects...)
	}
	return nil
}
