//go:build linux

package bench

import (
	"bytes"
	"io"
	"net"
	"strings"
	"time"

	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/testkit/must"
)

// delay holds back everything that the contender sends, as distance would. It works
// on bytes, underneath TLS, so that it takes almost no CPU from the rest.
func (a *arena) delay(by time.Duration) {
	listener := must.Value(net.Listen("tcp", "127.0.0.1:0"))
	a.closers = append(a.closers, func() { _ = listener.Close() })
	a.way = rest.CopyConfig(a.Config)
	a.way.Host = "https://" + listener.Addr().String()
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", strings.TrimPrefix(a.Config.Host, "https://"))
			if err != nil {
				_ = near.Close()
				continue
			}
			go func() { _, _ = io.Copy(near, far); _ = near.Close() }()
			go func() { copyLate(far, near, by); _ = far.Close() }()
		}
	}()
}

func copyLate(to io.Writer, from io.Reader, by time.Duration) {
	type chunk struct {
		data []byte
		due  time.Time
	}
	line := make(chan chunk, 4096)
	go func() {
		defer close(line)
		buffer := make([]byte, 64<<10)
		for n, err := from.Read(buffer); err == nil; n, err = from.Read(buffer) {
			line <- chunk{bytes.Clone(buffer[:n]), time.Now().Add(by)}
		}
	}()
	for c := range line {
		time.Sleep(time.Until(c.due))
		_, _ = to.Write(c.data) // The reader ends the copy when the connection is gone.
	}
}
