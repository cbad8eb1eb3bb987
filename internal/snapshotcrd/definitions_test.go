package snapshotcrd_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/snapshotcrd"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

type schema = apiextensionsv1.JSONSchemaProps

func shipped(t *testing.T) []*snapshotcrd.Definition {
	return slices.DeleteFunc(must.Get(snapshotcrd.Shipped())(t), func(d *snapshotcrd.Definition) bool {
		return !strings.HasSuffix(d.Spec.Group, snapshotv1.GroupName)
	})
}

// shapes returns each definition's spec without the versions that it does not serve, or has deprecated.
func shapes(definitions []*snapshotcrd.Definition) map[string]apiextensionsv1.CustomResourceDefinitionSpec {
	specs := map[string]apiextensionsv1.CustomResourceDefinitionSpec{}
	for _, d := range definitions {
		d.Spec.Versions = slices.DeleteFunc(d.Spec.Versions, func(v apiextensionsv1.CustomResourceDefinitionVersion) bool {
			return !v.Served || v.Deprecated
		})
		specs[d.Spec.Names.Kind] = d.Spec
	}
	return specs
}

func TestTheShippedDefinitionsHaveTheShapeOfTheStandardOnes(t *testing.T) {
	ours, standard := shapes(shipped(t)), shapes(testcluster.StandardSnapshotDefinitions(t))
	// The one difference: ours refuses a restoreSize that no client could parse, or none in good time.
	standardStatus := standard["VolumeSnapshot"].Versions[0].Schema.OpenAPIV3Schema.Properties["status"].Properties
	size := standardStatus["restoreSize"]
	size.Pattern = `^\+?[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$`
	standardStatus["restoreSize"] = size

	// The rules are in our own words, so the next test compares what they do.
	wording := cmp.Options{
		cmpopts.IgnoreFields(schema{}, "Description"),
		cmpopts.IgnoreFields(apiextensionsv1.CustomResourceColumnDefinition{}, "Description"),
		cmp.Transformer("present", func(rules apiextensionsv1.ValidationRules) bool { return len(rules) > 0 }),
	}
	if diff := cmp.Diff(standard, ours, wording); diff != "" {
		t.Errorf("-standard +shipped:\n%s", diff)
	}
}

// A subject has a valid spec, and the paths in it of fields that rules speak of.
type subject struct {
	kind, spec string
	fields     [][]string
}

var subjects = []subject{
	{"VolumeSnapshot", `{"source":{}}`, [][]string{{"source", "persistentVolumeClaimName"}, {"source", "volumeSnapshotContentName"}}},
	{"VolumeSnapshot", `{"source":{"persistentVolumeClaimName":"a"}}`, [][]string{{"volumeSnapshotClassName"}}},
	{"VolumeSnapshotContent", content(`{}`), [][]string{{"source", "volumeHandle"}, {"source", "snapshotHandle"}}},
	{"VolumeSnapshotContent", content(`{"volumeHandle":"a"}`), [][]string{{"sourceVolumeMode"}}},
	{
		"VolumeSnapshotContent", content(`{"volumeHandle":"a"}`),
		[][]string{{"volumeSnapshotRef", "name"}, {"volumeSnapshotRef", "namespace"}},
	},
	{
		"VolumeGroupSnapshot", `{"source":{}}`,
		[][]string{{"source", "volumeGroupSnapshotContentName"}, {"source", "selector", "matchLabels", "a"}},
	},
	{"VolumeGroupSnapshot", `{"source":{"selector":{}}}`, [][]string{{"volumeGroupSnapshotClassName"}}},
	{"VolumeGroupSnapshotContent", groupContent, [][]string{{"volumeGroupSnapshotRef", "name"}, {"volumeGroupSnapshotRef", "uid"}}},
}

const groupContent = `{"driver":"d","deletionPolicy":"Retain","volumeGroupSnapshotRef":{"name":"a","namespace":"a"},
	"source":{"volumeHandles":["a"]}}`

