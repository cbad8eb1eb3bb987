package podvolumes

import (
	"fmt"
	"math"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func TestAVastQuantityGetsAnAnswer(t *testing.T) {
	vast := resource.MustParse("1e999999999")
	for size, bytes := range map[string]int64{"1e999999999": math.MaxInt64, "0e999999999": 0} {
		r, _ := resolver(t, `emptyDir: {medium: Memory, sizeLimit: "`+size+`"}`)
		if want, err := resolve(r, nil); err != nil || want.SizeLimit != bytes {
			t.Errorf("a sizeLimit of %s gave %+v, %v", size, want, err)
		}
	}

	for _, name := range []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory} {
		const field = `downwardAPI: {items: [{path: a, resourceFieldRef: {containerName: app, resource: requests.%s, divisor: "%s"}}]}`
		r, _ := resolver(t, fmt.Sprintf(field, name, "1e999999999"))
		if _, err := resolve(r, nil); !strings.Contains(fmt.Sprint(err), "the divisor is too large") {
			t.Errorf("a vast divisor of %s gave %v", name, err)
		}
		r, _ = resolver(t, fmt.Sprintf(field, name, "1"))
		r.Pod.Spec.Containers[0].Resources.Requests[name] = vast
		if _, err := resolve(r, nil); !strings.Contains(fmt.Sprint(err), string(name)+" is too large") {
			t.Errorf("a vast request of %s gave %v", name, err)
		}
	}

	r, o := resolver(t, aClaim)
	o.volume.Spec.Capacity[corev1.ResourceStorage] = vast
	if want, err := resolve(r, nil); err != nil || want.Capacity != "1e999999999" {
		t.Errorf("a vast capacity gave %+v, %v", want, err)
	}
}

func TestEveryKindThatSaysReadOnlyIsReadOnly(t *testing.T) {
	for _, source := range []string{
		`persistentVolumeClaim: {claimName: data, readOnly: %v}`,
		`awsElasticBlockStore: {volumeID: vol-1, readOnly: %v}`,
		`portworxVolume: {volumeID: a, readOnly: %v}`,
		`azureDisk: {diskName: a, diskURI: /subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/a, readOnly: %v}`,
	} {
		for _, readOnly := range []bool{false, true} {
			r, _ := resolver(t, fmt.Sprintf(source, readOnly))
			if want, err := resolve(r, nil); err != nil || want.ReadOnly != readOnly {
				t.Errorf(source+" gave %+v, %v", readOnly, want, err)
			}
		}
	}
	r, o := resolver(t, aClaim)
	o.volume.Spec.CSI.ReadOnly = true
	if want, err := resolve(r, nil); err != nil || !want.ReadOnly || want.FSGroup != nil {
		t.Errorf("a volume that says readOnly gave %+v, %v", want, err)
	}
}
