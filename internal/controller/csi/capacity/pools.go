package capacity

import (
	"context"
	"encoding/json"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/rules/locality"
)

// describePools adds, for stowage df, what CSI has no words for. The scheduler's figures do not wait on a failure.
func (p *publisher) describePools(ctx context.Context, object *storagev1.CSIStorageCapacity) {
	if p.driver.Name != locality.LocalDriver {
		return
	}
	delete(object.Annotations, control.PoolsAnnotation)
	if pools, err := control.ListPools.Call(ctx, p.driver.Conn(), struct{}{}); err == nil {
		text, _ := json.Marshal(pools)
		metav1.SetMetaDataAnnotation(&object.ObjectMeta, control.PoolsAnnotation, string(text))
	}
}
