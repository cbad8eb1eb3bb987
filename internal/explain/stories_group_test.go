package explain

import (
	"net/http"
	"strings"

	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/testkit/must"
)

func groupStory(s scene) {
	s.create(`{apiVersion: groupsnapshot.storage.k8s.io/v1, kind: VolumeGroupSnapshot,
  metadata: {name: db, finalizers: [example.com/keep]}, spec: {source: {selector: {matchLabels: {app: db}}}}}`)
	s.apply(s.expect("", report.SnapshotNotReady, "volumegroupsnapshot/db", "matches the selector"), "their labels")
	older := s.cluster.Proxy(s.T, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.HasPrefix(r.URL.Path, "/apis/groupsnapshot.storage.k8s.io/v1/") {
				http.NotFound(w, r)
				return
			}
			next.ServeHTTP(w, r)
		})
	})
	if drawn := text(must.Get(Cluster(s.Context(), older, s.query("")))(s)); !strings.Contains(drawn, "matches the selector") {
		s.Errorf("a cluster that serves only v1beta2 gives\n%s", drawn)
	}
	if output, err := s.shell("kubectl delete volumegroupsnapshot db --wait=false -n " + s.name); err != nil {
		s.Fatal(err, output)
	}
	s.apply(s.expect("", report.Terminating, "example.com/keep"), "remove the finalizer")
	s.clear("")
}
