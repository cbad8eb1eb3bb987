package attachdetach

import (
	"maps"
	"sync"
	"time"

	"github.com/stowage/stowage/internal/rules/attachment"
)

// writeLifetime is how long a write that seemed to fail may still take effect: the API server's
// own limit for a request.
const writeLifetime = time.Minute

// memory is what the cache cannot tell. The zero value is ready.
type memory struct {
	mu sync.Mutex
	// expected holds when a disk was given to a node, until the cache shows that. Such a place is
	// read from the API server, or the disk could be given to a second node.
	expected map[attachment.Disk]map[string]time.Time
	// unwanted holds since when no pod on a node has needed a disk that is there.
	unwanted map[attachment.Disk]map[string]time.Time
}

func (m *memory) expect(disk attachment.Disk, node string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.expected == nil {
		m.expected = map[attachment.Disk]map[string]time.Time{}
	}
	if m.expected[disk] == nil {
		m.expected[disk] = map[string]time.Time{}
	}
	m.expected[disk][node] = time.Now()
}

func (m *memory) expectations(disk attachment.Disk) map[string]time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.expected[disk])
}

func (m *memory) settle(disk attachment.Disk, node string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.expected[disk], node)
	if len(m.expected[disk]) == 0 {
		delete(m.expected, disk)
	}
}

// timeUnwanted fills in how long each place has been unwanted, and forgets all others.
func (m *memory) timeUnwanted(disk attachment.Disk, places []attachment.Place, now time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	since := map[string]time.Time{}
	for i, place := range places {
		if place.Wanted || place.Attachment == nil && !attachment.Listed(place.Node, disk) {
			continue
		}
		start, known := m.unwanted[disk][place.NodeName]
		if !known {
			start = now
		}
		since[place.NodeName], places[i].UnwantedFor = start, now.Sub(start)
	}
	if m.unwanted == nil {
		m.unwanted = map[attachment.Disk]map[string]time.Time{}
	}
	m.unwanted[disk] = since
	if len(since) == 0 {
		delete(m.unwanted, disk)
	}
}
