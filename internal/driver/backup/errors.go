//go:build linux || darwin

package backup

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/blob"
	"github.com/minio/minio-go/v7"

	"github.com/stowage/stowage/internal/driver/store"
)

// What can be wrong with a repository.
var (
	ErrPassword     = errors.New("the password is wrong")
	ErrRefused      = errors.New("the S3 server refuses the keys, or they lack a right")
	ErrMissing      = errors.New("the bucket or directory does not exist")
	ErrNoRepository = errors.New("there is no repository at that place")
	ErrUnreachable  = errors.New("the repository cannot be reached")
	ErrFull         = errors.New("the repository is full")
	ErrDamaged      = errors.New("an object in the repository is damaged or missing")
	ErrNoBackup     = errors.New("there is no such backup")
)

// errStorage marks a failure of the storage that has no better name. It says nothing of what is stored.
var errStorage = errors.New("the repository's storage failed")

var causes = []error{ErrPassword, ErrRefused, ErrMissing, ErrNoRepository, ErrUnreachable, ErrFull, ErrDamaged, ErrNoBackup, errStorage}

func named(err error) bool {
	is := func(cause error) bool { return errors.Is(err, cause) }
	return err == nil || is(context.Canceled) || slices.ContainsFunc(causes, is)
}

// storageFailure names the cause of an error of the bucket or directory.
func storageFailure(err error) error {
	if named(err) || errors.Is(err, blob.ErrBlobNotFound) || errors.Is(err, blob.ErrInvalidRange) {
		return err
	}
	answer, _ := errors.AsType[minio.ErrorResponse](err)
	_, network := errors.AsType[*url.Error](err)
	cause := errStorage
	switch {
	case answer.Code == "NoSuchBucket":
		cause = ErrMissing
	case store.IsFull(err), answer.StatusCode == http.StatusInsufficientStorage, strings.Contains(answer.Code, "Quota"):
		cause = ErrFull
	case errors.Is(err, blob.ErrInvalidCredentials), answer.StatusCode == http.StatusForbidden:
		cause = ErrRefused
	case network, errors.Is(err, context.DeadlineExceeded), answer.StatusCode == http.StatusServiceUnavailable:
		cause = ErrUnreachable
	}
	// The cause stays text, or a full repository would pass for a full pool.
	return fmt.Errorf("%w (%s)", cause, err.Error())
}

// readFailure names an error of reading. If the storage gave the bytes, they were wrong.
func readFailure(err error) error {
	switch {
	case named(err):
		return err
	case errors.Is(err, repo.ErrInvalidPassword):
		return ErrPassword
	}
	return fmt.Errorf("%w (%s)", ErrDamaged, err.Error())
}
