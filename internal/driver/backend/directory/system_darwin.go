package directory

import (
	"errors"
	"os"
)

// macOS has no bind mounts, so volumes are always published as symlinks.

func canBind() bool { return false }

func checkOptions([]string) error { return nil }

func bind(_, _ string, _ []string) error { return errors.ErrUnsupported }

func unbind(string) error { return errors.ErrUnsupported }

func openNameless(string) (*os.File, error) { return nil, errors.ErrUnsupported }
