package csiclient

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Outcome is what a call's result says about its effect.
type Outcome int

const (
	// Done means that the call succeeded.
	Done Outcome = iota
	// MayHaveHappened means that no answer came, or that the driver is still at work. The call
	// must be repeated until it is answered, or undone.
	MayHaveHappened
	// Final means that the driver refused, and has nothing under way. It may agree later.
	Final
	// Infeasible is Final, and the same request will not succeed until somebody changes something.
	Infeasible
)

// Classify says what the error of a Driver's call means. An error from elsewhere proves nothing
// about the driver, so it counts as MayHaveHappened.
func Classify(err error) Outcome {
	if err == nil {
		return Done
	}
	var answer *Error
	if !errors.As(err, &answer) {
		return MayHaveHappened
	}
	switch answer.Code {
	case codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.Aborted:
		return MayHaveHappened
	case codes.InvalidArgument, codes.OutOfRange, codes.NotFound, codes.Unimplemented:
		return Infeasible
	default:
		return Final
	}
}

// Error is a failed call. Its text is fit for logs and events. status.Code reads its code.
type Error struct {
	Method  string
	Code    codes.Code
	Message string
}

func (e *Error) Error() string { return fmt.Sprintf("%s: %s: %s", e.Method, e.Code, e.Message) }

// GRPCStatus makes the error known to package status.
func (e *Error) GRPCStatus() *status.Status { return status.New(e.Code, e.Message) }

// newError keeps the request's secrets out of the message, since some drivers quote the request.
func newError(method string, err error, secrets map[string]string) *Error {
	// Longest first, so that a secret which begins with another goes whole.
	values := slices.SortedFunc(maps.Values(secrets), func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	var pairs []string
	for _, value := range values {
		value = strings.TrimSpace(value)
		if value != "" {
			pairs = append(pairs, value, "[secret]")
		}
	}
	s := status.Convert(err)
	return &Error{Method: method, Code: s.Code(), Message: strings.NewReplacer(pairs...).Replace(s.Message())}
}
