//go:build linux

package sandbox

import (
	"cmp"
	"errors"
	"os"
	"strings"
)

func (s *Sandbox) logFile(name string) string { return s.path(logsDir, name+".log") }

func (s *Sandbox) openLog(name string) (*os.File, error) {
	return os.OpenFile(s.logFile(name), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

// emptyLogs keeps the files, which someone may be following.
func (s *Sandbox) emptyLogs() error {
	files, err := os.ReadDir(s.path(logsDir))
	for _, file := range files {
		if file.Type().IsRegular() && strings.HasSuffix(file.Name(), ".log") {
			err = errors.Join(err, os.Truncate(s.path(logsDir, file.Name()), 0))
		}
	}
	return err
}

// tail returns the end of a log, where a program says why it stopped.
func tail(path string, count int) string {
	data, _ := os.ReadFile(path)
	lines := strings.Split(strings.TrimSpace(string(data)), "\n")
	return cmp.Or(strings.Join(lines[max(0, len(lines)-count):], "\n"), "nothing was written to "+path)
}
