package programs

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
)

// maxDownload is several times the largest Kubernetes program.
const maxDownload = 1 << 30

// download fetches a program of the official release and checks it against the
// SHA-256 sum published beside it.
func (f Finder) download(ctx context.Context, version, path string) error {
	base := strings.TrimSuffix(f.ReleaseURL, "/")
	url := fmt.Sprintf("%s/v%s/bin/%s/%s/%s", base, version, runtime.GOOS, runtime.GOARCH, filepath.Base(path))
	_, _ = fmt.Fprintf(f.Progress, "Downloading %s\n", url)

	var published strings.Builder
	if err := get(ctx, url+".sha256", &published, 1<<10, io.Discard); err != nil {
		return err
	}
	want, err := parseSum(published.String())
	if err != nil {
		return fmt.Errorf("%s.sha256: %w", url, err)
	}

	partial := path + ".partial"
	file, err := os.OpenFile(partial, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o755)
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(partial) }()
	sum := sha256.New()
	if err := errors.Join(get(ctx, url, io.MultiWriter(file, sum), maxDownload, f.Progress), file.Sync(), file.Close()); err != nil {
		return err
	}
	if got := sum.Sum(nil); !bytes.Equal(got, want) {
		return fmt.Errorf("%s has the SHA-256 sum %x, but the release lists %x", url, got, want)
	}
	return os.Rename(partial, path)
}

// parseSum reads a SHA-256 sum that stands alone, or before a file's name as sha256sum prints it.
func parseSum(text string) ([]byte, error) {
	if words := strings.Fields(text); len(words) > 0 {
		if sum, err := hex.DecodeString(words[0]); err == nil && len(sum) == sha256.Size {
			return sum, nil
		}
	}
	return nil, fmt.Errorf("%.40q is not a SHA-256 sum", text)
}

func get(ctx context.Context, url string, into io.Writer, limit int64, progress io.Writer) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("get %s: %s", url, response.Status)
	}

	const step = 16 << 20
	for done := int64(0); done < limit; {
		n, err := io.CopyN(into, response.Body, min(step, limit-done))
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("get %s: %w", url, err)
		}
		done += n
		_, _ = fmt.Fprintf(progress, "  %d of %d MiB\n", done>>20, max(done, response.ContentLength)>>20)
	}
	return fmt.Errorf("get %s: it is larger than %d bytes", url, limit)
}
