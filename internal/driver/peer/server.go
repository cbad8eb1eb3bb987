//go:build linux || darwin

package peer

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/gob"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/store"
)

// Receiver is a driver that takes copies.
type Receiver interface {
	// Expects reports whether any copy is accepted from the holder of this key.
	Expects(key string) bool
	// Accepted returns the copy of this ID, if it is accepted from the holder of this key.
	Accepted(id, key string) (Copy, bool)
}

// Copy is one volume that is being received.
type Copy interface {
	Open(ctx context.Context, shape Shape) (Opened, error)
	// Share calls use with the session's sink, beside other such calls. Own calls it alone.
	Share(session string, use func(Sink) error) error
	Own(session string, use func(Sink) error) error
	// Seal says that the copy is whole, and makes it durable.
	Seal(ctx context.Context, session string, shape Shape) error
	// Commit makes a sealed copy live. The sender has given up its own.
	Commit(ctx context.Context) error
}

// Sink takes a copy's data. It has a Disk of this Size, or a Tree.
type Sink struct {
	Disk backend.DiskTarget
	Size *int64
	Tree *filecopy.Inbox
}

// Serve takes copies until ctx ends.
func Serve(ctx context.Context, listener net.Listener, id *Identity, receiver Receiver) error {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /v1/{copy}/{operation}", func(w http.ResponseWriter, r *http.Request) {
		accepted, ok := receiver.Accepted(r.PathValue("copy"), keyOf(r.TLS))
		if !ok {
			http.Error(w, "the receiver does not accept this copy from this node", http.StatusForbidden)
			return
		}
		answer, err := request{r, accepted, r.Header.Get(sessionHeader)}.perform()
		switch {
		case err == nil:
			_, _ = w.Write(answer)
		case store.IsFull(err):
			http.Error(w, err.Error(), http.StatusInsufficientStorage)
		default:
			http.Error(w, err.Error(), http.StatusConflict)
		}
	})
	server := &http.Server{
		Handler: mux, ReadHeaderTimeout: 10 * time.Second, ReadTimeout: requestTimeout, IdleTimeout: 2 * idleTimeout,
		BaseContext: func(net.Listener) context.Context { return ctx },
		ErrorLog:    slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(tls.NewListener(listener, id.config(receiver.Expects))); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve other nodes: %w", err)
	}
	return nil
}

type request struct {
	*http.Request
	copy    Copy
	session string
}

func (r request) perform() (answer []byte, err error) {
	switch operation := r.PathValue("operation"); operation {
	case "open", "seal":
		return r.performOnShape(operation)
	case "commit":
		return nil, r.copy.Commit(r.Context())
	case "files":
		return r.performOnTree()
	case "extend", "sync":
		return nil, r.copy.Own(r.session, func(s Sink) error { return r.settle(operation, s) })
	default:
		err = copier.WithBuffer(func(buffer *copier.Buffer) (err error) {
			answer, err = r.performOnRange(operation, buffer)
			return err
		})
		return answer, err
	}
}

func (r request) body() ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r.Body, maxMessage))
	return data, cmp.Or(err, r.verify(data))
}

func (r request) verify(data []byte) error {
	if checksum(data) != r.Header.Get(checksumHeader) {
		return errChecksum
	}
	return nil
}

func (r request) performOnShape(operation string) ([]byte, error) {
	var shape Shape
	data, err := r.body()
	if err = cmp.Or(err, json.Unmarshal(data, &shape), shape.Check()); err != nil {
		return nil, err
	}
	if operation == "seal" {
		return nil, r.copy.Seal(r.Context(), r.session, shape)
	}
	opened, err := r.copy.Open(r.Context(), shape)
	if err != nil {
		return nil, err
	}
	return json.Marshal(opened)
}

var errKind = errors.New("the copy is of another back end")

func (r request) performOnTree() (answer []byte, _ error) {
	data, err := r.body()
	if err != nil {
		return nil, err
	}
	var steps []filecopy.Step
	if err := gob.NewDecoder(bytes.NewReader(data)).Decode(&steps); err != nil {
		return nil, err
	}
	err = r.copy.Own(r.session, func(s Sink) (err error) {
		if s.Tree == nil {
			return errKind
		}
		answer, err = s.Tree.Apply(steps)
		return err
	})
	return answer, err
}

func (r request) span() (copier.Range, error) {
	query := r.URL.Query()
	start, startErr := strconv.ParseInt(query.Get("start"), 10, 64)
	end, endErr := strconv.ParseInt(query.Get("end"), 10, 64)
	if startErr != nil || endErr != nil || start < 0 || end < start || start%page != 0 || end%page != 0 {
		return copier.Range{}, errors.New("the range is not one of whole pages")
	}
	return copier.Range{Start: start, End: end}, nil
}

func (r request) settle(operation string, s Sink) error {
	span, err := r.span()
	switch {
	case err != nil:
		return err
	case s.Disk == nil:
		return errKind
	case operation == "sync":
		return s.Disk.Sync()
	}
	if err := s.Disk.Extend(span.End); err != nil {
		return err
	}
	*s.Size = max(*s.Size, span.End)
	return nil
}

func (r request) performOnRange(operation string, buffer *copier.Buffer) (answer []byte, _ error) {
	span, err := r.span()
	if err != nil {
		return nil, err
	}
	if operation != "zero" && span.Len() > copier.PieceSize {
		return nil, errors.New("the range is too long")
	}
	data := buffer[:min(span.Len(), copier.PieceSize)]
	// A sender that stalls must not hold the session.
	if operation == "write" {
		if _, err := io.ReadFull(r.Body, data); err != nil {
			return nil, err
		}
		if err := r.verify(data); err != nil {
			return nil, err
		}
	}
	err = r.copy.Share(r.session, func(s Sink) (err error) {
		switch {
		case s.Disk == nil:
			return errKind
		case span.End > *s.Size:
			return errors.New("the range lies past the end of the copy")
		case operation == "zero":
			return s.Disk.Zero(span)
		case operation == "write":
			return r.write(s.Disk, data, span.Start)
		case operation == "sums":
			_, err = s.Disk.ReadAt(data, span.Start)
			answer = sums(data)
			return err
		}
		return fmt.Errorf("unknown operation %.40q", operation)
	})
	return answer, err
}

// write reads the data back from the disk, so the sender's checksum covers the whole way there.
func (r request) write(disk backend.DiskTarget, data []byte, offset int64) error {
	if _, err := disk.WriteAt(data, offset); err != nil {
		return err
	}
	if _, err := disk.ReadAt(data, offset); err != nil {
		return err
	}
	if err := r.verify(data); err != nil {
		return fmt.Errorf("read back from offset %d: %w", offset, err)
	}
	return nil
}
