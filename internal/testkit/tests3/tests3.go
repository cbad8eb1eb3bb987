// Package tests3 runs a real S3 server, SeaweedFS, on loopback.
package tests3

import (
	"context"
	"encoding/pem"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"k8s.io/apimachinery/pkg/util/sets"
	certutil "k8s.io/client-go/util/cert"

	"github.com/stowage/stowage/internal/localcluster"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// What the server has and takes.
const (
	Bucket    = "backups"
	AccessKey = "tester"
	SecretKey = "tester-secret"
	// Password is for the tests' repositories.
	Password = "a password for tests"
)

// Server is a running server with one bucket.
type Server struct {
	// Endpoint is host:port for plain HTTP, and TLSEndpoint for HTTPS with a certificate that CA has signed.
	Endpoint, TLSEndpoint string
	CA                    []byte
	Client                *minio.Client

	tb      testing.TB
	args    []string
	process *testenv.Process
}

// Start runs a server until the test ends.
func Start(tb testing.TB) *Server {
	tb.Helper()
	testenv.SkipIfShort(tb, "it starts an S3 server")
	dir := tb.TempDir()
	file := func(name string, data []byte) string {
		must.Do(tb, os.WriteFile(filepath.Join(dir, name), data, 0o600))
		return filepath.Join(dir, name)
	}
	chain, key, err := certutil.GenerateSelfSignedCertKey("127.0.0.1", nil, nil)
	must.Do(tb, err)
	_, ca := pem.Decode(chain)
	users := fmt.Sprintf(`{"identities": [{"name": "tester", "actions": ["Admin", "Read", "List", "Write"],
		"credentials": [{"accessKey": %q, "secretKey": %q}]}]}`, AccessKey, SecretKey)

	s := &Server{tb: tb, CA: ca, args: []string{
		"server", "-dir=" + dir, "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=4096",
		// Left alone, the only master takes many seconds to elect itself.
		"-master.peers=none", "-master.electionTimeout=100ms",
		"-volume.max=100", "-volume.minFreeSpace=256MiB", "-volume.preStopSeconds=0", "-filer", "-filer.localSocket=" + dir + "/filer.sock",
		"-s3", "-s3.ip.bind=127.0.0.1", "-s3.localSocket=" + dir + "/s3.sock", "-s3.port.iceberg=0",
		"-s3.config=" + file("users.json", []byte(users)),
		"-s3.cert.file=" + file("tls.crt", chain), "-s3.key.file=" + file("tls.key", key),
	}}
	flags := []string{
		"s3.port", "s3.port.https", "s3.port.grpc", "master.port", "master.port.grpc",
		"volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc",
	}
	ports := must.Get(localcluster.FreePorts(len(flags)))(tb)
	for i, flag := range flags {
		s.args = append(s.args, fmt.Sprintf("-%s=%d", flag, ports[i]))
	}
	s.Endpoint, s.TLSEndpoint = fmt.Sprint("127.0.0.1:", ports[0]), fmt.Sprint("127.0.0.1:", ports[1])
	s.Client = must.Get(minio.New(s.Endpoint, &minio.Options{Creds: credentials.NewStaticV4(AccessKey, SecretKey, ""), MaxRetries: 1}))(tb)
	s.Revive()
	return s
}

// Kill ends the server with SIGKILL.
func (s *Server) Kill() { s.process.Kill() }

// Revive starts it on the same data and ports, and waits until it takes writes.
func (s *Server) Revive() {
	s.tb.Helper()
	cmd := exec.Command(testenv.CondaProgram(s.tb, "weed", "seaweedfs=4.18"), s.args...)
	// By default the first write waits for seven volumes to be made.
	cmd.Env = append(os.Environ(), "WEED_MASTER_VOLUME_GROWTH_COPY_1=1")
	s.process = testenv.StartCommand(s.tb, cmd)
	testenv.Eventually(s.tb, "the S3 server", func() error {
		ctx, cancel := context.WithTimeout(s.tb.Context(), 10*time.Second)
		defer cancel()
		made, err := s.Client.BucketExists(ctx, Bucket)
		if err == nil && !made {
			err = s.Client.MakeBucket(ctx, Bucket, minio.MakeBucketOptions{})
		}
		if err == nil {
			_, err = s.Client.PutObject(ctx, Bucket, "ready", strings.NewReader("ready"), 5, minio.PutObjectOptions{})
		}
		return err
	})
}

// Objects returns the names of those that begin with a prefix.
func (s *Server) Objects(prefix string) sets.Set[string] {
	names := sets.New[string]()
	for object := range s.Client.ListObjects(s.tb.Context(), Bucket, minio.ListObjectsOptions{Prefix: prefix}) {
		must.Do(s.tb, object.Err)
		names.Insert(object.Key)
	}
	return names
}

// URL names a repository under a prefix of the bucket.
func (s *Server) URL(prefix string) string {
	return "s3://" + Bucket + "/" + prefix + "?endpoint=http://" + s.Endpoint
}

// Settings are the password and the keys, by their names in the environment and in a Secret.
func Settings() map[string]string {
	return map[string]string{"STOWAGE_BACKUP_PASSWORD": Password, "AWS_ACCESS_KEY_ID": AccessKey, "AWS_SECRET_ACCESS_KEY": SecretKey}
}

// Environment is this process's with the Settings.
func Environment() []string {
	variables := os.Environ()
	for name, value := range Settings() {
		variables = append(variables, name+"="+value)
	}
	return variables
}

// Secret writes settings as a mounted Secret has them, and returns the directory.
func Secret(tb testing.TB, settings map[string]string) string {
	dir := tb.TempDir()
	for name, value := range settings {
		must.Do(tb, os.WriteFile(filepath.Join(dir, name), []byte(value), 0o600))
	}
	return dir
}
