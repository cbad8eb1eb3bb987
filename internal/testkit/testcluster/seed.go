package testcluster

import (
	"iter"
	"path"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/util/uuid"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/testkit/must"
)

// Seed stores built-in objects straight in etcd, status included, which is far
// faster than creating them. Nothing defaults or validates them, so start
// from objects that the API server has returned. The API server is restarted, to
// read them all at once.
func (c *Cluster) Seed(tb testing.TB, objects iter.Seq[client.Object]) {
	tb.Helper()
	encoder := protobuf.NewSerializer(kube.Scheme, kube.Scheme)
	batch := &etcdserverpb.TxnRequest{}
	flush := func() {
		_, err := c.etcd.Server.Txn(tb.Context(), batch)
		must.Do(tb, err)
		batch = &etcdserverpb.TxnRequest{}
	}
	c.StopAPIServer(tb)
	for object := range objects {
		kind, err := apiutil.GVKForObject(object, kube.Scheme)
		must.Do(tb, err)
		object.GetObjectKind().SetGroupVersionKind(kind)
		object.SetResourceVersion("")
		if object.GetUID() == "" {
			object.SetUID(uuid.NewUUID())
		}
		value, err := runtime.Encode(encoder, object)
		must.Do(tb, err)

		resource, _ := meta.UnsafeGuessKindToResource(kind)
		if kind.Kind == "Node" {
			resource.Resource = "minions"
		}
		key := path.Join("/registry", resource.Resource, object.GetNamespace(), object.GetName())
		batch.Success = append(batch.Success, &etcdserverpb.RequestOp{Request: &etcdserverpb.RequestOp_RequestPut{
			RequestPut: &etcdserverpb.PutRequest{Key: []byte(key), Value: value}}})
		if len(batch.Success) == 100 {
			flush()
		}
	}
	flush()
	c.StartAPIServer(tb)
}
