package driver

import (
	"errors"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/backend/directory"
	"github.com/stowage/stowage/internal/driver/store"
)

var systemCodes []errorCode

func newBackends(st *store.Store, symlink bool) map[store.Backend]backend.Backend {
	return map[store.Backend]backend.Backend{store.DirectoryBackend: directory.New(st, symlink)}
}

func imageSupport() error { return errors.New("the image back end (loop mode) needs Linux") }
