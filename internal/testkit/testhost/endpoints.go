package testhost

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"sync/atomic"
	"testing"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/stowage/stowage/internal/testkit/testenv"
)

// These ports lie below those of test clusters and of outgoing connections, so
// neither takes one while its process is being restarted.
const firstPort, ports = 2000, 10000

var (
	portOffset = rand.IntN(ports)
	portsTried atomic.Int32
)

// FreePort returns a port of 127.0.0.1 that nothing listens on, and never the same twice.
func FreePort(tb testing.TB) string {
	tb.Helper()
	for n := portsTried.Add(1); n < ports; n = portsTried.Add(1) {
		port := strconv.Itoa(firstPort + (portOffset+int(n))%ports)
		if listener, err := net.Listen("tcp", "127.0.0.1:"+port); err == nil && listener.Close() == nil {
			return port
		}
	}
	tb.Fatal("no port is free")
	return ""
}

// The processes sign their own certificates.
var client = http.Client{
	Timeout:   testenv.Patience,
	Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{InsecureSkipVerify: true}},
}

// Get returns the body of a page, and an error with the status unless that is
// 200. The token may be empty.
func Get(url, token string) ([]byte, error) {
	request, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", url, response.Status, body)
	}
	return body, err
}

// Scrape returns the metrics at url, by name.
func Scrape(url, token string) (map[string]*dto.MetricFamily, error) {
	body, err := Get(url, token)
	if err != nil {
		return nil, err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	return parser.TextToMetricFamilies(bytes.NewReader(body))
}
