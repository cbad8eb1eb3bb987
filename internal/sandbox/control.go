//go:build linux

package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"syscall"

	"github.com/stowage/stowage/internal/socket"
)

func (s *Sandbox) controlSocket() string { return s.path(runDir, "supervisor.sock") }

// Process is one of the programs of a running sandbox.
type Process struct {
	Name string `json:"name"`
	// Node is empty for the control plane.
	Node string `json:"node,omitempty"`
	// PID is 0 while it waits to be started again.
	PID      int    `json:"pid"`
	Restarts int    `json:"restarts"`
	Log      string `json:"log"`
}

// On the control socket the supervisor sends its processes, once the sandbox
// has started. The caller may then send one request, and gets a reply. A tenant then gets notices.
type (
	request struct {
		Up    *Shape   `json:"up,omitempty"`
		Cut   string   `json:"cut,omitempty"`
		Drive []string `json:"drive,omitempty"`
		Lodge string   `json:"lodge,omitempty"`
	}
	reply struct {
		Error   string   `json:"error,omitempty"`
		Drivers []string `json:"drivers,omitempty"`
	}
)

// answer is the supervisor's end of the control socket.
func (v supervisor) answer(ctx context.Context, control net.Listener) {
	for {
		conn, err := control.Accept()
		if err != nil {
			return
		}
		go v.serve(ctx, conn)
	}
}

func (v supervisor) serve(ctx context.Context, conn net.Conn) {
	defer func() { _ = conn.Close() }()
	processes := []Process{{Name: "supervisor", PID: os.Getpid(), Log: v.sandbox.logFile("supervisor")}}
	processes = append(processes, v.central.list()...)
	for _, m := range v.machines() {
		processes = append(processes, m.list()...)
	}
	var r request
	if json.NewEncoder(conn).Encode(processes) != nil || json.NewDecoder(conn).Decode(&r) != nil {
		return
	}
	// The work goes on if the caller is interrupted.
	ctx, cancel := v.sandbox.withStartLimit(ctx)
	defer cancel()
	var outcome reply
	var err error
	switch {
	case r.Up != nil:
		err = v.up(ctx, *r.Up)
	case r.Drive != nil:
		outcome.Drivers, err = v.drive(ctx, r.Drive)
	case r.Lodge != "":
		err = v.host(conn, r.Lodge)
	default:
		err = v.cut(ctx, r.Cut)
	}
	if err != nil {
		outcome.Error = err.Error()
	}
	_ = json.NewEncoder(conn).Encode(outcome)
}

func (s *Sandbox) processes(ctx context.Context) ([]Process, error) { return s.ask(ctx, nil) }

// ask returns the processes as they were before the request, which may be nil.
func (s *Sandbox) ask(ctx context.Context, r *request) ([]Process, error) {
	talk, err := s.open(ctx, r)
	if err != nil {
		return nil, err
	}
	talk.close()
	return talk.processes, nil
}

// conversation is a connection to the supervisor, and what it has said so far.
type conversation struct {
	conn      net.Conn
	answers   *json.Decoder
	processes []Process
	outcome   reply
}

func (c *conversation) close() { _ = c.conn.Close() }

func (s *Sandbox) open(ctx context.Context, r *request) (*conversation, error) {
	conn, err := socket.Dial(ctx, s.controlSocket())
	if err != nil {
		return nil, err
	}
	talk := &conversation{conn: conn, answers: json.NewDecoder(conn)}
	defer context.AfterFunc(ctx, talk.close)()
	if err := talk.begin(ctx, r); err != nil {
		talk.close()
		return nil, err
	}
	return talk, nil
}

func (c *conversation) begin(ctx context.Context, r *request) error {
	if err := c.answers.Decode(&c.processes); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	if r == nil {
		return nil
	}
	if err := cmp.Or(json.NewEncoder(c.conn).Encode(r), c.answers.Decode(&c.outcome)); err != nil {
		return fmt.Errorf("ask the supervisor: %w", cmp.Or(context.Cause(ctx), err))
	}
	if c.outcome.Error != "" {
		return errors.New(c.outcome.Error)
	}
	return nil
}

// notRunning reports whether an error of ask means that no supervisor listens.
func notRunning(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED)
}

// errOldSupervisor is for a sandbox whose supervisor takes no requests.
var errOldSupervisor = errors.New("an older Stowage started it; run down, then up")

// supervisorProcess asks the kernel who listens on the control socket. Unlike a
// file of process IDs, that cannot name a stranger after a crash or a reboot.
func (s *Sandbox) supervisorProcess(ctx context.Context) (*os.Process, error) {
	conn, err := socket.Dial(ctx, s.controlSocket())
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	return peerProcess(conn)
}

func peerProcess(conn net.Conn) (*os.Process, error) {
	peer, err := peerOf(conn)
	if err != nil {
		return nil, err
	}
	if peer.Pid <= 0 {
		return nil, errors.New("this command and the supervisor run in different PID namespaces")
	}
	return os.FindProcess(int(peer.Pid))
}

func peerOf(conn net.Conn) (peer *syscall.Ucred, _ error) {
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return nil, err
	}
	var peerErr error
	err = raw.Control(func(fd uintptr) {
		peer, peerErr = syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED)
	})
	return peer, errors.Join(err, peerErr)
}
