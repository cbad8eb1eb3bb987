package modifier_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestMain(m *testing.M) { testworld.Main(m) }

type (
	claim  = corev1.PersistentVolumeClaim
	volume = corev1.PersistentVolume
)
