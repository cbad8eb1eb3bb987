//go:build linux || darwin

package peer

import (
	"bytes"
	"context"
	"encoding/gob"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/store"
)

const (
	// requestTimeout bounds an operation on one piece. Those whose work grows with the volume have no bound but TCP's keep-alive.
	requestTimeout = time.Minute
	// heldTimeout takes its place while the application is frozen, so that a cut link cannot keep it so.
	heldTimeout = 5 * time.Second
	idleTimeout = time.Minute
)

// Pace limits and counts what is sent. It outlives the connections of one transfer.
type Pace struct {
	limiter *rate.Limiter
	sent    atomic.Int64
}

// NewPace returns one with no limit.
func NewPace() *Pace { return &Pace{limiter: rate.NewLimiter(rate.Inf, copier.PieceSize)} }

// Limit sets the bytes a second. Zero lifts the limit.
func (p *Pace) Limit(bytesPerSecond int64) {
	limit := rate.Inf
	if bytesPerSecond > 0 {
		limit = rate.Limit(bytesPerSecond)
	}
	p.limiter.SetLimit(limit)
}

// Sent returns the bytes that were sent.
func (p *Pace) Sent() int64 { return p.sent.Load() }

// Client sends one copy. It is the destination of a copier.Copy, or of a filecopy.Outbox.
type Client struct {
	ctx     context.Context
	http    *http.Client
	base    url.URL
	pace    *Pace
	session string
	// Waiting is set while an application waits for the copy, which lifts the limit. Held is set while one is frozen.
	Waiting, Held atomic.Bool
}

// NewClient returns a client that talks only to the holder of the peer's key, until ctx ends.
func NewClient(ctx context.Context, id *Identity, to control.Peer, copyID string, pace *Pace) *Client {
	dialer := &net.Dialer{Timeout: 10 * time.Second, KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Count: 3}}
	return &Client{
		ctx: ctx, pace: pace, base: url.URL{Scheme: "https", Host: to.Address, Path: "/v1/" + copyID},
		http: &http.Client{
			Transport: &http.Transport{
				DialContext: dialer.DialContext, TLSClientConfig: id.config(func(key string) bool { return key == to.Key }),
				TLSHandshakeTimeout: 10 * time.Second, MaxIdleConnsPerHost: 32, IdleConnTimeout: idleTimeout, DisableCompression: true,
			},
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	}
}

// Close ends its connections.
func (c *Client) Close() { c.http.CloseIdleConnections() }

func (c *Client) throttle(size int) error {
	for ; size > 0 && !c.Waiting.Load() && !c.Held.Load(); size -= copier.PieceSize {
		if err := c.pace.limiter.WaitN(c.ctx, min(size, copier.PieceSize)); err != nil {
			return err
		}
	}
	return nil
}

func (c *Client) call(operation string, span copier.Range, body []byte) ([]byte, error) {
	if err := c.throttle(len(body)); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	if c.Held.Load() {
		defer time.AfterFunc(heldTimeout, cancel).Stop()
	} else if operation == "write" || operation == "sums" {
		defer time.AfterFunc(requestTimeout, cancel).Stop()
	}
	address := c.base.JoinPath(operation)
	address.RawQuery = fmt.Sprintf("start=%d&end=%d", span.Start, span.End)
	lent := &loan{data: bytes.NewReader(body)}
	defer lent.end()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, address.String(), http.NoBody)
	if err != nil {
		return nil, err
	}
	if len(body) > 0 {
		request.Body, request.ContentLength = io.NopCloser(lent), int64(len(body))
	}
	request.Header = http.Header{sessionHeader: {c.session}, checksumHeader: {checksum(body)}}
	response, err := c.http.Do(request)
	if err != nil {
		if ctx.Err() != nil && c.ctx.Err() == nil {
			return nil, fmt.Errorf("the receiver at %s does not answer", c.base.Host)
		}
		return nil, fmt.Errorf("reach the receiver at %s: %w", c.base.Host, errors.Unwrap(err))
	}
	answer, err := io.ReadAll(io.LimitReader(response.Body, maxMessage))
	if err := errors.Join(err, response.Body.Close()); err != nil {
		return nil, err
	}
	c.pace.sent.Add(int64(len(body)))
	switch response.StatusCode {
	case http.StatusOK:
		return answer, nil
	case http.StatusInsufficientStorage:
		return nil, fmt.Errorf("%w at the receiver: %.300q", store.ErrNoSpace, bytes.TrimSpace(answer))
	}
	return nil, fmt.Errorf("the receiver refused to %s: %.300q", operation, bytes.TrimSpace(answer))
}

