//go:build linux

package node_test

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/host/loop"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/usage"
)

const withStatistics = "--stats-address=127.0.0.1:0"

func (r *rig) statistics(as *rest.Config, node string) usage.Report {
	reader := must.Get(usage.NewReader(as))(r)
	reader.Timeout = testenv.Patience
	return reader.Read(r.Context(), []string{node})
}

func (r *rig) reads(claim, what string, holds func(usage.Reading) bool) (reading usage.Reading) {
	r.Helper()
	r.eventually(claim+" to be "+what, func() error {
		report := r.statistics(r.cluster.Config, r.node)
		reading = report.Claims[types.NamespacedName{Namespace: r.ns, Name: claim}]
		return expect(holds(reading), "the report is %+v", report)
	})
	return reading
}

func (r *rig) suffers(claim, reason, text string) {
	r.Helper()
	r.reads(claim, reason, func(reading usage.Reading) bool {
		return slices.ContainsFunc(reading.Problems, func(p usage.Problem) bool {
			return p.Reason == reason && strings.Contains(p.Message, text)
		})
	})
}

func healthy(reading usage.Reading) bool {
	return reading.Bytes.Known() && reading.HealthKnown && len(reading.Problems) == 0
}

func TestStatisticsFollowAVolumeThroughItsTroubles(t *testing.T) {
	r := newRig(t).withDriver().start(withStatistics)
	image := r.path("store", "volumes", r.disk("data").id(), "disk.img")
	pod := r.podWith("app", "data")
	empty := r.reads("data", "healthy", healthy)
	must.Do(r, writeThrough(r.at("app", "data", "file"), make([]byte, 4<<20)))
	r.reads("data", "fuller by the file", func(now usage.Reading) bool {
		return now.Bytes.Used >= empty.Bytes.Used+4<<20 && now.Inodes.Used == empty.Inodes.Used+1 && now.Time.After(empty.Time)
	})

	device := must.Get(loop.Find(image))(r)[0]
	must.Do(r, os.WriteFile("/sys/fs/ext4/"+device.Name()+"/trigger_fs_error", []byte("test"), 0))
	r.suffers("data", "FilesystemErrors", "")
	r.suffers("data", "FilesystemReadOnly", "")

	r.reboot()
	must.Do(r, os.Rename(image, image+".away"))
	r.start()
	r.event("app", "FailedMount", "disk.img")
	r.suffers("data", "FailedMount", "disk.img")
	must.Do(r, os.Rename(image+".away", image))
	r.reads("data", "healthy", healthy)

	r.mounted("app")
	sleep := exec.Command("sleep", "600")
	sleep.Dir = r.at("app", "data")
	holder := testenv.StartCommand(t, sleep)
	r.delete(pod)
	named := fmt.Sprintf("; held by process %d (sleep)", holder.Pid())
	r.event("app", "FailedUnmount", named)
	r.suffers("data", "FailedUnmount", named)
	holder.Kill()
	r.finish()
}

func TestStatisticsAreOnlyForThoseWhoMayProxyToTheNode(t *testing.T) {
	r := newRig(t, asOrdinaryUser).start(withStatistics)
	r.ready()
	answer := func(as *rest.Config) error { return r.statistics(as, r.node).Silent[r.node] }
	r.eventually("an administrator is answered", func() error { return answer(r.cluster.Config) })

	account := &corev1.ServiceAccount{ObjectMeta: r.meta("reader")}
	role := &rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: r.ns}, Rules: []rbacv1.PolicyRule{
		{APIGroups: []string{""}, Resources: []string{"nodes"}, Verbs: []string{"list"}},
	}}
	r.create(account, role, &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: r.ns}, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: role.Name},
		Subjects: []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: r.ns, Name: account.Name}, {Kind: "Group", Name: r.ns}},
	})
	token := &authenticationv1.TokenRequest{}
	must.Do(r, r.cluster.Client.SubResource("token").Create(r.Context(), account, token))
	byToken := rest.AnonymousClientConfig(r.cluster.Config)
	byToken.BearerToken = token.Status.Token
	callers := []*rest.Config{byToken, r.cluster.ConfigFor(t, "someone", r.ns)}
	for _, caller := range callers {
		// Until the role is in force, the refusal would be the API server's.
		api := must.Get(rest.HTTPClientFor(caller))(r)
		r.eventually("the caller may list nodes", func() error {
			response := must.Get(api.Get(caller.Host + "/api/v1/nodes"))(r)
			return errors.Join(response.Body.Close(), expect(response.StatusCode == http.StatusOK, "%s", response.Status))
		})
		r.check(errors.Is(answer(caller), usage.ErrForbidden), "a caller without the right got %v", answer(caller))
	}
	role.Rules = append(role.Rules, rbacv1.PolicyRule{
		APIGroups: []string{""}, Resources: []string{"nodes/proxy"}, ResourceNames: []string{r.node}, Verbs: []string{"get"},
	})
	must.Do(r, r.cluster.Client.Update(r.Context(), role))
	for _, caller := range callers {
		r.eventually("a caller with the right is answered", func() error { return answer(caller) })
	}

	// A port outlives its agent in the label, and another may have it by then.
	own := r.nodeObject()
	r.get(own)
	gone := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: r.node + "-gone", Labels: own.Labels}}
	r.create(gone)
	err := r.statistics(r.cluster.Config, gone.Name).Silent[gone.Name]
	r.check(err != nil && strings.Contains(err.Error(), "is \"system:node:"+r.node), "another node's agent was believed: %v", err)
}
