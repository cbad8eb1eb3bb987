package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	kjson "sigs.k8s.io/json"
)

// Object is one API object of a manifest, not yet decoded.
type Object struct {
	// Source is the file that held it.
	Source    string
	JSON      []byte
	GVK       schema.GroupVersionKind
	Namespace string
	Name      string
}

// String names the object as kind and name.
func (o Object) String() string {
	switch {
	case o.Name == "":
		return o.GVK.Kind
	case o.Namespace == "":
		return o.GVK.Kind + " " + o.Name
	default:
		return o.GVK.Kind + " " + o.Namespace + "/" + o.Name
	}
}

// Errorf returns an error that begins with the object's file and name.
func (o Object) Errorf(format string, args ...any) error {
	return fmt.Errorf("%s: %s: %w", o.Source, o, fmt.Errorf(format, args...))
}

// Decode fills into as the API server would in strict mode: an unknown or
// repeated field is an error. So is a quantity too vast to compute with.
func (o Object) Decode(into any) error {
	if err := checkQuantities(o.JSON, reflect.TypeOf(into)); err != nil {
		return o.Errorf("%w", err)
	}
	strict, err := kjson.UnmarshalStrict(o.JSON, into)
	if err != nil {
		return o.Errorf("%w", o.locate(err, into))
	}
	for i, err := range strict {
		strict[i] = o.Errorf("%w", err)
	}
	return errors.Join(strict...)
}

// DecodeKnown is Decode for objects that a newer program may have written: it
// ignores unknown fields.
func (o Object) DecodeKnown(into any) error {
	if err := checkQuantities(o.JSON, reflect.TypeOf(into)); err != nil {
		return o.Errorf("%w", err)
	}
	if err := kjson.UnmarshalCaseSensitivePreserveInts(o.JSON, into); err != nil {
		return o.Errorf("%w", o.locate(err, into))
	}
	return nil
}

type header struct {
	metav1.TypeMeta
	Metadata struct {
		Namespace string `json:"namespace"`
		Name      string `json:"name"`
	} `json:"metadata"`
	// Items stays raw because only in a list must it be an array.
	Items part `json:"items"`
}

// part is a json.RawMessage that shares the bytes which are unmarshalled, so that a List is not copied whole.
type part []byte

func (p *part) UnmarshalJSON(data []byte) error {
	*p = data
	return nil
}

const maxListDepth = 8

// flatten returns the object that data is, or those that it lists.
func flatten(source string, data []byte, implied metav1.TypeMeta, depth int) ([]Object, error) {
	if !bytes.HasPrefix(data, []byte("{")) {
		return nil, errors.New("it is not an object with an apiVersion and a kind")
	}
	h := header{TypeMeta: implied}
	if err := kjson.UnmarshalCaseSensitivePreserveInts(data, &h); err != nil {
		return nil, describeTypeError(err)
	}
	if h.Kind == "" {
		return nil, errors.New(`the field "kind" is missing`)
	}
	if h.APIVersion == "" {
		return nil, errors.New(`the field "apiVersion" is missing`)
	}
	itemKind, isList := strings.CutSuffix(h.Kind, "List")
	if !isList || (h.Items == nil && itemKind != "") {
		groupVersion, err := schema.ParseGroupVersion(h.APIVersion)
		if err != nil {
			return nil, fmt.Errorf(`field "apiVersion": %w`, err)
		}
		return []Object{{source, data, groupVersion.WithKind(h.Kind), h.Metadata.Namespace, h.Metadata.Name}}, nil
	}

	if depth == maxListDepth {
		return nil, fmt.Errorf("lists are nested more than %d deep", maxListDepth)
	}
	var items []part
	if h.Items != nil && json.Unmarshal(h.Items, &items) != nil {
		return nil, errors.New(`the field "items" is not a list`)
	}
	// The items of a typed list, as the API serves it, carry no type of their own.
	implied = metav1.TypeMeta{}
	if itemKind != "" {
		implied = metav1.TypeMeta{APIVersion: h.APIVersion, Kind: itemKind}
	}
	objects := make([]Object, 0, len(items))
	var compact bytes.Buffer
	for i, item := range items {
		// Each object gets bytes of its own, without kubectl's indentation, which is most of a dump.
		compact.Reset()
		if err := json.Compact(&compact, item); err != nil {
			return nil, fmt.Errorf("items[%d]: %w", i, err)
		}
		inner, err := flatten(source, bytes.Clone(compact.Bytes()), implied, depth+1)
		if err != nil {
			return nil, fmt.Errorf("items[%d]: %w", i, err)
		}
		objects = append(objects, inner...)
	}
	return objects, nil
}
