package mover

import (
	"context"
	"encoding/json"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/rules/move"
	"github.com/stowage/stowage/internal/testkit/must"
)

// newer is an API server of a later release, with one object.
type newer struct {
	client.Client
	object []byte
}

func (n *newer) Get(_ context.Context, _ client.ObjectKey, into client.Object, _ ...client.GetOption) error {
	return json.Unmarshal(n.object, into)
}

func (n *newer) Create(_ context.Context, object client.Object, _ ...client.CreateOption) (err error) {
	n.object, err = json.Marshal(object)
	return err
}

func TestAVolumeThatIsMadeAgainKeepsTheFieldsThatOurTypesLack(t *testing.T) {
	const head = `{"apiVersion":"v1","kind":"PersistentVolume","metadata":{"name":"pv","uid":"1"},"spec":`
	server := &newer{object: []byte(head + `{"future":9007199254740993,"mountOptions":["ro"],
		"csi":{"driver":"d","future":[1],"volumeHandle":"old","volumeAttributes":{"keep":"1h","pool":"fast"}}}}`)}
	keeper, volume := specKeeper{server, map[types.UID]string{}}, &corev1.PersistentVolume{}
	must.Do(t, keeper.Get(t.Context(), client.ObjectKey{Name: "pv"}, volume))

	volume.Spec.CSI.VolumeHandle, volume.Spec.MountOptions, volume.Spec.StorageClassName = "new", nil, "fast"
	delete(volume.Spec.CSI.VolumeAttributes, "pool")
	must.Do(t, (&mover{client: server}).write(t.Context(), move.Write{Verb: move.Create, Object: volume, Spec: keeper.specs["1"]}))
	want := head + `{"csi":{"driver":"d","future":[1],"volumeAttributes":{"keep":"1h"},"volumeHandle":"new"},` +
		`"future":9007199254740993,"storageClassName":"fast"}}`
	if string(server.object) != want {
		t.Errorf("the new volume is\n%s, want\n%s", server.object, want)
	}
}
