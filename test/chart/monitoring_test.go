//go:build linux

package chart

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	dto "github.com/prometheus/client_model/go"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/yaml"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

func TestAlertsFireForTheirFaults(t *testing.T) {
	t.Parallel()
	const cases = "testdata/alerts_test.yaml"
	rules, err := os.ReadFile(filepath.Join(chartDir, "files", "alerts.yaml"))
	must.Do(t, err)
	for _, name := range []string{cases, "../../docs/operate.md"} {
		content, err := os.ReadFile(name)
		must.Do(t, err)
		for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllSubmatch(rules, -1) {
			if !bytes.Contains(content, alert[1]) {
				t.Errorf("%s lacks the alert %s", name, alert[1])
			}
		}
	}

	promtool := exec.Command("promtool", "test", "rules", cases)
	if promtool.Err != nil {
		t.Skip("needs Prometheus's promtool on PATH")
	}
	if output, err := promtool.CombinedOutput(); err != nil {
		t.Errorf("%s: %v\n%s", promtool, err, output)
	}
}

func (p *pod) metricsURL() string {
	return p.containers[len(p.containers)-1].url("https", "metrics", "/metrics")
}

func (s *site) scrape(t *testing.T, p *pod) map[string]*dto.MetricFamily {
	metrics, err := testhost.Scrape(p.metricsURL(), s.credentials(t, "stowage-metrics-reader", nil).BearerToken)
	must.Do(t, err)
	return metrics
}

var (
	// Every metric in a query is selected by its job, which is what tells it from a function.
	selector   = regexp.MustCompile(`(\w+)\{(job="stowage"[^}]*)\}`)
	matcher    = regexp.MustCompile(`(\w+)[=!]`)
	grouping   = regexp.MustCompile(`by \(([^)]*)\)`)
	unselected = regexp.MustCompile(`\b[a-z]+_\w+\b[^({\w]`)
)

func (s *site) checkMonitoring(t *testing.T) {
	for token, status := range map[string]string{"": "401", s.replicas[0].config.BearerToken: "403"} {
		if _, err := testhost.Get(s.drivers[nodes[0]].metricsURL(), token); err == nil || !strings.Contains(err.Error(), ": "+status) {
			t.Errorf("a stranger asked for metrics and got %v, want %s", err, status)
		}
	}

	// A count by label exists only while there is something to count.
	waiting := testhost.Claim(s.Namespace(t), "waiting", "stowage", size)
	s.create(t, waiting)
	s.await(t, waiting, "wait", func() bool { return waiting.Status.Phase == corev1.ClaimPending })
	s.create(t, &api.SnapshotSchedule{
		ObjectMeta: metav1.ObjectMeta{Namespace: waiting.Namespace, Name: "yearly"}, Spec: api.ScheduleSpec{Schedule: "@yearly"},
	})
	all := queries(t)
	testenv.Eventually(t, "every metric to be served", func() error {
		served := s.servedLabels(t)
		for _, query := range all {
			if err := checkQuery(query, served); err != nil {
				return fmt.Errorf("%s: %w", query, err)
			}
		}
		return nil
	})
}

// servedLabels returns the labels of each series, with those that Prometheus adds.
func (s *site) servedLabels(t *testing.T) map[string]sets.Set[string] {
	target := sets.New("job", "component", "node")
	served := map[string]sets.Set[string]{"up": target}
	for _, p := range s.pods() {
		for name, family := range s.scrape(t, p) {
			labels := target.Clone()
			for _, label := range family.GetMetric()[0].GetLabel() {
				labels.Insert(label.GetName())
			}
			if family.GetType() == dto.MetricType_HISTOGRAM {
				served[name+"_count"], served[name+"_sum"], served[name+"_bucket"] = labels, labels, labels.Clone().Insert("le")
			} else {
				served[name] = labels
			}
		}
	}
	return served
}

func checkQuery(query string, served map[string]sets.Set[string]) error {
	if strings.Contains(query, "kubelet_volume_stats_") {
		// No process of the chart serves these.
		return nil
	}
	selectors := selector.FindAllStringSubmatch(query, -1)
	if len(selectors) == 0 || unselected.MatchString(grouping.ReplaceAllString(query, "")+" ") {
		return fmt.Errorf("a metric is not selected by its job")
	}
	var grouped []string
	for _, by := range grouping.FindAllStringSubmatch(query, -1) {
		grouped = append(grouped, strings.Split(by[1], ", ")...)
	}
	for _, s := range selectors {
		wanted := slices.Clone(grouped)
		for _, m := range matcher.FindAllStringSubmatch(s[2], -1) {
			wanted = append(wanted, m[1])
		}
		if labels, ok := served[s[1]]; !ok {
			return fmt.Errorf("no process serves %s", s[1])
		} else if !labels.HasAll(wanted...) {
			return fmt.Errorf("%s has the labels %v, not %v", s[1], sets.List(labels), wanted)
		}
	}
	return nil
}

func queries(t *testing.T) []string {
	type expressions []struct{ Expr string }
	var all []string
	for _, name := range []string{"alerts.yaml", "dashboard.json"} {
		content, err := os.ReadFile(filepath.Join(chartDir, "files", name))
		must.Do(t, err)
		var file struct {
			Groups, Panels []struct{ Rules, Targets expressions }
		}
		must.Do(t, yaml.Unmarshal(content, &file))
		before := len(all)
		for _, part := range slices.Concat(file.Groups, file.Panels) {
			for _, e := range slices.Concat(part.Rules, part.Targets) {
				all = append(all, e.Expr)
			}
		}
		if len(all) == before {
			t.Fatalf("%s has no queries", name)
		}
	}
	return all
}
