//go:build linux

package soak

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// tripEveryCheck does on purpose what each check is there to find, in a world that has just passed them all.
func tripEveryCheck(t *testing.T, user *tenant) {
	ctx, class := t.Context(), user.classes[0]
	must.Do(t, user.open(ctx, contents{class: class, size: class.bytes}, nil))
	v := user.volumes[0]
	must.Do(t, user.takeSnapshot(ctx, v))
	tripContents(t, user, v)
	tripSharing(t, user, v)
	tripLeaks(t, user.world, v.node)
	tripGrowth(t, user.world)
}

func mentions(err error, texts ...string) error {
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			return errors.Join(fmt.Errorf("no check says %q", text), err)
		}
	}
	return nil
}

func tripContents(t *testing.T, user *tenant, v *volume) {
	ctx, end := t.Context(), int64(len(v.data))
	writeAt := func(file *os.File, at int64, data ...byte) error {
		_, err := file.WriteAt(data, at)
		return err
	}
	for _, harm := range []struct {
		finding string
		do      func(path string, file *os.File) error
	}{
		{"DATA LOST", func(_ string, file *os.File) error { return file.Truncate(end - 1) }},
		{"DATA LOST", func(_ string, file *os.File) error { return writeAt(file, end/2, ^v.data[end/2]) }},
		{"never wrote", func(_ string, file *os.File) error { return writeAt(file, end+100, 1) }},
		{"DATA EXPOSED: it holds [", func(path string, _ *os.File) error { return os.Mkdir(filepath.Join(path, "theirs"), 0o700) }},
	} {
		must.Do(t, user.use(ctx, v, harm.do))
		must.Do(t, mentions(user.verify(ctx, v), harm.finding))
		must.Do(t, user.use(ctx, v, func(path string, file *os.File) error {
			return errors.Join(writeAt(file, 0, v.data...), file.Truncate(end), os.RemoveAll(filepath.Join(path, "theirs")))
		}))
		must.Do(t, user.verify(ctx, v))
	}
	v.usable += growth / 2
	must.Do(t, mentions(user.verify(ctx, v), "it offers"))
}

// tripSharing offers a volume's disk to a second claim.
func tripSharing(t *testing.T, user *tenant, v *volume) {
	ctx, twin := t.Context(), &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: v.claim.Spec.VolumeName}}
	must.Do(t, user.await(ctx, twin, "be read", func() bool { return true }))
	twin.ObjectMeta, twin.Spec.ClaimRef = metav1.ObjectMeta{Name: "twin"}, nil
	twin.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	claim := user.newClaim(v.contents, nil)
	claim.Spec.VolumeName = twin.Name
	must.Do(t, errors.Join(user.create(ctx, twin), user.create(ctx, claim)))
	_, err := user.awaitBinding(ctx, claim)
	must.Do(t, mentions(err, "is shared"))
}

// tripLeaks counts on a volume, a pod and a snapshot being there, and adds what is left only by a fault.
func tripLeaks(t *testing.T, w *world, n *node) {
	must.Do(t, os.Mkdir(filepath.Join(n.store, "scratch", "draft"), 0o700))
	must.Do(t, w.Client.Create(t.Context(), &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: metav1.NamespaceDefault, Name: "journal", Labels: map[string]string{journalLabel: "other"},
		},
		Data: map[string]string{"order": "{}"},
	}))
	control, err := os.Open("/dev/loop-control")
	must.Do(t, err)
	defer func() { must.Do(t, control.Close()) }()
	number := firstOwnDevice
	testenv.Eventually(t, "a loop device", func() error {
		number++
		return unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_ADD, number)
	})
	leaks := w.leaks(t.Context())
	testenv.Eventually(t, "the loop device to go", func() error {
		return unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_REMOVE, number)
	})
	must.Do(t, mentions(leaks,
		"Pod claim-0 is left", "PersistentVolumeClaim claim-0 is left", "PersistentVolume pvc-", "VolumeSnapshot snapshot-",
		"VolumeSnapshotContent ",
		"orders are open", "store/volumes holds", "store/snapshots holds", "store/scratch holds",
		"state/pods holds", "state/records holds", "state/staging holds", "state/volumes holds", "the agent of "+n.name,
		" is mounted", " has the file ", fmt.Sprintf("loop%d is left with no file", number)))
}

// tripGrowth keeps connections open, each of which costs a server a file and a goroutine.
func tripGrowth(t *testing.T, w *world) {
	before, err := w.footprints()
	must.Do(t, err)
	var findings []string
	for _, p := range w.processes {
		address, err := url.Parse(p.metrics)
		must.Do(t, err)
		// What the tenant has just set going may end meanwhile.
		for range 4 * goroutineSlack {
			conn, err := net.Dial("tcp", address.Host)
			must.Do(t, err)
			t.Cleanup(func() { must.Do(t, conn.Close()) })
			_, err = io.WriteString(conn, "GET /none HTTP/1.1\r\nHost: soak\r\n\r\n")
			must.Do(t, err)
		}
		// Nothing that a test can ask for makes a heap grow, so this one is said to have been smaller.
		was := before[p.role]
		was.heapGoal = -heapSlack
		before[p.role] = was
		for _, what := range []string{"goroutines", "open files", "heap"} {
			findings = append(findings, "the "+p.role+" grew in "+what)
		}
	}
	testenv.Eventually(t, "the growth to show", func() error {
		_, err := w.growth(before)
		return mentions(err, findings...)
	})
}
