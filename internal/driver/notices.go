//go:build linux || darwin

package driver

import (
	"context"
	"log/slog"
	"time"

	"github.com/stowage/stowage/internal/driver/control"
)

const (
	// maxNotices bounds what is kept while no controller takes them. The log has them all.
	maxNotices = 256
	noticeWait = 20 * time.Second
)

func (s *service) warn(n control.Notice) {
	slog.Warn(n.Message, "reason", n.Reason, "volume", n.Volume)
	s.metrics.warnings.WithLabelValues(n.Reason).Inc()
	for {
		select {
		case s.notices <- n:
			return
		default:
		}
		select {
		case <-s.notices:
		default:
		}
	}
}

func (s *service) takeNotices(ctx context.Context, _ struct{}) ([]control.Notice, error) {
	var taken []control.Notice
	select {
	case n := <-s.notices:
		taken = append(taken, n)
	case <-time.After(noticeWait):
	case <-s.life.Done():
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	for {
		select {
		case n := <-s.notices:
			taken = append(taken, n)
		default:
			return taken, nil
		}
	}
}
