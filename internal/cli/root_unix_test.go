//go:build unix

package cli_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// Reading a named pipe whose writer is silent stands for any work that does not watch its context.
func TestASignalEndsACommandThatIsBlocked(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			pipe := filepath.Join(t.TempDir(), "pipe.yaml")
			must.Do(t, unix.Mkfifo(pipe, 0o600))
			cmd := exec.Command(testenv.Binary(t), "explain", "-f", pipe)
			process := testenv.StartCommand(t, cmd)
			var writer *os.File
			testenv.Eventually(t, "the command to open the pipe", func() (err error) {
				writer, err = os.OpenFile(pipe, os.O_WRONLY|unix.O_NONBLOCK, 0)
				return err
			})
			defer func() { must.Do(t, writer.Close()) }()

			must.Do(t, cmd.Process.Signal(signal))
			select {
			case <-process.Done():
			case <-time.After(testenv.Patience):
				t.Fatal("the command goes on")
			}
			if output := process.Output(); process.Wait() == nil || !strings.Contains(output, "stowage: "+signal.String()) {
				t.Errorf("it ended with %v, and printed %q", process.Wait(), output)
			}
		})
	}
}
