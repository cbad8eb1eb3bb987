package driven_test

import (
	"strings"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/snapshotcrd"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
)

func TestDefinitionsRefuseBadEdits(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{})
	w.installSnapshots()
	s := w.takeSnapshot()
	w.addContent("handle", "copy")
	c := &content{ObjectMeta: w.global()}
	patch := func(object client.Object, spec string) error {
		return w.cluster.Client.Patch(t.Context(), object, client.RawPatch(types.MergePatchType, []byte(`{"spec":`+spec+`}`)))
	}
	must.Do(w, patch(c, `{"sourceVolumeMode":"Block"}`))
	for _, edit := range []struct {
		object     client.Object
		spec, want string
	}{
		{s, `{"source":{"persistentVolumeClaimName":"other"}}`, "immutable"},
		{s, `{"source":{"persistentVolumeClaimName":null,"volumeSnapshotContentName":"x"}}`, "immutable"},
		{s, `{"source":{"volumeSnapshotContentName":"x"}}`, "set either"},
		{s, `{"volumeSnapshotClassName":""}`, "name a class"},
		{s, `null`, "Required"},
		{c, `{"source":{"snapshotHandle":"other"}}`, "immutable"},
		{c, `{"source":{"volumeHandle":"other"}}`, "set either"},
		{c, `{"sourceVolumeMode":"Filesystem"}`, "immutable"},
		{c, `{"sourceVolumeMode":null}`, "immutable"},
		{c, `{"deletionPolicy":"Recycle"}`, "Unsupported value"},
		{c, `{"volumeSnapshotRef":{"namespace":null}}`, "Required"},
	} {
		if err := patch(edit.object, edit.spec); err == nil || !strings.Contains(err.Error(), edit.want) {
			t.Errorf("%T with %s: got %v, want %q", edit.object, edit.spec, err, edit.want)
		}
	}
}

// This test is not parallel: a change to a definition ends the watches of its kind.
func TestInstallUpdatesOnlyItsOwnDefinitions(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.installSnapshots()
	for manager, want := range map[string]string{"someone": "odd", "stowage": "vs"} {
		definition := &apiextensionsv1.CustomResourceDefinition{ObjectMeta: metav1.ObjectMeta{Name: snapshotcrd.Definitions()[0].Name}}
		edit(w, definition, func(d *apiextensionsv1.CustomResourceDefinition) {
			d.Labels["app.kubernetes.io/managed-by"], d.Spec.Names.ShortNames = manager, []string{"odd"}
		})
		must.Do(w, snapshotcrd.Install(t.Context(), w.cluster.Config))
		if got := read(w, definition).Spec.Names.ShortNames[0]; got != want {
			t.Errorf("a definition of %s has the short name %s after Install, want %s", manager, got, want)
		}
	}
}
