package provisioning

import (
	"encoding/json"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/stock"
)

func handedOver() (*corev1.PersistentVolumeClaim, *storagev1.StorageClass) {
	return &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{
		UID: "01234567-89ab-cdef-0123-456789abcdef", Annotations: map[string]string{storagehelpers.AnnStorageProvisioner: "disks"},
	}}, &storagev1.StorageClass{Provisioner: "disks"}
}

func TestANodeThatDoesNotVolunteerWaitsToBeSelected(t *testing.T) {
	claim, class := handedOver()
	for quiet, want := range map[bool]ClaimStep{false: Volunteer, true: Leave} {
		p := Provisioner{Driver: "disks", Node: &locality.Node{Name: "a"}, NoVolunteering: quiet}
		if step, reason := p.ForClaim(claim, class); step != want {
			t.Errorf("with NoVolunteering %t the step is %d (%s), want %d", quiet, step, reason, want)
		}
	}
}

func TestAnOrderIsReadWhateverItsNamingButNotWithAnotherClaimsName(t *testing.T) {
	claim, class := handedOver()
	for name, names := range map[string]stock.Names{
		"pvc-01234567-89ab-cdef-0123-456789abcdef": {UIDLength: -1},
		"a-b-01234567-89ab-cdef-0123-456789abcdef": {Prefix: "a-b"},
		"pvc-0123456789": {UIDLength: 10},
	} {
		order, err := NewOrder("disks", claim, class, Settings{Names: names})
		if err != nil || order.Volume.Name != name {
			t.Fatalf("%+v gives %+v (%v), want the name %s", names, order, err, name)
		}
		for stored, readable := range map[string]bool{name: true, name + "0": false, "pvc-0123": false} {
			order.Volume.Name = stored
			encoded, _ := json.Marshal(order)
			if _, err := ParseOrder(encoded, "disks", claim.UID); (err == nil) != readable {
				t.Errorf("reading an order for %s: %v", stored, err)
			}
		}
	}
}
