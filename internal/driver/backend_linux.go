package driver

import (
	"errors"
	"fmt"
	"os"

	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver/backend/directory"
	"github.com/stowage/stowage/internal/driver/backend/image"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/mounts"
)

var systemCodes = []errorCode{{mounts.ErrOption, codes.InvalidArgument}, {mounts.ErrOccupied, codes.FailedPrecondition}}

func newBackend(st *store.Store, symlink bool) backend {
	if st.Mode == ModeLoop {
		return image.New(st)
	}
	return directory.New(st, symlink)
}

func loopSupport() error {
	if !mounts.Permitted() {
		return errors.New("loop mode needs root with CAP_SYS_ADMIN; directory mode does not")
	}
	if _, err := os.Stat("/dev/loop-control"); err != nil {
		return fmt.Errorf("loop mode needs the kernel's loop module: %w", err)
	}
	return nil
}
