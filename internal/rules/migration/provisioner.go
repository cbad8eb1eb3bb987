package migration

import (
	"strings"
)

// Provisioner returns who stands behind the provisioner that a class names. Nothing serves an in-tree one with no driver.
func (p Plugins) Provisioner(named string) (provisioner string, served bool) {
	if driver, migrated := p.Driver(named); migrated {
		return driver, true
	}
	return named, !strings.HasPrefix(named, InTreePrefix)
}
