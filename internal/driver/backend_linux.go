package driver

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/backend/directory"
	"github.com/stowage/stowage/internal/driver/backend/image"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/mounts"
)

var systemCodes = []errorCode{{mounts.ErrOption, codes.InvalidArgument}, {mounts.ErrOccupied, codes.FailedPrecondition}}

// newBackends returns those that this process can run.
func newBackends(st *store.Store, symlink bool) map[store.Backend]backend.Backend {
	backends := map[store.Backend]backend.Backend{store.DirectoryBackend: directory.New(st, symlink)}
	if imageSupport() == nil {
		backends[store.ImageBackend] = image.New(st)
	}
	return backends
}

var imageSupport = sync.OnceValue(func() error {
	if !mounts.Permitted() {
		return errors.New("the image back end (loop mode) needs root with CAP_SYS_ADMIN; the directory back end does not")
	}
	if _, err := os.Stat("/dev/loop-control"); err != nil {
		return fmt.Errorf("the image back end (loop mode) needs the kernel's loop module: %w", err)
	}
	return nil
})
