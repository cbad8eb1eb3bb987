// Package usage reads how full the mounted claims are, from the statistics of their nodes.
//
// A kubelet is asked through the API server, which needs the right to get nodes/proxy. It answers from memory, and
// measures each pod's volumes every one to two minutes (volumeStatsAggPeriod, with as much jitter again).
// The agent, stowage node, measures when it is asked.
package usage

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/rules/amount"
)

const (
	// DefaultTimeout is how long a node has to answer.
	DefaultTimeout = 3 * time.Second

	nodesAtOnce    = 128
	maxSummarySize = 64 << 20
)

// ErrForbidden is in the error of a node that the caller may not ask.
var ErrForbidden = errors.New("reading its statistics needs the right to get nodes/proxy")

// Reading is one measurement of a mounted claim.
type Reading struct {
	Node string
	// Time is when the volume was measured, by its node's clock.
	Time          time.Time
	Bytes, Inodes amount.Fill
	// HealthKnown is false if the node said nothing of the volume's health, as most kubelets do.
	HealthKnown bool
	Problems    []Problem
}

// Problem is something that a driver found wrong with a volume.
type Problem struct {
	// Reason is one CamelCase word.
	Reason  string `json:"reason"`
	Message string `json:"message"`
}

// Report is what some nodes answered.
type Report struct {
	// Claims lacks those that are not mounted, and those whose driver gives no statistics.
	Claims map[types.NamespacedName]Reading
	// Silent holds the reason for each node that gave no statistics.
	Silent map[string]error
}

// Reader asks nodes for their statistics.
type Reader struct {
	// Timeout replaces DefaultTimeout.
	Timeout time.Duration

	config *rest.Config
	api    *http.Client
	server *url.URL
}

// NewReader returns a reader with the credentials of config.
func NewReader(config *rest.Config) (*Reader, error) {
	config = rest.CopyConfig(config)
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, err
	}
	api, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	// A node must not send the caller's credentials elsewhere.
	api = &http.Client{Transport: api.Transport, CheckRedirect: stayPut}
	return &Reader{config: config, api: api, server: server}, nil
}

func stayPut(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }

// Read asks the nodes at the same time. A name may be given twice.
func (r *Reader) Read(ctx context.Context, nodes []string) Report {
	report := Report{Claims: map[types.NamespacedName]Reading{}, Silent: map[string]error{}}
	if len(nodes) == 0 {
		return report
	}
	ports := r.agentPorts(ctx)
	var (
		mu    sync.Mutex
		group errgroup.Group
	)
	group.SetLimit(nodesAtOnce)
	for _, node := range slices.Compact(slices.Sorted(slices.Values(nodes))) {
		group.Go(func() error {
			summary, err := r.ask(ctx, node, ports[node])
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				report.Silent[node] = err
			} else {
				summary.addTo(report.Claims, node)
			}
			return nil
		})
	}
	_ = group.Wait()
	return report
}

func (r *Reader) ask(ctx context.Context, node string, agentPort uint16) (summary Summary, err error) {
	client, address := r.api, r.server.JoinPath("api/v1/nodes", url.PathEscape(node), "proxy", SummaryPath)
	if agentPort != 0 {
		if client, address, err = r.agent(node, agentPort); err != nil {
			return summary, err
		}
	}
	err = r.get(ctx, client, address, &summary)
	return summary, err
}

func (r *Reader) get(ctx context.Context, client *http.Client, address *url.URL, into any) error {
	timeout := cmp.Or(r.Timeout, DefaultTimeout)
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address.String(), nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err == nil {
		err = errors.Join(decode(response, into), response.Body.Close())
	}
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("no answer within %s", timeout)
	}
	if failure, wrapped := errors.AsType[*url.Error](err); wrapped {
		return failure.Err
	}
	return err
}

func decode(response *http.Response, into any) error {
	switch response.StatusCode {
	case http.StatusOK:
		return json.NewDecoder(io.LimitReader(response.Body, maxSummarySize)).Decode(into)
	case http.StatusForbidden:
		return ErrForbidden
	}
	text, _ := io.ReadAll(io.LimitReader(response.Body, 1024))
	var status metav1.Status
	_ = json.Unmarshal(text, &status)
	return errors.New(cmp.Or(status.Message, strings.TrimSpace(string(text)), response.Status))
}
