//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/stowage/stowage/internal/restore"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func init() {
	onThreeNodes("a StatefulSet's deleted claim comes back", bringBackClaim)
	onThreeNodes("a kept volume expires, and a retained one comes back", expireVolume)
}

func keepingClass(name, period string) string {
	return fmt.Sprintf(`
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: %s}, provisioner: stowage.local,
 allowVolumeExpansion: true, volumeBindingMode: WaitForFirstConsumer, parameters: {keepDeleted: %s}}
`, name, period)
}

// follow runs the command that stands after a label in what stowage printed.
func (b *box) follow(t *testing.T, printed, label string) string {
	t.Helper()
	found := regexp.MustCompile(label + `: (.*)`).FindStringSubmatch(printed)
	if found == nil {
		t.Fatalf("%q is not in:\n%s", label, printed)
	}
	return b.run(t, "", "sh", "-c", found[1])
}

// awaitErased returns once a volume has gone, and checks that its disk has too.
func (b *box) awaitErased(t *testing.T, volume string) {
	t.Helper()
	b.kubectl(t, "wait", "--for=delete", "pv/"+volume, "--timeout="+testenv.Patience.String())
	if left := b.inStores(t, volume); len(left) > 0 {
		t.Errorf("the disk of %s is still there: %v", volume, left)
	}
}

func bringBackClaim(t *testing.T, b *box) {
	const pod, name = "vault-0", "data-vault-0"
	const claim = "pvc/" + name
	command := []string{"restore", claim, "--from", "deleted"}
	podUID := func() string { return b.field(t, "pod/"+pod, ".metadata.uid") }
	// lose is the accident: the StatefulSet goes on with an empty claim.
	lose := func() {
		b.kubectl(t, "delete", claim, "--wait=false")
		b.restartPod(t, pod)
	}
	stop := func() {
		b.kubectl(t, "scale", "statefulset/vault", "--replicas=0")
		b.kubectl(t, "wait", "--for=delete", "pod/"+pod, "--timeout="+testenv.Patience.String())
	}
	bringBack := func(run func() string, want []byte) string {
		t.Helper()
		uid := podUID()
		printed := run()
		b.awaitNewPod(t, pod, uid)
		b.assertData(t, pod, want)
		return printed
	}

	b.up(t, keepingClass("kept", "1d")+single("vault", "kept"))
	first, precious := b.mounted(t, pod, "data"), b.fill(t, pod)
	b.refuse(t, "", command, "no volume of a deleted claim default/data-vault-0 is kept")
	stop()
	b.requestSize(t, name, "64Mi")
	b.awaitField(t, "pv/"+first.PersistentVolume, ".spec.capacity.storage", "64Mi")
	b.up(t, single("vault", "kept"))
	b.kubectl(t, "scale", "statefulset/vault", "--replicas=1")
	b.awaitField(t, claim, ".status.capacity.storage", "64Mi")

	t.Log("a grown volume comes back to a pod that runs on another node")
	b.kubectl(t, "cordon", first.Node)
	lose()
	b.kubectl(t, "uncordon", first.Node)
	second, meanwhile := b.mounted(t, pod, "data"), b.fill(t, pod)
	b.awaitEvent(t, "pv/"+first.PersistentVolume, "VolumeKept", "The data is kept until 20")
	contains(t, b.stowage(t, "status"), first.PersistentVolume)
	undo := b.protect(t, "vault")
	b.refuse(t, "", command, "evict pod vault-0", "disruption budget")
	b.awaitField(t, "pv/"+first.PersistentVolume, ".status.phase", "Released")
	undo()
	printed := bringBack(func() string { return b.stowage(t, command...) }, precious)
	t.Log(printed)
	contains(t, printed, "Taking "+first.PersistentVolume, second.PersistentVolume+", stays with its data")
	got := b.field(t, claim, `.status.capacity.storage} {.metadata.labels.app} {.metadata.annotations.volume\.kubernetes\.io/selected-node`)
	if want := "64Mi vault " + first.Node; got != want || second.Node == first.Node {
		t.Errorf("the claim has %q, want %q, after a time on %s", got, want, second.Node)
	}
	uid := podUID()
	contains(t, b.stowage(t, command...), "An earlier restore took "+first.PersistentVolume)
	if podUID() != uid {
		t.Error("running a finished restore again restarted the pod")
	}

	t.Log("the displaced volume can be had back, and given up again by runs that are killed after each write")
	bringBack(func() string { return b.follow(t, printed, "To go back to it") }, meanwhile)
	printed = bringBack(func() string { return b.restoreInFits(t, name, first.PersistentVolume) }, precious)
	b.follow(t, printed, "To delete its data")
	b.awaitErased(t, second.PersistentVolume)

	t.Log("with no claim, and with its PV deleted too, it is the newest that comes back")
	b.awaitField(t, "pv/"+first.PersistentVolume, ".spec.persistentVolumeReclaimPolicy", "Delete")
	lose()
	newest, latest := b.mounted(t, pod, "data"), b.fill(t, pod)
	stop()
	b.kubectl(t, "delete", claim, "pv/"+newest.PersistentVolume, "--wait=false")
	b.awaitEvent(t, "pv/"+newest.PersistentVolume, "VolumeKept")
	contains(t, b.restoreInFits(t, name, ""), "Taking "+newest.PersistentVolume, "Also kept, for --volume: "+first.PersistentVolume)
	b.kubectl(t, "wait", "--for=delete", "pv/"+newest.PersistentVolume, "--timeout="+testenv.Patience.String())
	b.kubectl(t, "scale", "statefulset/vault", "--replicas=1")
	b.assertData(t, pod, latest)

	b.kubectl(t, "annotate", "--overwrite", "pv", first.PersistentVolume, "stowage.local/keep-until=now")
	b.awaitErased(t, first.PersistentVolume)
}

