//go:build linux

package chart

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/programs"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// exerciseMove moves a volume as a namespace's editor, who can read no volume and no node.
func (s *site) exerciseMove(t *testing.T) {
	set, w := s.deploySingle(t, "stowage")
	s.grant(t, set.Namespace, "editor", "edit")
	w.write(t, "travelled")
	from := w.pod.Spec.NodeName
	s.checkWhoMayMove(t, w)

	kubeconfig := s.WriteKubeconfig(t, s.ConfigFor(t, "editor"))
	command := exec.CommandContext(t.Context(), testenv.Binary(t),
		"move", "pvc/"+w.claim.Name, "-n", set.Namespace, "--kubeconfig="+kubeconfig)
	if output, err := command.CombinedOutput(); err != nil {
		t.Fatalf("stowage move: %v\n%s", err, output)
	}
	w = s.awaitSuccessor(t, set, w.pod.UID)
	if w.require(t, "travelled"); w.pod.Spec.NodeName == from {
		t.Errorf("the pod is still on %s", from)
	}
	s.remove(t, set, w.claim, w.pod)
	s.awaitGone(t, w.volume())
	for _, node := range nodes {
		left := must.Get(filepath.Glob(s.onNode(node, "/var/lib/stowage/volumes/move-*")))(t)
		if _, err := os.Stat(s.onNode(node, "/var/lib/stowage/volumes/"+w.claim.Spec.VolumeName)); len(left) > 0 || err == nil {
			t.Errorf("node %s keeps a copy of the deleted volume", node)
		}
	}
}

func (s *site) checkWhoMayMove(t *testing.T, w *workload) {
	ctx, here := t.Context(), w.pod.Spec.NodeName
	as := func(config *rest.Config) client.Client {
		return client.NewDryRunClient(must.Get(client.New(config, client.Options{Scheme: kube.Scheme}))(t))
	}
	everything := metav1.ObjectMeta{Name: "all-of-the-group"}
	s.create(t,
		&rbacv1.ClusterRole{ObjectMeta: everything, Rules: []rbacv1.PolicyRule{
			{APIGroups: []string{api.Driver}, Resources: []string{"*"}, Verbs: []string{"*"}},
		}},
		&rbacv1.ClusterRoleBinding{
			ObjectMeta: everything, RoleRef: rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: everything.Name},
			Subjects: []rbacv1.Subject{{APIGroup: rbacv1.GroupName, Kind: rbacv1.UserKind, Name: "collector"}},
		})
	claim := api.Reference{Name: w.claim.Name, UID: w.claim.UID}
	move := &api.VolumeMove{ObjectMeta: metav1.ObjectMeta{Namespace: w.claim.Namespace, Name: claim.Name}, Spec: api.MoveSpec{Claim: claim}}
	// Without its label the controller does not see this one, and in its stage no node acts on it.
	transfer := &api.VolumeTransfer{ObjectMeta: metav1.ObjectMeta{Name: "idle"}, Spec: api.TransferSpec{
		Purpose: api.ForMove, Stage: api.Dropped, Namespace: w.claim.Namespace, Claim: claim, FromNode: here, ToNode: otherThan(here),
	}}
	forged := transfer.DeepCopy()
	s.create(t, transfer)
	defer s.remove(t, transfer)
	publish := func(node, end string) error {
		patch := client.RawPatch(types.MergePatchType, []byte(`{"status":{"`+end+`":{"key":"mine"}}}`))
		return as(s.drivers[node].config).Status().Patch(ctx, transfer.DeepCopy(), patch)
	}
	must.Do(t, publish(here, "source"))
	must.Do(t, publish(otherThan(here), "target"))

	collector, refusals := as(s.ConfigFor(t, "collector")), 0
	for _, c := range []struct {
		why string
		try func() error
	}{
		{"only a user who may update a claim", func() error { return collector.Create(ctx, move.DeepCopy()) }},
		{"only a user who may create PersistentVolumes", func() error { return collector.Create(ctx, forged.DeepCopy()) }},
		{"only its own end", func() error { return publish(here, "target") }},
		{"only its own end", func() error { return publish(otherThan(here), "source") }},
	} {
		testenv.Eventually(t, "the refusal "+c.why, func() error {
			if err := c.try(); err == nil || !strings.Contains(err.Error(), c.why) {
				return fmt.Errorf("the answer is %w", err)
			}
			return nil
		})
	}
	testenv.Eventually(t, "the nodes' two refusals in the audit log", func() error {
		if refusals += len(s.refusals(t)); refusals != 2 {
			return fmt.Errorf("it has %d", refusals)
		}
		return nil
	})
}

// With --reuse-values, Helm takes the defaults of the installed chart too.
func TestValuesFromBeforeMovesTurnThemOn(t *testing.T) {
	t.Parallel()
	output, err := helm(t, "template", "stowage", chartDir, "--kube-version="+programs.Version, "--set=moves=null")
	if err != nil || !strings.Contains(output, "--peer-address=[$(POD_IP)]:8092") || !strings.Contains(output, "volume-move-controller") {
		t.Errorf("helm ended with %v, and the moves are not on:\n%.500s", err, output)
	}
}

func TestTheDriverSeesOnlyTheDirectoriesThatItMayImport(t *testing.T) {
	t.Parallel()
	for values, want := range map[string][]string{
		"":                            nil,
		"moves.importPaths={/opt/lp}": {"--import-root=/host", "--import-path=/opt/lp", "/opt/lp at /host/opt/lp, read-only: true"},
		"moves.importPaths={/opt/lp},moves.enabled=false": nil,
	} {
		var got []string
		pod := driverPod(t, values)
		for _, arg := range pod.Containers[0].Args {
			if strings.HasPrefix(arg, "--import") {
				got = append(got, arg)
			}
		}
		for _, mount := range pod.Containers[0].VolumeMounts {
			if strings.HasPrefix(mount.MountPath, "/host") {
				got = append(got, fmt.Sprintf("%s at %s, read-only: %t", sourceOf(pod, mount), mount.MountPath, mount.ReadOnly))
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("with %q the driver has %q, want %q", values, got, want)
		}
	}
}

// wishStandby gives a claim a standby until the test ends. One of a directory volume is never whole, but has an age.
func (s *site) wishStandby(t *testing.T, claim *corev1.PersistentVolumeClaim) {
	annotate := func(value string) {
		patch := client.RawPatch(types.MergePatchType, []byte(`{"metadata":{"annotations":{"stowage.local/standby":"`+value+`"}}}`))
		must.Do(t, s.Client.Patch(s.owner.Context(), claim.DeepCopy(), patch))
	}
	annotate("1m")
	t.Cleanup(func() { annotate("off") })
}
