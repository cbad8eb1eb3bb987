//go:build linux

package bench

import (
	"bufio"
	"bytes"
	"regexp"
	"strconv"
	"time"

	"github.com/stowage/stowage/internal/testkit/must"
)

// requestCounts is what the API server has served for the kinds that volume
// controllers touch.
type requestCounts struct{ all, writes, conflicts int }

var requestSeries = regexp.MustCompile(`^apiserver_request_total\{code="(\d+)".*` +
	`resource="(?:persistentvolume\w*|events|pods|nodes|volumeattachments)".*verb="(\w+)".*\} (\S+)$`)

func (a *arena) requests() (counts requestCounts) {
	page := must.Value(a.core.RESTClient().Get().AbsPath("/metrics").DoRaw(a.b.Context()))
	for lines := bufio.NewScanner(bytes.NewReader(page)); lines.Scan(); {
		series := requestSeries.FindStringSubmatch(lines.Text())
		if series == nil || series[2] == "WATCH" {
			continue
		}
		n := int(must.Value(strconv.ParseFloat(series[3], 64)))
		counts.all += n
		if series[2] != "GET" && series[2] != "LIST" {
			counts.writes += n
		}
		if series[1] == "409" {
			counts.conflicts += n
		}
	}
	return counts
}

// awaitCalm returns once the controllers have stopped asking for anything.
func (a *arena) awaitCalm() {
	for before, now := -1, a.requests().all; now != before; before, now = now, a.requests().all {
		time.Sleep(3 * time.Second)
	}
}
