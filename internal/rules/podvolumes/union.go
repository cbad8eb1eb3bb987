package podvolumes

import (
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// union is a struct with a pointer for each kind of volume.
type union interface {
	corev1.VolumeSource | corev1.PersistentVolumeSource
}

// fieldsSet returns the JSON names of the members of a union that are set.
func fieldsSet[S union](source S) (names []string) {
	for field, member := range reflect.ValueOf(source).Fields() {
		if !member.IsNil() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// saysReadOnly asks the source as it was written, because the translation to CSI drops readOnly for some kinds.
func saysReadOnly[S union](source S) bool {
	for _, member := range reflect.ValueOf(source).Fields() {
		if member.IsNil() {
			continue
		}
		readOnly := reflect.Indirect(member.Elem().FieldByName("ReadOnly"))
		if readOnly.IsValid() && readOnly.Bool() {
			return true
		}
	}
	return false
}
