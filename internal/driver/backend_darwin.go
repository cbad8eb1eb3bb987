package driver

import (
	"errors"

	"github.com/stowage/stowage/internal/driver/backend/directory"
	"github.com/stowage/stowage/internal/driver/store"
)

var systemCodes []errorCode

func newBackend(st *store.Store, symlink bool) backend { return directory.New(st, symlink) }

func loopSupport() error { return errors.New("loop mode needs Linux") }
