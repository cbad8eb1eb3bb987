package locality

import (
	"fmt"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/stowage/stowage/internal/api"
)

var long = strings.Repeat("n", 64)

func TestTheSpellingOfANameNeverChanges(t *testing.T) {
	for name, want := range map[string]string{"a": "a", long[:63]: long[:63], long: long[:40] + "_777863427-844032460"} {
		if got := LabelValue(name); got != want {
			t.Errorf("%s is spelled %s, want %s", name, got, want)
		}
	}
	content := &snapshotv1.VolumeSnapshotContent{}
	content.Labels = map[string]string{ContentLabel: long[:30] + "-ce068a195ab380a813c713035ed74921"}
	if !Local(long).HasContent(content) || Local(long+"n").HasContent(content) {
		t.Error("a content that the first release labelled has lost its node")
	}
}

func TestNamesThatDifferOnlyInTheMiddleGetValidLabelsOfTheirOwn(t *testing.T) {
	seen := map[string]string{}
	for i := range 50000 {
		name := fmt.Sprintf("%s.ip-10-%d-%d-%d.%s", long[:40], i%7, i/256, i%256, long)
		value := LabelValue(name)
		if faults := validation.IsValidLabelValue(value); seen[value] != "" || len(faults) > 0 {
			t.Fatalf("%s is spelled %s, like %q: %v", name, value, seen[value], faults)
		}
		seen[value] = name
	}
}

func TestAVolumeNamesItsNodeInFull(t *testing.T) {
	for _, c := range []struct{ tiedTo, attribute, want string }{
		{"a", "", "a"}, {"a", long, "a"}, {long, long, long}, {long, long + "n", ""}, {long, "", ""},
	} {
		volume := volumeWith(api.NodeKey + "=" + LabelValue(c.tiedTo))
		volume.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: LocalDriver, VolumeAttributes: WithName(nil, c.attribute)}
		if got := NodeOf(volume); got != c.want {
			t.Errorf("%+v: the node is %q", c, got)
		}
	}
	if left := WithName(WithName(nil, long), "a"); len(left) > 0 {
		t.Errorf("a volume that moved to a short name keeps %v", left)
	}
}
