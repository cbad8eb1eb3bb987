//go:build linux

package sandbox

import (
	"encoding/json"
	"regexp"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
)

func FuzzOnlyOurOwnMarkerIsAccepted(f *testing.F) {
	for _, text := range []string{
		`{"version":1}`, `{"version":2,"nodes":3}`, `{"version":2}`, `{"version":3}`, `{"Version":1}`, `{"version":1,"a":0}`,
		`{"version":1,"nodes":2}`, `{"version":2,"nodes":1,"pools":{"a":"/home"}}`, `{}`, `null`, ``,
		`{"version":2,"nodes":1,"pools":{"a":"/mnt/stowage-sandbox-1"}}`, `{"version":2,"nodes":1,"pools":{"a":"stowage-sandbox-1"}}`,
	} {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := parseMarker(data)
		if err != nil {
			return
		}
		var fields map[string]json.RawMessage
		must.Do(t, json.Unmarshal(data, &fields))
		version := string(fields["version"])
		delete(fields, "version")
		delete(fields, "nodes")
		delete(fields, "pools")
		if len(fields) > 0 || version != "1" && version != "2" || m.Nodes < 1 || version == "1" && m.Nodes > 1 {
			t.Errorf("%q is taken for a sandbox", data)
		}
		for _, dir := range m.Pools {
			if !regexp.MustCompile(`^(?s)(/.*)?/stowage-sandbox-[^/]*$`).MatchString(dir) {
				t.Errorf("%q would have a purge delete %q", data, dir)
			}
		}
	})
}
