//go:build linux || darwin

package driver

import (
	"maps"
	"slices"

	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/rules/keep"
)

// class is what a StorageClass's parameters ask for.
type class struct {
	pool string
	// backend is empty where the class leaves the choice to the driver.
	backend     store.Backend
	thin        bool
	keepDeleted string
}

func parseClass(parameters map[string]string) (class, error) {
	if err := checkKeys(parameters, "backend", keep.Parameter, "pool", "thin"); err != nil {
		return class{}, err
	}
	c := class{pool: DefaultPool}
	for _, key := range slices.Sorted(maps.Keys(parameters)) {
		switch value := parameters[key]; key {
		case "thin":
			if value != "true" && value != "false" {
				return class{}, invalid(`parameter "thin" is %.40q: want "true" or "false"`, value)
			}
			c.thin = value == "true"
		case "backend":
			c.backend = store.Backend(value)
			if c.backend != store.ImageBackend && c.backend != store.DirectoryBackend {
				return class{}, invalid(`parameter "backend" is %.40q: want "image" or "directory"`, value)
			}
		case "pool":
			if err := CheckPoolName(value); err != nil {
				return class{}, invalid(`parameter "pool": %v`, err)
			}
			c.pool = value
		case keep.Parameter:
			if _, err := keep.Parse(value); err != nil {
				return class{}, invalid("%v", err)
			}
			c.keepDeleted = value
		}
	}
	return c, nil
}

// context returns what the volume's PersistentVolume keeps of the class.
func (c class) context() map[string]string {
	kept := map[string]string{}
	if c.pool != DefaultPool {
		kept["pool"] = c.pool
	}
	if c.keepDeleted != "" {
		kept[keep.Parameter] = c.keepDeleted
	}
	return kept
}
