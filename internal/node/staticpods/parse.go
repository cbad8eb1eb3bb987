package staticpods

import (
	"bytes"
	"fmt"
	"io"
	"os"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/controller/kit/contain"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

const largestManifest = 4 << 20

func readFile(path string) ([]byte, error) {
	// Opening a FIFO would block.
	if info, err := os.Stat(path); err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	text, err := io.ReadAll(io.LimitReader(file, largestManifest+1))
	if len(text) > largestManifest {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, largestManifest>>20)
	}
	return text, err
}

// parse returns the pods of a manifest, all or none.
func parse(path string, text []byte, node string) (pods []*corev1.Pod, err error) {
	panicked := contain.Panic(func() error {
		pods, err = decode(path, text, node)
		return nil
	})
	if panicked != nil {
		return nil, fmt.Errorf("%s: %w", path, panicked)
	}
	return pods, err
}

func decode(path string, text []byte, node string) ([]*corev1.Pod, error) {
	objects, err := manifest.Parse(path, bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	if len(objects) == 0 {
		return nil, fmt.Errorf("%s holds no pod", path)
	}
	var pods []*corev1.Pod
	for _, object := range objects {
		if object.GVK != corev1.SchemeGroupVersion.WithKind("Pod") {
			return nil, object.Errorf("a static manifest holds only pods of apiVersion v1")
		}
		pod := &corev1.Pod{}
		if err := object.Decode(pod); err != nil {
			return nil, err
		}
		if err := podvolumes.AdmitStatic(pod, node); err != nil {
			return nil, object.Errorf("%w", err)
		}
		pods = append(pods, pod)
	}
	return pods, nil
}
