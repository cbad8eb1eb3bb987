//go:build linux

package statedir

import (
	"os"
	"strings"
)

// SaveManifest keeps the last good text of a static manifest.
func (d *Dir) SaveManifest(name string, text []byte) error {
	return d.write(d.path("manifests", name), text)
}

// ForgetManifest undoes SaveManifest.
func (d *Dir) ForgetManifest(name string) error { return remove(d.path("manifests", name)) }

// Manifests returns the saved texts by name. One that cannot be read is empty.
func (d *Dir) Manifests() (map[string][]byte, error) {
	files, err := os.ReadDir(d.path("manifests"))
	if err != nil {
		return nil, err
	}
	texts := map[string][]byte{}
	for _, file := range files {
		if strings.HasPrefix(file.Name(), ".") {
			// It is left of a write that was cut short, and does no harm if it stays.
			_ = d.ForgetManifest(file.Name())
			continue
		}
		texts[file.Name()], _ = readRegular(d.path("manifests", file.Name()))
	}
	return texts, nil
}
