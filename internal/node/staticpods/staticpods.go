// Package staticpods reads pods from a directory of manifests, and follows its changes.
//
// A pod that goes away loses its mounts, so doubt keeps it: a file that does not parse, looks cut short
// or has only just vanished stands for the pods that it last held, also across a restart.
package staticpods

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/fsnotify/fsnotify"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/rules/amount"
)

const (
	// settle lets a writer finish before its file is read.
	settle = 50 * time.Millisecond
	// absence is how long a file must be gone. Editors move a file away before they write the new one.
	absence = time.Second
	// retry applies while the directory cannot be read, or a good text cannot be saved.
	retry = 2 * time.Second
)

// Archive keeps the last good text of each manifest.
type Archive interface {
	Manifests() (map[string][]byte, error)
	SaveManifest(name string, text []byte) error
	ForgetManifest(name string) error
}

// Source is one directory of manifests.
type Source struct {
	Directory, Node string
	Archive         Archive
	SetPod          func(*corev1.Pod)
	DeletePod       func(types.UID)
	// Read is called whenever the directory's pods have all been handed over.
	Read func()

	files    map[string]*file
	pods     map[types.UID]served
	problems atomic.Pointer[[]string]
}

// file is the last good state of a manifest.
type file struct {
	text []byte
	// pods is empty only if the archive's copy is damaged.
	pods    []*corev1.Pod
	missing time.Time
}

type served struct {
	pod  *corev1.Pod
	file string
}

// Problems says which files are not taken as they are, and why.
func (s *Source) Problems() []string {
	if problems := s.problems.Load(); problems != nil {
		return *problems
	}
	return nil
}

// Run follows the directory until ctx ends. The directory must exist at the start.
func (s *Source) Run(ctx context.Context) error {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return fmt.Errorf("watch %s: %w", s.Directory, err)
	}
	defer func() { _ = watcher.Close() }()
	if err := watcher.Add(s.Directory); err != nil {
		return fmt.Errorf("watch the manifest directory %s: %w", s.Directory, err)
	}
	if err := s.restore(); err != nil {
		return err
	}
	for timer := time.NewTimer(0); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-watcher.Errors:
			// Events were lost, and the scan needs none of them.
			timer.Reset(settle)
		case event := <-watcher.Events:
			// A log or a swap file that is written all the time must not put the scan off for ever.
			if !event.Has(fsnotify.Write) || manifest.IsManifest(filepath.Base(event.Name)) {
				timer.Reset(settle)
			}
		case now := <-timer.C:
			// The directory may have been replaced, and its watch lost with it.
			if again := s.scan(now, watcher.Add(s.Directory)); again > 0 {
				timer.Reset(again)
			}
		}
	}
}

func (s *Source) restore() error {
	texts, err := s.Archive.Manifests()
	s.files, s.pods = map[string]*file{}, map[types.UID]served{}
	for name, text := range texts {
		pods, _ := parse(name, text, s.Node)
		s.files[name] = &file{text: text, pods: pods}
	}
	return err
}

// scan reads the directory, and returns when to do so again without an event, or zero.
func (s *Source) scan(now time.Time, watchErr error) (again time.Duration) {
	entries, err := os.ReadDir(s.Directory)
	err = errors.Join(err, watchErr)
	if err != nil {
		s.setProblems([]string{fmt.Sprintf("read the manifest directory, whose pods are kept: %v", err)})
		return retry
	}
	var problems []string
	present := map[string]bool{}
	for _, entry := range entries {
		name := entry.Name()
		if entry.IsDir() || !manifest.IsManifest(name) {
			continue
		}
		present[name] = true
		if transient, err := s.load(name); err != nil {
			if s.files[name] != nil {
				err = fmt.Errorf("%w (its last good pods are kept)", err)
			}
			problems = append(problems, err.Error())
			if transient {
				again = retry
			}
		}
	}
	known := true
	for name, f := range s.files {
		switch {
		case present[name]:
			f.missing = time.Time{}
		case f.missing.IsZero():
			f.missing, again = now, absence
		case now.Sub(f.missing) < absence || s.Archive.ForgetManifest(name) != nil:
			again = absence
		default:
			delete(s.files, name)
			continue
		}
		known = known && len(f.pods) > 0
	}
	s.setProblems(append(problems, s.publish()...))
	if known {
		s.Read()
	}
	return again
}

// load takes a file's new text if it is good. An error is transient if trying again may help.
func (s *Source) load(name string) (transient bool, _ error) {
	path := filepath.Join(s.Directory, name)
	text, err := readFile(path)
	if err != nil {
		return true, err
	}
	last := s.files[name]
	if last != nil && len(last.pods) > 0 && bytes.Equal(text, last.text) {
		return false, nil
	}
	pods, err := parse(path, text, s.Node)
	if err != nil {
		return false, err
	}
	// YAML that is cut anywhere is often still YAML.
	if last != nil && bytes.HasPrefix(last.text, text) && !amount.Semantic.DeepEqual(pods, last.pods) {
		return false, fmt.Errorf("%s looks half saved, since only its end is missing: if that is meant, add a comment to it", path)
	}
	if err := s.Archive.SaveManifest(name, text); err != nil {
		return true, fmt.Errorf("keep a copy of %s: %w", path, err)
	}
	s.files[name] = &file{text: text, pods: pods}
	return false, nil
}

// publish hands over the changes. A pod that two files define stays with the one that had it.
func (s *Source) publish() (problems []string) {
	next := map[types.UID]served{}
	for _, name := range slices.Sorted(maps.Keys(s.files)) {
		for _, pod := range s.files[name].pods {
			winner := served{pod, name}
			if rival, taken := next[pod.UID]; taken {
				switch {
				case !s.files[name].missing.IsZero():
					winner = rival
				case s.files[rival.file].missing.IsZero():
					if s.pods[pod.UID].file != name || rival.file == name {
						winner = rival
					}
					problems = append(problems, fmt.Sprintf("pod %s/%s is defined twice, in %s and %s: the one in %s is used",
						pod.Namespace, pod.Name, rival.file, name, winner.file))
				}
			}
			next[pod.UID] = winner
		}
	}
	for uid := range s.pods {
		if _, stays := next[uid]; !stays {
			s.DeletePod(uid)
		}
	}
	for uid, entry := range next {
		if s.pods[uid].pod != entry.pod {
			s.SetPod(entry.pod)
		}
	}
	s.pods = next
	return problems
}

func (s *Source) setProblems(problems []string) {
	for _, problem := range problems {
		if !slices.Contains(s.Problems(), problem) {
			slog.Warn("a static manifest is not used", "error", problem)
		}
	}
	s.problems.Store(&problems)
}
