package df

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/usage"
)

func parse[T any](t *testing.T, into *[]T, text string) {
	t.Helper()
	must.Do(t, yaml.UnmarshalStrict([]byte(text), into))
}

func wantText(t *testing.T, got, want string) {
	t.Helper()
	if diff := cmp.Diff(strings.TrimPrefix(want, "\n"), got); diff != "" {
		t.Errorf("(-want +got):\n%s\n%s", diff, got)
	}
}

// summary has a kubelet's shape: volumes that are no claim, zeros for a raw device, and one claim under two pods.
const summary = `{"node": {"nodeName": "a"}, "pods": [
{"podRef": {"name": "web"}, "volume": [
  {"name": "token", "time": "2026-01-01T11:59:00Z", "capacityBytes": 100, "usedBytes": 100},
  {"name": "v", "pvcRef": {"namespace": "shop", "name": "half"}, "time": "2026-01-01T11:59:00Z",
   "capacityBytes": 1073741824, "usedBytes": 536870912, "availableBytes": 536870912, "inodes": 100, "inodesUsed": 1, "inodesFree": 99},
  {"name": "w", "pvcRef": {"namespace": "shop", "name": "raw"}, "time": "2026-01-01T11:59:00Z",
   "capacityBytes": 1073741824, "usedBytes": 0, "availableBytes": 0, "inodes": 0, "inodesUsed": 0, "inodesFree": 0},
  {"name": "x", "pvcRef": {"namespace": "shop", "name": "thumbs"}, "time": "2026-01-01T11:59:00Z", "volumeHealthStats": {"abnormal": true},
   "capacityBytes": 1000, "usedBytes": 100, "availableBytes": 900, "inodes": 100, "inodesUsed": 100, "inodesFree": 0}]},
{"podRef": {"name": "web-2"}, "volume": [
  {"name": "v", "pvcRef": {"namespace": "shop", "name": "half"}, "time": "2026-01-01T11:58:00Z",
   "capacityBytes": 1073741824, "usedBytes": 1, "availableBytes": 1073741823}]}]}`

func TestClaimsAreListedFullestFirstAndASilentNodeIsNamed(t *testing.T) {
	var o objects
	var claims, pods string
	for _, name := range []string{"cut-off", "half", "idle", "raw", "thumbs"} {
		mode := map[bool]string{true: "Block", false: "Filesystem"}[name == "raw"]
		claims += fmt.Sprintf("- {metadata: {namespace: shop, name: %s}, spec: {volumeName: v, volumeMode: %s}, "+
			"status: {capacity: {storage: 1Gi}}}\n", name, mode)
	}
	parse(t, &o.claims.Items, claims+"- {metadata: {namespace: shop, name: waiting}, spec: {resources: {requests: {storage: 5Gi}}}}")
	for _, pod := range []string{
		"web a Running half raw thumbs", "web-2 a Running half half", "db b Running cut-off", "job c Succeeded idle",
	} {
		words := strings.Fields(pod)
		pods += fmt.Sprintf("- {metadata: {namespace: shop, name: %s}, status: {phase: %s}, spec: {nodeName: %s, volumes: [%s]}}\n",
			words[0], words[2], words[1],
			"{persistentVolumeClaim: {claimName: "+strings.Join(words[3:], "}}, {persistentVolumeClaim: {claimName: ")+"}}")
	}
	parse(t, &o.pods.Items, pods)
	parse(t, &o.volumes.Items, `
- {metadata: {name: left}, spec: {capacity: {storage: 2Gi}, claimRef: {namespace: shop, name: old}}, status: {phase: Released}}
- {metadata: {name: theirs}, spec: {claimRef: {namespace: other, name: old}}, status: {phase: Released}}`)
	const ofHalf = "spec: {source: {persistentVolumeClaimName: half}}"
	parse(t, &o.snapshots.Items, `
- {metadata: {namespace: shop, name: hourly}, `+ofHalf+`,
   status: {readyToUse: true, restoreSize: 1Gi, creationTime: "2026-01-01T11:30:00Z"}}
- {metadata: {namespace: shop, name: next}, `+ofHalf+`, status: {creationTime: "2026-01-01T11:59:00Z"}}
- {metadata: {namespace: shop, name: nightly}, `+ofHalf+`,
   status: {readyToUse: true, creationTime: "2026-01-01T02:00:00Z", boundVolumeSnapshotContentName: sent}}`)
	parse(t, &o.contents.Items, `- {metadata: {name: sent}, spec: {driver: stowage.local}, status: {snapshotHandle: backup/main/1}}`)

	kubelets := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/api/v1/nodes/a/proxy/stats/summary":
			_, _ = w.Write([]byte(summary))
		case "/api/v1/nodes/b/proxy/stats/summary":
			<-r.Context().Done()
		default:
			http.NotFound(w, r)
		}
	}))
	defer kubelets.Close()
	reader := must.Get(usage.NewReader(&rest.Config{Host: kubelets.URL}))(t)
	report := o.report(Query{Namespace: "shop", Selector: labels.Everything()}, reader.Read(t.Context(), o.nodesInUse()))

	var out strings.Builder
	must.Do(t, report.Render(&out, false, time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)))
	wantText(t, out.String()+strings.Join(report.Warnings(), "\n"), `
PVC       SIZE   USED    FREE    USE%              INODES   NODE   POD      SNAPSHOT   BACKUP
thumbs    1Gi    100     900     █░░░░░░░░░  10%   100%     a      web      -          -
half      1Gi    512Mi   512Mi   █████░░░░░  50%   1%       a      web +1   30m ago    10h ago
cut-off   1Gi    -       -       no answer         -        b      db       -          -
idle      1Gi    -       -       not in use        -        -      -        -          -
raw       1Gi    -       -       raw block         -        a      web      -          -
waiting   5Gi    -       -       not bound         -        -      -        -          -

RETAINED PV   SIZE   WAS PVC   NODE   KEPT
left          2Gi    old       -      until deleted

SNAPSHOT   SIZE   PVC    KIND       TAKEN
hourly     1Gi    half   snapshot   30m ago
next       -      half   snapshot   not ready
nightly    -      half   backup     10h ago
PVC shop/thumbs: VolumeConditionAbnormal: its driver reports an abnormal condition
node b gave no statistics: no answer within 3s`)
}

