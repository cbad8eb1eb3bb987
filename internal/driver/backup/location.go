//go:build linux || darwin

package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/blob/filesystem"
	"github.com/kopia/kopia/repo/blob/s3"
)

// The settings of a repository, as environment variables or as the keys of a Secret.
const (
	PasswordSetting  = "STOWAGE_BACKUP_PASSWORD"
	AccessKeySetting = "AWS_ACCESS_KEY_ID"
	SecretKeySetting = "AWS_SECRET_ACCESS_KEY"
	TokenSetting     = "AWS_SESSION_TOKEN"
	// CASetting names a file in the environment, and holds the certificates themselves in a Secret.
	CASetting = "AWS_CA_BUNDLE"
)

// Location is where a repository lies, and what opens it.
type Location struct {
	// URL holds no secret.
	URL      string
	password string
	// Either dir is set, or bucket.
	dir    string
	bucket s3.Options
}

// Locate reads a repository's URL, and its settings from the files in secretDir or, if that is empty, from the environment.
func Locate(address, secretDir string) (Location, error) {
	l, err := ParseURL(address)
	if err != nil {
		return l, err
	}
	where := "the environment"
	if secretDir != "" {
		where = secretDir
	}
	values := map[string]string{}
	for _, name := range []string{PasswordSetting, AccessKeySetting, SecretKeySetting, TokenSetting, CASetting} {
		if values[name], err = setting(secretDir, name); err != nil {
			return l, fmt.Errorf("read %s: %w", name, err)
		}
	}
	l.password, l.bucket.RootCA = values[PasswordSetting], []byte(values[CASetting])
	l.bucket.AccessKeyID, l.bucket.SecretAccessKey = values[AccessKeySetting], values[SecretKeySetting]
	l.bucket.SessionToken = values[TokenSetting]
	switch {
	case l.password == "":
		return l, fmt.Errorf("the repository needs a password, and there is no default one: set %s in %s", PasswordSetting, where)
	case l.dir == "" && (l.bucket.AccessKeyID == "" || l.bucket.SecretAccessKey == ""):
		// Without both, kopia would ask the cloud's metadata service.
		return l, fmt.Errorf("an S3 repository needs its keys: set %s and %s in %s", AccessKeySetting, SecretKeySetting, where)
	}
	return l, nil
}

func setting(secretDir, name string) (string, error) {
	path := filepath.Join(secretDir, name)
	if secretDir == "" {
		path = os.Getenv(name)
		if name != CASetting || path == "" {
			return path, nil
		}
	}
	data, err := os.ReadFile(path)
	if secretDir != "" && errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	// An editor or echo ends a file with a line break, which nobody types as part of a password.
	return strings.TrimRight(strings.TrimPrefix(string(data), "\ufeff"), "\r\n"), err
}

// ParseURL reads a directory's path, or s3://BUCKET/PREFIX?endpoint=URL&region=REGION. Its errors quote nothing, which might be a key.
func ParseURL(address string) (Location, error) {
	const form = "a repository is a directory, or s3://BUCKET/PREFIX?endpoint=https://HOST:PORT&region=REGION"
	path := strings.TrimPrefix(address, "file://")
	if path != "" && !strings.Contains(path, "://") {
		dir, err := filepath.Abs(path)
		return Location{URL: dir, dir: dir}, err
	}
	u, err := url.Parse(address)
	if err != nil || u.Scheme != "s3" || u.Host == "" || u.Port() != "" {
		return Location{}, errors.New(form)
	}
	query, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return Location{}, errors.New(form)
	}
	endpoint, err := url.Parse(cmp.Or(query.Get("endpoint"), "https://s3.amazonaws.com"))
	region := query.Get("region")
	query.Del("endpoint")
	query.Del("region")
	switch {
	case err != nil || endpoint.Scheme != "http" && endpoint.Scheme != "https" || endpoint.Host == "" || len(endpoint.Path) > 1:
		return Location{}, errors.New("the endpoint is not of the form https://HOST:PORT")
	case u.User != nil || endpoint.User != nil || len(query) > 0:
		return Location{}, fmt.Errorf("%s, with the keys in %s and %s", form, AccessKeySetting, SecretKeySetting)
	}
	l := Location{URL: address, bucket: s3.Options{
		BucketName: u.Host, Endpoint: endpoint.Host, DoNotUseTLS: endpoint.Scheme == "http", Region: region,
	}}
	if prefix := strings.Trim(u.Path, "/"); prefix != "" {
		l.bucket.Prefix = prefix + "/"
	}
	return l, nil
}

// Directory returns the repository's directory, or nothing if it lies in a bucket.
func (l Location) Directory() string { return l.dir }

// connect makes neither a directory nor a bucket. One that is missing may be a disk that is not mounted.
func (l Location) connect(ctx context.Context) (blob.Storage, error) {
	if l.dir == "" {
		return s3.New(ctx, &l.bucket, false)
	}
	if _, err := os.Stat(l.dir); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrMissing, err)
	}
	return filesystem.New(ctx, &filesystem.Options{Path: l.dir}, false)
}
