package explain

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

var manyClaims = flag.Int("claims", 2*input.PageSize+1, "how many claims to count requests for")

func TestOnlyListsAndInPages(t *testing.T) {
	cluster := testcluster.Shared(t)
	s := scene{T: t, cluster: cluster, name: cluster.Namespace(t)}
	var requests atomic.Int32
	counted := cluster.Proxy(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if requests.Add(1); r.Method != http.MethodGet || !r.URL.Query().Has("limit") {
				t.Errorf("%s %s is not a paged list", r.Method, r.URL)
			}
			next.ServeHTTP(w, r)
		})
	})
	_, err := Cluster(t.Context(), counted, s.query(""))
	must.Do(s, err)
	forNone := int(requests.Swap(0))

	var group errgroup.Group
	group.SetLimit(32)
	for i := range *manyClaims {
		group.Go(func() error {
			_, err := cluster.Clientset.CoreV1().PersistentVolumeClaims(s.name).Create(t.Context(), &corev1.PersistentVolumeClaim{
				ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("c", i)},
				Spec: corev1.PersistentVolumeClaimSpec{
					StorageClassName: new("absent"), AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
					Resources: corev1.VolumeResourceRequirements{
						Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")},
					},
				},
			}, metav1.CreateOptions{})
			return err
		})
	}
	must.Do(s, group.Wait())
	result, err := Cluster(t.Context(), counted, s.query(""))
	must.Do(s, err)
	if got, want := int(requests.Load()), forNone+(*manyClaims-1)/input.PageSize; got != want || len(result.Findings) != *manyClaims {
		t.Errorf("%d requests and %d findings, want %d and %d", got, len(result.Findings), want, *manyClaims)
	}
	if lines := strings.Count(text(result), "\n"); lines > 120 {
		t.Errorf("one cause takes %d lines", lines)
	}
}

func TestWorksAsAKubectlPlugin(t *testing.T) {
	cluster := testcluster.Shared(t)
	s := scene{T: t, cluster: cluster, name: cluster.Namespace(t), home: t.TempDir()}
	s.create(claim("data", ""))
	plugins := t.TempDir()
	run := func(args string, wantCode int) string {
		t.Helper()
		output, err := s.shell(fmt.Sprintf("ln -sf %s %s && PATH=%s:$PATH kubectl stowage explain %s",
			testenv.Binary(t), filepath.Join(plugins, "kubectl-stowage"), plugins, s.expand(args)))
		code := 0
		if exit, ok := errors.AsType[*exec.ExitError](err); ok {
			code = exit.ExitCode()
		}
		if code != wantCode {
			t.Fatalf("%s: exit code %d, want %d\n%s", args, code, wantCode, output)
		}
		return output
	}

	var result report.Report
	must.Do(s, json.Unmarshal([]byte(run("-n @ pvc data -o json --kubeconfig "+cluster.Kubeconfig, 1)), &result))
	if f := result.Findings[0]; f.Cause != report.ClassMissing ||
		f.Object != (input.Ref{Kind: input.KindClaim, Namespace: s.name, Name: "data"}) {
		t.Errorf("finding is %+v", f)
	}
	for args, want := range map[string]struct {
		code int
		text string
	}{
		"-n kube-public":   {0, "No storage is stuck among 0 claims"},
		"-n @ pvc/dtaa":    {2, "did you mean data?"},
		"-n @ --as nobody": {2, "forbidden"},
	} {
		if output := run(args, want.code); !strings.Contains(output, want.text) || strings.Contains(output, "\x1b") {
			t.Errorf("%s prints %q, want %q and no colour", args, output, want.text)
		}
	}
}