func TestEachPoolIsListedOnceWhateverItsDriver(t *testing.T) {
	var (
		nodes      []corev1.Node
		capacities []storagev1.CSIStorageCapacity
		volumes    []corev1.PersistentVolume
	)
	parse(t, &nodes, `[{metadata: {name: a, labels: {host: a, zone: z}}}, {metadata: {name: b, labels: {host: b, zone: z}}}]`)
	const own = `metadata: {labels: {csi.storage.k8s.io/drivername: stowage.local},
  annotations: {stowage.local/pools: '[{"name": "default", "size": 4096, "promised": 2048, "free": 1024}]'}}`
	parse(t, &capacities, `
- {`+own+`, storageClassName: one, nodeTopology: {matchLabels: {host: a}}}
- {`+own+`, storageClassName: two, nodeTopology: {matchLabels: {host: a}}}
- {storageClassName: lvm, capacity: 7Gi, nodeTopology: {matchLabels: {host: b}}}
- {storageClassName: lvm, capacity: 9Gi, nodeTopology: {matchLabels: {host: gone}}}
- {storageClassName: san, capacity: 1Ti, nodeTopology: {matchLabels: {zone: z}}}`)
	on := func(host string) string {
		return "nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: host, operator: In, values: [" + host + "]}]}]}}"
	}
	parse(t, &volumes, `
- {spec: {storageClassName: lvm, capacity: {storage: 1Gi}, `+on("a")+`}}
- {spec: {storageClassName: lvm, capacity: {storage: 2Gi}, `+on("b")+`}}
- {spec: {storageClassName: san, capacity: {storage: 3Gi}}}`)
	var out strings.Builder
	must.Do(t, poolsOf(nodes, capacities, volumes).Render(&out))
	wantText(t, out.String(), `
NODE     POOL      DRIVER          SIZE   PROMISED   FREE   TAKEN
a        default   stowage.local   4Ki    2Ki        1Ki    ████████░░  75%
b        lvm       -               -      2Gi        7Gi    -
zone=z   san       -               -      3Gi        1Ti    -
`)
}
