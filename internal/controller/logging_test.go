package controller

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

func TestAConflictAloneIsNotLoggedAsAnError(t *testing.T) {
	conflict := apierrors.NewConflict(corev1.Resource("persistentvolumeclaims"), "data", errors.New("changed"))
	for err, logged := range map[error]bool{
		conflict:                           false,
		fmt.Errorf("let go: %w", conflict): false,
		errors.New("no disk"):              true,
		fmt.Errorf("grow: %w", errors.Join(errors.New("no disk"), conflict)): true,
	} {
		var output bytes.Buffer
		logr.FromSlogHandler(untilStopped{Handler: slog.NewTextHandler(&output, nil)}).Error(err, "Reconciler error")
		if strings.Contains(output.String(), "level=ERROR") != logged {
			t.Errorf("%v was logged as %q", err, &output)
		}
	}
}
