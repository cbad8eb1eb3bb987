package mover

import (
	"context"
	"encoding/json"
	"reflect"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	kubejson "k8s.io/apimachinery/pkg/util/json"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/rules/move"
)

// A move deletes a PV, and an import a claim, and makes it again. A newer API server may have given it fields that our types lack.

var convert = runtime.DefaultUnstructuredConverter

// specKeeper notes the spec of each object that it gets, if that has such fields.
type specKeeper struct {
	client.Reader
	specs map[types.UID]string
}

func (k specKeeper) Get(ctx context.Context, key client.ObjectKey, object client.Object, options ...client.GetOption) error {
	whole, err := blank(object)
	if err != nil {
		return err
	}
	if err := k.Reader.Get(ctx, key, whole, options...); err != nil {
		return err
	}
	if err := convert.FromUnstructuredWithValidation(whole.Object, object, true); !runtime.IsStrictDecodingError(err) {
		return err
	}
	spec, err := json.Marshal(whole.Object["spec"])
	k.specs[whole.GetUID()] = string(spec)
	return err
}

func blank(like client.Object) (*unstructured.Unstructured, error) {
	kind, err := apiutil.GVKForObject(like, kube.Scheme)
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(kind)
	return object, err
}

func (m *mover) create(ctx context.Context, w move.Write, options ...client.CreateOption) error {
	if w.Spec == "" {
		return m.client.Create(ctx, w.Object, options...)
	}
	whole, err := blank(w.Object)
	if err != nil {
		return err
	}
	var given map[string]any
	if err := kubejson.Unmarshal([]byte(w.Spec), &given); err != nil {
		return err
	}
	typed := reflect.New(reflect.TypeOf(w.Object).Elem()).Interface()
	if err := convert.FromUnstructured(map[string]any{"spec": given}, typed); err != nil {
		return err
	}
	known, err := convert.ToUnstructured(typed)
	if err != nil {
		return err
	}
	wanted, err := convert.ToUnstructured(w.Object)
	if err != nil {
		return err
	}
	whole.Object["metadata"], whole.Object["spec"] = wanted["metadata"], amend(given, known["spec"], wanted["spec"])
	return m.client.Create(ctx, whole, options...)
}

// amend returns a value as it was given, with the changes that lead from what is known of it to what is wanted.
func amend(given, known, wanted any) any {
	if reflect.DeepEqual(known, wanted) {
		return given
	}
	fields, wereFields := given.(map[string]any)
	wantedFields, areFields := wanted.(map[string]any)
	if !wereFields || !areFields {
		return wanted
	}
	knownFields, _ := known.(map[string]any)
	for name := range knownFields {
		if _, stays := wantedFields[name]; !stays {
			delete(fields, name)
		}
	}
	for name, value := range wantedFields {
		fields[name] = amend(fields[name], knownFields[name], value)
	}
	return fields
}
