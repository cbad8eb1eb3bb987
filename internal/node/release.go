//go:build linux

package node

import (
	"github.com/stowage/stowage/internal/host/loop"
	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/node/statedir"
)

// Release undoes the mounts and loop devices of an agent that is not running, and deletes nothing. To the agent
// this is a reboot. A busy mount is reported, never forced.
func Release(stateDir string) error {
	if err := mounts.UnmountBelow(stateDir); err != nil {
		return err
	}
	return loop.CloseViews(statedir.Views(stateDir))
}
