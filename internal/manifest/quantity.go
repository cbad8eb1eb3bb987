package manifest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/rules/amount"
)

var quantityType = reflect.TypeFor[resource.Quantity]()

// checkQuantity refuses what Quantity itself would take hours to parse or add, such as 1e-999999999.
func checkQuantity(raw json.RawMessage) error {
	if string(raw) == "null" {
		return nil
	}
	_, err := amount.Parse(strings.TrimSpace(strings.Trim(string(raw), `"`)))
	return err
}

// checkQuantities looks at the text of each quantity that decoding data into a
// value of type t would parse. It reads a stream, so it sees a repeated field each time.
func checkQuantities(data []byte, t reflect.Type) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	return checkValue(decoder, t, "")
}

func checkValue(decoder *json.Decoder, t reflect.Type, path string) error {
	for t != nil && t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t == nil || t == quantityType || !holdsQuantities(t) {
		var raw json.RawMessage
		if err := decoder.Decode(&raw); err != nil || t != quantityType {
			return err
		}
		if err := checkQuantity(raw); err != nil {
			return fmt.Errorf("field %q: %w", strings.TrimPrefix(path, "."), err)
		}
		return nil
	}

	opening, err := decoder.Token()
	if _, container := opening.(json.Delim); err != nil || !container {
		return err
	}
	for i := 0; decoder.More(); i++ {
		name, step := "", fmt.Sprintf("[%d]", i)
		if opening == json.Delim('{') {
			key, err := decoder.Token()
			if err != nil {
				return err
			}
			name, _ = key.(string)
			step = "." + name
		}
		if err := checkValue(decoder, membersOf(t).named(name), path+step); err != nil {
			return err
		}
	}
	_, err = decoder.Token()
	return err
}

// members has the types inside a type, by their names in JSON.
type members map[string]reflect.Type

// anyMember names the elements of a map or a slice. No field has it, since a comma ends the name in a tag.
const anyMember = ","

func (m members) named(name string) reflect.Type {
	if element, ok := m[anyMember]; ok {
		return element
	}
	return m[name]
}

var knownMembers, knownHolders sync.Map // by reflect.Type

func membersOf(t reflect.Type) members {
	if known, ok := knownMembers.Load(t); ok {
		return known.(members)
	}
	found := members{}
	switch t.Kind() {
	case reflect.Pointer, reflect.Map, reflect.Slice, reflect.Array:
		found[anyMember] = t.Elem()
	case reflect.Struct:
		for _, field := range reflect.VisibleFields(t) {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if name == "" {
				name = field.Name
			}
			// Of two fields with one name, the outer is the one that is decoded.
			if field.IsExported() && (found[name] == nil || len(field.Index) == 1) {
				found[name] = field.Type
			}
		}
	default:
	}
	knownMembers.Store(t, found)
	return found
}

func holdsQuantities(t reflect.Type) bool {
	known, ok := knownHolders.Load(t)
	if !ok {
		known = reachesQuantity(t, map[reflect.Type]bool{})
		knownHolders.Store(t, known)
	}
	return known.(bool)
}

func reachesQuantity(t reflect.Type, seen map[reflect.Type]bool) bool {
	if t == quantityType || seen[t] {
		return t == quantityType
	}
	seen[t] = true
	for _, member := range membersOf(t) {
		if reachesQuantity(member, seen) {
			return true
		}
	}
	return false
}
