package api

import (
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"sigs.k8s.io/yaml"

	"github.com/stowage/stowage/internal/testkit/must"
)

// The API server silently drops a field that a schema lacks.
func TestTheChartsDefinitionsHaveExactlyTheFieldsOfTheGoTypes(t *testing.T) {
	for plural, goType := range map[string]reflect.Type{
		"volumerestores":    reflect.TypeFor[VolumeRestore](),
		"snapshotschedules": reflect.TypeFor[SnapshotSchedule](),
		"volumemoves":       reflect.TypeFor[VolumeMove](),
		"volumetransfers":   reflect.TypeFor[VolumeTransfer](),
	} {
		var definition apiextensionsv1.CustomResourceDefinition
		content := must.Get(os.ReadFile("../../deploy/stowage/files/definitions/" + plural + ".yaml"))(t)
		must.Do(t, yaml.UnmarshalStrict(content, &definition))
		compare(t, plural, goType, *definition.Spec.Versions[0].Schema.OpenAPIV3Schema)
	}
}

func compare(t *testing.T, path string, goType reflect.Type, schema apiextensionsv1.JSONSchemaProps) {
	if goType.PkgPath() != reflect.TypeFor[Reference]().PkgPath() || goType.Kind() != reflect.Struct {
		return
	}
	var names []string
	for field := range goType.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if field.Name == "TypeMeta" {
			names = append(names, "apiVersion", "kind")
			continue
		}
		names = append(names, name)
		compare(t, path+"."+name, field.Type, schema.Properties[name])
	}
	slices.Sort(names)
	if got := slices.Sorted(maps.Keys(schema.Properties)); !slices.Equal(got, names) {
		t.Errorf("%s has the fields %v, want %v", path, got, names)
	}
}