var errKilled = errors.New("killed")

// oneWrite fails every request after the first write.
type oneWrite struct {
	http.RoundTripper
	written *bool
}

func (o oneWrite) RoundTrip(request *http.Request) (*http.Response, error) {
	if *o.written {
		return nil, errKilled
	}
	// An eviction may be a dry run, and is followed by a write in any case.
	*o.written = request.Method != http.MethodGet && !strings.HasSuffix(request.URL.Path, "/eviction")
	return o.RoundTripper.RoundTrip(request)
}

type transcript struct{ strings.Builder }

func (t *transcript) Say(line string)   { t.WriteString(line + "\n") }
func (*transcript) Progress(_, _ int64) {}

// restoreInFits restores a deleted claim with runs that each die after one write, and returns what they printed.
func (b *box) restoreInFits(t *testing.T, claim, volume string) string {
	t.Helper()
	var printed transcript
	var written bool
	config := must.Get(clientcmd.BuildConfigFromFlags("", b.kubeconfig()))(t)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return oneWrite{next, &written} })
	name := types.NamespacedName{Namespace: "default", Name: claim}
	options := restore.Options{Claim: name, Timeout: testenv.Patience, Reporter: &printed}
	for runs := 1; ; runs++ {
		written = false
		switch err := must.Get(restore.New(config, options))(t).FromDeleted(t.Context(), volume); {
		case err == nil && runs > 3:
			return printed.String()
		case !errors.Is(err, errKilled) || runs > 20:
			t.Fatalf("run %d ended with %v:\n%s", runs, err, &printed)
		}
	}
}

func expireVolume(t *testing.T, b *box) {
	b.up(t, keepingClass("brief", "2s")+claim("brief", "storageClassName: brief")+pod("brief", "brief")+
		claim("retained", waits)+pod("retained", "retained"))
	brief, retained, data := b.mounted(t, "brief", "data"), b.mounted(t, "retained", "data"), b.fill(t, "retained")
	if len(b.inStores(t, brief.PersistentVolume)) == 0 {
		t.Fatalf("no store has %s", brief.PersistentVolume)
	}
	b.kubectl(t, "patch", "pv", retained.PersistentVolume, "-p", `{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`)
	b.kubectl(t, "delete", "pod/brief", "pvc/brief", "pod/retained", "pvc/retained")
	b.awaitErased(t, brief.PersistentVolume)
	b.refuse(t, "", []string{"restore", "pvc/brief", "--from=deleted"}, "no volume of a deleted claim default/brief is kept")

	// A claim that still waits for its first pod is given the volume, and stays.
	b.run(t, claim("retained", waits), "kubectl", "create", "-f", "-")
	uid := b.field(t, "pvc/retained", ".metadata.uid")
	b.stowage(t, "restore", "pvc/retained", "--from=deleted")
	if b.field(t, "pvc/retained", ".metadata.uid") != uid {
		t.Error("the pending claim was replaced")
	}
	b.up(t, pod("retained", "retained"))
	b.assertData(t, "retained", data)
}
