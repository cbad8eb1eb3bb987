//go:build linux || darwin

package driver

import (
	"context"
	"time"

	"google.golang.org/grpc"

	"github.com/stowage/stowage/internal/driver/control"
)

func (s *service) registerControl(server *grpc.Server) {
	control.Register(server,
		control.ListJobs.AnsweredBy(s.listJobs),
		control.AwaitJobs.AnsweredBy(s.awaitJobs),
		control.CancelJob.AnsweredBy(s.cancelJob),
		control.TakeNotices.AnsweredBy(s.takeNotices),
		control.Measure.AnsweredBy(s.measure),
		control.ListPools.AnsweredBy(s.listPools),
		control.RollBack.AnsweredBy(s.rollBack),
		control.Identify.AnsweredBy(s.identify),
		control.Receive.AnsweredBy(s.receive),
		control.Send.AnsweredBy(s.send),
		control.Import.AnsweredBy(s.importDirectory),
	)
}

func (s *service) listJobs(context.Context, struct{}) ([]control.Job, error) {
	listed := []control.Job{}
	for _, j := range s.jobs.running(func(*job) bool { return true }) {
		status := j.Job
		status.DoneBytes, status.TotalBytes = j.done.Load(), j.total.Load()
		listed = append(listed, status)
	}
	return listed, nil
}

func (s *service) awaitJobs(ctx context.Context, none struct{}) ([]control.Job, error) {
	if listed, err := s.listJobs(ctx, none); len(listed) > 0 || err != nil {
		return listed, err
	}
	select {
	case <-s.jobs.begun:
	case <-time.After(noticeWait):
	case <-s.life.Done():
	case <-ctx.Done():
	}
	return s.listJobs(ctx, none)
}

func (s *service) cancelJob(ctx context.Context, name string) (bool, error) {
	return s.jobs.cancel(ctx, func(j *job) bool { return j.Name == name })
}