// loan lets the caller have its buffer back. A transport may go on reading a body after it has returned an error.
type loan struct {
	mu   sync.Mutex
	data *bytes.Reader
}

func (l *loan) Read(into []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.data.Read(into)
}

func (l *loan) end() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.data.Reset(nil)
}

func (c *Client) callWithShape(operation string, shape Shape) ([]byte, error) {
	body, err := json.Marshal(shape)
	if err != nil {
		return nil, err
	}
	return c.call(operation, copier.Range{}, body)
}

// Open begins a session, and reports whether the copy is new.
func (c *Client) Open(shape Shape) (empty bool, _ error) {
	answer, err := c.callWithShape("open", shape)
	if err != nil {
		return false, err
	}
	var opened Opened
	err = json.Unmarshal(answer, &opened)
	c.session = opened.Session
	return opened.Empty, err
}

// Seal says that the copy is whole. It is durable when this returns.
func (c *Client) Seal(shape Shape) error {
	_, err := c.callWithShape("seal", shape)
	return err
}

// Commit makes a sealed copy live.
func (c *Client) Commit() error { return c.command("commit", copier.Range{}) }

func (c *Client) command(operation string, span copier.Range) error {
	_, err := c.call(operation, span, nil)
	return err
}

func spanOf(data []byte, offset int64) copier.Range {
	return copier.Range{Start: offset, End: offset + int64(len(data))}
}

// WriteAt implements copier.Destination.
func (c *Client) WriteAt(data []byte, offset int64) (int, error) {
	if _, err := c.call("write", spanOf(data, offset), data); err != nil {
		return 0, err
	}
	return len(data), nil
}

// Matches implements copier.Destination. Where only some of the data differs it sends those parts, after which it matches.
func (c *Client) Matches(data []byte, offset int64) (bool, error) {
	theirs, err := c.call("sums", spanOf(data, offset), nil)
	ours := sums(data)
	if err != nil || len(theirs) != len(ours) {
		return false, err
	}
	var differing []int
	for i := range len(ours) / 8 {
		if !bytes.Equal(ours[8*i:][:8], theirs[8*i:][:8]) {
			differing = append(differing, i*grain)
		}
	}
	if 2*len(differing)*grain > len(data) {
		return false, nil
	}
	for _, at := range differing {
		if _, err := c.WriteAt(data[at:min(at+grain, len(data))], offset+int64(at)); err != nil {
			return false, err
		}
	}
	return true, nil
}

// Zero implements copier.Destination.
func (c *Client) Zero(r copier.Range) error { return c.command("zero", r) }

// Extend implements copier.Destination.
func (c *Client) Extend(size int64) error { return c.command("extend", copier.Range{End: size}) }

// Sync implements copier.Destination.
func (c *Client) Sync() error { return c.command("sync", copier.Range{}) }

// Apply has the receiver's filecopy.Inbox take these steps.
func (c *Client) Apply(steps []filecopy.Step) ([]byte, error) {
	var body bytes.Buffer
	if err := gob.NewEncoder(&body).Encode(steps); err != nil {
		return nil, err
	}
	return c.call("files", copier.Range{}, body.Bytes())
}