func content(source string) string {
	return `{"driver":"d","deletionPolicy":"Retain","volumeSnapshotRef":{"name":"a","namespace":"a"},"source":` + source + `}`
}

// specs returns every way to leave each field out, or to give it one of three values.
func (s subject) specs(t *testing.T) []map[string]any {
	specs := []map[string]any{nil}
	must.Do(t, json.Unmarshal([]byte(s.spec), &specs[0]))
	for _, path := range s.fields {
		for _, spec := range specs {
			for _, value := range []string{"", "a", "b"} {
				variant := (&unstructured.Unstructured{Object: spec}).DeepCopy().Object
				must.Do(t, unstructured.SetNestedField(variant, value, path...))
				specs = append(specs, variant)
			}
			unstructured.RemoveNestedField(spec, path...)
		}
	}
	return specs
}

// verdicts says of each spec whether it can be created, and then whether it can be changed into each other.
func (s subject) verdicts(t *testing.T, api client.Client, group string) map[string]bool {
	verdicts := map[string]bool{}
	note := func(what string, err error) bool {
		if !apierrors.IsInvalid(err) {
			must.Do(t, err)
		}
		verdicts[what] = err == nil
		return err == nil
	}
	for _, spec := range s.specs(t) {
		object := &unstructured.Unstructured{Object: map[string]any{"apiVersion": group + "/v1", "kind": s.kind, "spec": spec}}
		object.SetGenerateName("test-")
		object.SetNamespace("default")
		if !note(fmt.Sprint("create ", spec), api.Create(t.Context(), object)) {
			continue
		}
		for _, next := range s.specs(t) {
			changed := object.DeepCopy()
			changed.Object["spec"] = next
			note(fmt.Sprint("change ", spec, " to ", next), api.Update(t.Context(), changed, client.DryRunAll))
		}
	}
	return verdicts
}

func TestTheShippedRulesAdmitWhatTheStandardOnesDo(t *testing.T) {
	cluster := testcluster.Shared(t)
	for group, definitions := range map[string][]*snapshotcrd.Definition{
		"shipped.example.com": shipped(t), "standard.example.com": testcluster.StandardSnapshotDefinitions(t),
	} {
		for _, d := range definitions {
			d.Name, d.Spec.Group, d.Annotations = d.Spec.Names.Plural+"."+group, group, nil
		}
		must.Do(t, snapshotcrd.Apply(t.Context(), cluster.Config, definitions))
	}
	for _, s := range subjects {
		standard := s.verdicts(t, cluster.Client, "standard.example.com")
		if diff := cmp.Diff(standard, s.verdicts(t, cluster.Client, "shipped.example.com")); diff != "" {
			t.Errorf("%s, -standard +shipped:\n%s", s.kind, diff)
		}
		outcomes := map[bool]int{}
		for _, admitted := range standard {
			outcomes[admitted]++
		}
		if len(outcomes) != 2 {
			t.Errorf("no rule tells the cases of %v apart: %v", s.fields, outcomes)
		}
	}
}

func TestInstallUpdatesOnlyItsOwnDefinitions(t *testing.T) {
	cluster := testcluster.Shared(t)
	must.Do(t, snapshotcrd.Install(t.Context(), cluster.Config))
	for manager, want := range map[string]string{"someone": "odd", "stowage": "vs"} {
		definition := &snapshotcrd.Definition{}
		definition.Name = "volumesnapshots." + snapshotv1.GroupName
		edit := `{"metadata":{"labels":{"app.kubernetes.io/managed-by":"` + manager + `"}},"spec":{"names":{"shortNames":["odd"]}}}`
		must.Do(t, cluster.Client.Patch(t.Context(), definition, client.RawPatch(types.MergePatchType, []byte(edit))))
		must.Do(t, snapshotcrd.Install(t.Context(), cluster.Config))
		must.Do(t, cluster.Client.Get(t.Context(), client.ObjectKeyFromObject(definition), definition))
		if got := definition.Spec.Names.ShortNames[0]; got != want {
			t.Errorf("a definition of %s has the short name %s after Install, want %s", manager, got, want)
		}
	}
}
