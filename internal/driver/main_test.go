//go:build linux

package driver_test

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"testing"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// TestMain doubles as the driver's process, for the tests that kill it or run it as another user.
func TestMain(m *testing.M) {
	if len(os.Args) >= 3 && os.Args[1] == "serve" {
		if err := serve(os.Args[2], os.Args[3:]); err != nil && !errors.Is(err, context.Canceled) {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(2)
		}
		return
	}
	flag.Parse()
	if !testing.Verbose() {
		slog.SetDefault(slog.New(slog.NewTextHandler(io.Discard, nil)))
	}
	testenv.Main(m)
}

func serve(options string, fatalRequests []string) error {
	for _, text := range fatalRequests {
		request, err := strconv.ParseUint(text, 10, 32)
		if err = errors.Join(err, dieAt(uint32(request))); err != nil {
			return err
		}
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	var o driver.Options
	if err := json.Unmarshal([]byte(options), &o); err != nil {
		return err
	}
	return driver.Run(ctx, o)
}
