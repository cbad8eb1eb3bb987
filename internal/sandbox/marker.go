//go:build linux

package sandbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/google/renameio/v2"
	kjson "sigs.k8s.io/json"
)

const (
	// oneNodeVersion is the format that has one node, served by the central controller.
	oneNodeVersion = 1
	formatVersion  = 2
)

// marker is the file that makes a directory a sandbox, and says what it is made of.
type marker struct {
	Version int `json:"version"`
	Nodes   int `json:"nodes,omitempty"`
	// Pools has, for each pool's name, the directory that the sandbox made for it.
	Pools map[string]string `json:"pools,omitempty"`
}

// parseMarker is strict, because other programs use the file's name too, and a
// purge deletes what lies beside it. The error follows that name in a sentence.
func parseMarker(data []byte) (marker, error) {
	var m marker
	unknown, err := kjson.UnmarshalStrict(data, &m)
	switch {
	case err != nil:
		return m, fmt.Errorf("is damaged, or was not written by Stowage: %w", err)
	case m.Version > formatVersion:
		return m, fmt.Errorf("has format version %d, and this Stowage reads up to version %d", m.Version, formatVersion)
	case len(unknown) > 0:
		return m, fmt.Errorf("was not written by Stowage: %w", unknown[0])
	case m.Version < oneNodeVersion:
		return m, errors.New("was not written by Stowage: it has no format version")
	case m.Version == oneNodeVersion && (m.Nodes != 0 || m.Pools != nil):
		return m, errors.New("was not written by Stowage: format version 1 has no nodes or pools")
	case m.Version == oneNodeVersion:
		m.Nodes = 1
	case m.Nodes < 1 || m.Nodes > MaxNodes:
		return m, fmt.Errorf("is damaged: it has %d nodes", m.Nodes)
	}
	for name, dir := range m.Pools {
		if !isPoolDir(dir) {
			return m, fmt.Errorf("is damaged: %q, of pool %q, is no directory that a sandbox makes", dir, name)
		}
	}
	return m, nil
}

func (s *Sandbox) readMarker() (marker, error) {
	data, err := os.ReadFile(s.path(markerFile))
	if err != nil {
		return marker{}, err
	}
	m, err := parseMarker(data)
	if err != nil {
		return marker{}, fmt.Errorf("%s %w", s.path(markerFile), err)
	}
	return m, nil
}

// writeMarker returns once the marker would survive a power cut, since what it
// names is made next.
func (s *Sandbox) writeMarker(m marker) error {
	data, err := json.Marshal(m)
	if err != nil {
		return err
	}
	if err := renameio.WriteFile(s.path(markerFile), append(data, '\n'), 0o600); err != nil {
		return err
	}
	dir, err := os.Open(s.dir)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// entries returns what a sandbox of this format keeps beside its marker. It
// touches nothing else there.
func (m marker) entries() []string {
	entries := []string{kubeconfigFile, agentDir, storeDir, clusterDir, logsDir, runDir}
	if m.Version > oneNodeVersion {
		entries = append(entries, nodesDir)
	}
	return entries
}
