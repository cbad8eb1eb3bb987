//go:build linux

// Package testpostgres runs a real PostgreSQL in a directory that a test names. It listens on a Unix socket alone.
package testpostgres

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// nobody runs the server, which refuses to be root.
const nobody = 65534

// Require returns the directory of PostgreSQL's programs. It skips a test that has none, or is not root.
// Where STOWAGE_TEST_ROOT is set, as in CI, it fails the test instead.
func Require(tb testing.TB) string {
	tb.Helper()
	testenv.RequireRoot(tb)
	// Debian keeps the server's programs off the PATH.
	candidates := must.Get(filepath.Glob("/usr/lib/postgresql/*/bin/postgres"))(tb)
	if path, err := exec.LookPath("postgres"); err == nil {
		candidates = append(candidates, must.Get(filepath.EvalSymlinks(path))(tb))
	}
	for _, path := range slices.Backward(candidates) {
		if _, err := os.Stat(filepath.Join(filepath.Dir(path), "pg_amcheck")); err == nil {
			return filepath.Dir(path)
		}
	}
	const reason = "needs PostgreSQL 14 or later, on the PATH or in /usr/lib/postgresql"
	if os.Getenv("STOWAGE_TEST_ROOT") != "" {
		tb.Fatal(reason)
	}
	tb.Skip(reason)
	return ""
}

// Server is a running PostgreSQL with its default, durable settings and page checksums.
type Server struct {
	tb             testing.TB
	programs, home string
	process        *testenv.Process
}

// Start serves the database in volume's directory pgdata, which it makes if there is none, until Stop or the end of the test.
func Start(tb testing.TB, volume string) *Server {
	tb.Helper()
	// The server's user could not pass through the test's own directories, so it gets a mount, as a pod does.
	s := &Server{tb: tb, programs: Require(tb), home: must.Get(os.MkdirTemp("", "postgres-"))(tb)}
	mount := filepath.Join(s.home, "volume")
	data := filepath.Join(mount, "pgdata")
	must.Do(tb, errors.Join(os.Chown(s.home, nobody, nobody), os.Mkdir(mount, 0o700), unix.Mount(volume, mount, "", unix.MS_BIND, "")))
	tb.Cleanup(s.Stop)

	if err := os.Mkdir(data, 0o700); err == nil {
		must.Do(tb, os.Chown(data, nobody, nobody))
		s.Run("initdb", "--no-sync", "--data-checksums", "--no-locale", "--auth=trust", "--username=postgres", data)
	} else {
		// In a copy, it names the server of the original, which a pod of its own would not see.
		must.Do(tb, os.RemoveAll(filepath.Join(data, "postmaster.pid")))
	}
	s.process = testenv.StartCommand(tb, s.Command("postgres", "-D", data, "-k", s.home, "-c", "listen_addresses="))
	// This comes before the process is killed, which would leave its children and shared memory behind.
	tb.Cleanup(s.Stop)
	testenv.Eventually(tb, "PostgreSQL serves", func() error {
		select {
		case <-s.process.Done():
			tb.Fatal("PostgreSQL ended")
		default:
		}
		return s.Command("pg_isready").Run()
	})
	return s
}

// Stop ends the server without a checkpoint, and lets go of the volume.
func (s *Server) Stop() {
	if s.home == "" {
		return
	}
	if s.process != nil {
		select {
		case <-s.process.Done():
		default:
			must.Do(s.tb, unix.Kill(s.process.Pid(), unix.SIGQUIT))
			<-s.process.Done()
		}
	}
	testenv.Eventually(s.tb, "unmount", func() error { return unix.Unmount(filepath.Join(s.home, "volume"), 0) })
	must.Do(s.tb, os.RemoveAll(s.home))
	s.home = ""
}

// Log returns what the server has printed.
func (s *Server) Log() string { return s.process.Output() }

// Command prepares one of PostgreSQL's programs to run against this server.
func (s *Server) Command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(s.programs, program), args...)
	cmd.Dir, cmd.Env = s.home, []string{"PGHOST=" + s.home, "PGUSER=postgres", "PGDATABASE=postgres", "LC_ALL=C"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	return cmd
}

// Run returns the output of a program, which must succeed.
func (s *Server) Run(program string, args ...string) string {
	s.tb.Helper()
	output, err := s.Command(program, args...).CombinedOutput()
	if err != nil {
		s.tb.Fatalf("%s %q: %v\n%s", program, args, err, output)
	}
	return strings.TrimSpace(string(output))
}

// Number returns the one integer that a query selects.
func (s *Server) Number(query string) int {
	s.tb.Helper()
	return must.Get(strconv.Atoi(s.Run("psql", "--no-psqlrc", "--tuples-only", "--no-align", "--command", query)))(s.tb)
}

var rate = regexp.MustCompile(`(?m)^tps = ([0-9.]+)`)

// Bench has each client run pgbench's default transaction this often, and returns how many were made a second.
func (s *Server) Bench(clients, transactions int) float64 {
	s.tb.Helper()
	output := s.Run("pgbench", "--no-vacuum", fmt.Sprint("--client=", clients), fmt.Sprint("--transactions=", transactions))
	match := rate.FindStringSubmatch(output)
	if match == nil {
		s.tb.Fatalf("pgbench printed no rate:\n%s", output)
	}
	return must.Get(strconv.ParseFloat(match[1], 64))(s.tb)
}
