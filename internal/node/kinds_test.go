//go:build linux

package node_test

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/testkit/must"
)

const anyHost = `nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}`

func TestHostPathsAreCheckedByTypeAndKeepTheirData(t *testing.T) {
	r := newRig(t).start()
	listener, err := net.Listen("unix", r.path("socket"))
	must.Do(r, err)
	defer func() { must.Do(r, listener.Close()) }()
	must.Do(r, unix.Mknod(r.path("null"), unix.S_IFCHR|0o600, int(unix.Mkdev(1, 3))))
	r.bind("claimed", `hostPath: {path: %s/claimed}`, r.dir)
	r.pod("good", `
volumes:
- {name: dir, hostPath: {path: %s/new/dir, type: DirectoryOrCreate}}
- {name: file, hostPath: {path: %[1]s/file, type: FileOrCreate}}
- {name: socket, hostPath: {path: %[1]s/socket, type: Socket}}
- {name: char, hostPath: {path: %[1]s/null, type: CharDevice}}
- {name: claimed, persistentVolumeClaim: {claimName: claimed}}`, r.dir)
	r.mounted("good")
	verify := r.fill(r.at("good", "dir", "data"))
	must.Do(r, os.WriteFile(r.at("good", "file"), []byte("one"), 0o644))
	must.Do(r, os.WriteFile(r.at("good", "claimed", "data"), []byte("two"), 0o644))

	r.pod("bad", `
volumes:
- {name: missing, hostPath: {path: %s/late, type: Directory}}
- {name: file, hostPath: {path: %[1]s/new, type: File}}
- {name: block, hostPath: {path: %[1]s/null, type: BlockDevice}}
- {name: orphan, hostPath: {path: %[1]s/no/parent, type: FileOrCreate}}
- {name: nfs, nfs: {server: example.com, path: /}}`, r.dir)
	r.stuck("bad", "missing", "no such file")
	r.stuck("bad", "file", "is not a file")
	r.stuck("bad", "block", "is not a block device")
	r.stuck("bad", "orphan", "no such file")
	r.event("bad", "FailedMount", `volume "nfs": this node does not serve nfs volumes`)
	r.absent(r.at("bad"))

	r.pod("reader", `
volumes: [{name: dir, hostPath: {path: %s/new/dir}}, {name: unused, hostPath: {path: %[1]s/unused}}]
containers: [{name: app, volumeMounts: [{name: dir, mountPath: /dir, readOnly: true}]}]`, r.dir)
	r.mounted("reader")
	err = os.Remove(r.at("reader", "dir", "data"))
	r.check(errors.Is(err, syscall.EROFS), "removing from a read-only mount: %v", err)
	r.absent(r.path("unused"))

	r.finish()
	verify(r.path("new", "dir", "data"))
	r.holds(r.path("file"), "one")
	r.holds(r.path("claimed", "data"), "two")
}

func TestHostPathsCanBeLimited(t *testing.T) {
	r := newRig(t, anyUser)
	must.Do(r, errors.Join(
		os.MkdirAll(r.path("srv"), 0o755),
		os.MkdirAll(r.path("srv2"), 0o755),
		os.Symlink("../srv2", r.path("srv", "link")),
	))
	r.start("--allow-host-path", r.path("srv"))
	r.bind("local", "local: {path: %s}\n%s", r.path("srv2"), anyHost)
	r.pod("good", `volumes: [{name: data, hostPath: {path: %s/srv/a/b}}]`, r.dir)
	r.pod("bad", `
volumes:
- {name: sibling, hostPath: {path: %s/srv2/new}}
- {name: link, hostPath: {path: %[1]s/srv/link/new, type: DirectoryOrCreate}}
- {name: local, persistentVolumeClaim: {claimName: local}}`, r.dir)
	r.mounted("good")
	r.stuck("bad", "sibling", "--allow-host-path")
	r.stuck("bad", "link", "leads out of")
	r.stuck("bad", "local", "--allow-host-path")
	r.absent(r.path("srv2", "new"))
	r.finish()
}

// loopDevice attaches a file that begins with some bytes.
func (r *rig) loopDevice(name string, start []byte) string {
	must.Do(r, errors.Join(os.WriteFile(r.path(name), start, 0o600), os.Truncate(r.path(name), 16<<20)))
	out, err := exec.Command("losetup", "--find", "--show", r.path(name)).Output()
	must.Do(r, err)
	device := strings.TrimSpace(string(out))
	r.Cleanup(func() { must.Do(r, exec.Command("losetup", "--detach", device).Run()) })
	return device
}

func TestLocalVolumesAreDirectoriesOrDevices(t *testing.T) {
	r := newRig(t).start()
	must.Do(r, os.Mkdir(r.path("dir"), 0o755))
	r.bind("dir", "local: {path: %s}\n%s", r.path("dir"), anyHost)
	r.bind("blank", "local: {path: %s}\n%s", r.loopDevice("blank.img", nil), anyHost)
	written := r.loopDevice("written.img", []byte("a database's own format"))
	r.bind("written", "local: {path: %s}\n%s", written, anyHost)
	r.bind("raw", "volumeMode: Block\nlocal: {path: %s}\n%s", written, anyHost)
	r.bind("elsewhere", "local: {path: %s}\n%s", r.path("dir"), strings.Replace(anyHost, "Exists", "DoesNotExist", 1))

	const spec = `volumes: [{name: dir, persistentVolumeClaim: {claimName: dir}}, {name: disk, persistentVolumeClaim: {claimName: blank}}]`
	first := r.pod("first", spec)
	r.mounted("first")
	inDirectory, onDisk := r.fill(r.at("first", "dir", "file")), r.fill(r.at("first", "disk", "file"))
	r.delete(first)
	r.gone(first)
	must.Do(r, r.leaks())
	r.pod("second", spec)
	r.mounted("second")
	inDirectory(r.path("dir", "file"))
	onDisk(r.at("second", "disk", "file"))

	r.podWith("formatter", "written")
	r.stuck("formatter", "data", "is not blank, so it is not formatted")
	r.pod("raw", `
volumes: [{name: raw, persistentVolumeClaim: {claimName: raw}}]
containers: [{name: app, volumeDevices: [{name: raw, devicePath: /dev/raw}]}]`)
	r.mounted("raw")
	content, err := os.ReadFile(r.at("raw", "raw"))
	must.Do(r, err)
	r.check(strings.HasPrefix(string(content), "a database's own format"), "the device lost its content")
	r.podWith("far", "elsewhere")
	r.stuck("far", "data", "node affinity does not match")
	r.finish()
}

func TestAnEmptyDirIsNeverEmptiedAcrossAMount(t *testing.T) {
	r := newRig(t).start()
	pod := r.pod("app", `volumes: [{name: disk, emptyDir: {}}, {name: memory, emptyDir: {medium: Memory, sizeLimit: 1Mi}}]`)
	inner := filepath.Join(r.mounted("app").Volumes[0].Path, "deep", "inner")
	err := os.WriteFile(r.at("app", "memory", "file"), make([]byte, 2<<20), 0o644)
	r.check(errors.Is(err, syscall.ENOSPC), "writing past the size limit: %v", err)

	// The bind is from the same filesystem, so its device number gives it no protection.
	must.Do(r, errors.Join(
		os.Mkdir(r.path("precious"), 0o755),
		os.MkdirAll(inner, 0o755),
		os.Symlink(r.path("precious"), r.at("app", "disk", "link")),
	))
	verify := r.fill(r.path("precious", "file"))
	must.Do(r, unix.Mount(r.path("precious"), inner, "", unix.MS_BIND, ""))
	r.delete(pod)
	r.event("app", "FailedUnmount", "nothing is deleted across one")
	verify(filepath.Join(inner, "file"))
	must.Do(r, unix.Unmount(inner, 0))
	r.finish()
	verify(r.path("precious", "file"))
}

func TestSubPathsStayInsideTheirVolume(t *testing.T) {
	r := newRig(t).start()
	must.Do(r, errors.Join(
		os.MkdirAll(r.path("volume", "real"), 0o755),
		os.Mkdir(r.path("outside"), 0o755),
		os.Chmod(r.path("volume"), 0o777),
	))
	for link, target := range map[string]string{"inside": "real", "relative": "../outside", "absolute": r.path("outside")} {
		must.Do(r, os.Symlink(target, r.path("volume", link)))
	}
	r.pod("good", `
volumes: [{name: data, hostPath: {path: %s}}]
containers:
- name: app
  env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
  volumeMounts:
  - {name: data, mountPath: /a, subPath: inside, readOnly: true}
  - {name: data, mountPath: /b, subPathExpr: logs/$(POD)}`, r.path("volume"))
	parts := r.mounted("good").Volumes[0].SubPaths
	r.check(len(parts) == 2 && parts[1].SubPath == "logs/good" && parts[1].MountPath == "/b", "got %+v", parts)
	must.Do(r, os.WriteFile(r.at("good", "data.app.1", "file"), []byte("log"), 0o644))
	r.owned(r.path("volume", "logs", "good"), 0, 0, fs.ModeDir|0o777)
	err := os.WriteFile(r.at("good", "data.app.0", "file"), nil, 0o644)
	r.check(errors.Is(err, syscall.EROFS), "writing to a read-only subPath: %v", err)

	for name, mount := range map[string]string{
		"relative": "subPath: relative/new", "absolute": "subPath: absolute", "dots": "subPathExpr: $(UP)/outside",
	} {
		r.pod(name, `
volumes: [{name: data, hostPath: {path: %s}}]
containers: [{name: app, env: [{name: UP, value: ..}], volumeMounts: [{name: data, mountPath: /a, %s}]}]`, r.path("volume"), mount)
	}
	r.stuck("relative", "data", "leads out of")
	r.stuck("absolute", "data", "leads out of")
	r.stuck("dots", "data", "without '..'")
	r.absent(r.path("outside", "new"))
	r.finish()
	r.holds(r.path("volume", "logs", "good", "file"), "log")
}

func TestFilesFollowTheirSourcesAtomically(t *testing.T) {
	r := newRig(t).start()
	config := &corev1.ConfigMap{ObjectMeta: r.meta("config"), Data: map[string]string{"a": "0", "b": "0", "old": "x"}}
	secret := &corev1.Secret{ObjectMeta: r.meta("secret"), StringData: map[string]string{"key": "one"}}
	r.create(config, &corev1.ServiceAccount{ObjectMeta: r.meta("robot")})
	pod := r.pod("app", `
serviceAccountName: robot
securityContext: {runAsUser: 1234}
volumes:
- {name: config, configMap: {name: config}}
- {name: secret, secret: {secretName: secret, items: [{key: key, path: deep/key, mode: 0400}]}}
- {name: info, downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}
- name: all
  projected:
    sources:
    - configMap: {name: absent, optional: true}
    - secret: {name: secret}
    - serviceAccountToken: {path: token, audience: vault}`)
	r.event("app", "FailedMount", "secret secret does not exist")
	r.create(secret)
	r.mounted("app")
	r.holds(r.at("app", "secret", "deep", "key"), "one")
	r.owned(r.at("app", "secret", "deep", "key"), 0, 0, 0o400)
	r.owned(r.at("app", "all", "token"), 1234, 0, 0o600)
	var volume unix.Statfs_t
	must.Do(r, unix.Statfs(r.at("app", "secret"), &volume))
	r.check(volume.Type == unix.TMPFS_MAGIC, "a secret is on a filesystem of type %x", volume.Type)
	token, err := os.ReadFile(r.at("app", "all", "token"))
	must.Do(r, err)
	review := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: string(token), Audiences: []string{"vault"}}}
	r.create(review)
	r.check(review.Status.User.Username == "system:serviceaccount:"+r.ns+":robot", "the token is reviewed as %+v", review.Status)

	// Were the files replaced one by one, one of the two would be seen ahead of the other.
	for _, value := range []string{"1", "2", "3", "4", "5"} {
		r.patch(config, `{"data":{"a":"`+value+`","b":"`+value+`","old":null}}`)
		for read, last := 0, ""; last != value; read++ {
			got, err := os.ReadFile(r.at("app", "config", []string{"a", "b"}[read%2]))
			if errors.Is(err, fs.ErrNotExist) {
				continue // The path was resolved just before the old set was removed.
			}
			must.Do(r, err)
			if string(got) < last || len(got) == 0 {
				t.Fatalf("read %q after %q", got, last)
			}
			last = string(got)
		}
	}
	r.absent(r.at("app", "config", "old"))
	r.patch(pod, `{"metadata":{"labels":{"tier":"db"}}}`)
	r.holds(r.at("app", "info", "labels"), `tier="db"`)
	r.patch(secret, `{"stringData":{"key":"two"}}`)
	r.holds(r.at("app", "all", "key"), "two")
	r.holds(r.at("app", "secret", "deep", "key"), "two")

	r.delete(secret)
	kept := r.stuck("app", "secret", "does not exist")
	r.check(kept.State == status.Mounted, "a volume whose secret was deleted is %s", kept.State)
	r.holds(r.at("app", "secret", "deep", "key"), "two")
	r.finish()
}

func TestOnlyThePodsOwnUsersCanEnterItsDirectory(t *testing.T) {
	r := newRig(t).start()
	r.pod("closed", `volumes: [{name: data, emptyDir: {}}]`)
	r.pod("open", "securityContext: {runAsUser: 1001, fsGroup: 2001}\nvolumes: [{name: data, emptyDir: {}}]")
	r.mounted("closed")
	r.mounted("open")
	for _, c := range []struct {
		path     string
		uid, gid uint32
		may      bool
	}{
		{r.at("closed", "data", "a"), 1001, 2001, false},
		{r.at("open", "data", "b"), 1001, 5, true},
		{r.at("open", "data", "c"), 5, 2001, true},
		{r.at("open", "data", "d"), 5, 0, false},
		{r.at("open", "beside"), 1001, 2001, false},
	} {
		touch := exec.Command("touch", c.path)
		touch.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: c.uid, Gid: c.gid}}
		out, err := touch.CombinedOutput()
		r.check((err == nil) == c.may, "%+v: %v %s", c, err, out)
	}
	r.finish()
}

func TestAnOrdinaryUserGetsLinksInPlaceOfMounts(t *testing.T) {
	r := newRig(t, asOrdinaryUser).withDriver().start()
	disk := r.disk("data")
	r.create(&corev1.Secret{ObjectMeta: r.meta("secret"), StringData: map[string]string{"key": "one"}})
	r.bind("local", "local: {path: %s}\n%s", r.dir, anyHost)
	const spec = `
securityContext: {fsGroup: 2000}
volumes:
- {name: data, persistentVolumeClaim: {claimName: data}}
- {name: local, persistentVolumeClaim: {claimName: local}}
- {name: host, hostPath: {path: %s/host}}
- {name: scratch, emptyDir: {medium: Memory}}
- {name: secret, secret: {secretName: secret}}
containers:
- name: app
  volumeMounts:
  - {name: data, mountPath: /a, subPath: part}
  - {name: local, mountPath: /b}
  - {name: host, mountPath: /c}
  - {name: scratch, mountPath: /d}
  - {name: secret, mountPath: /e}`
	first := r.pod("first", spec, r.dir)
	r.mounted("first")
	r.check(len(r.mounts(r.state)) == 0, "an ordinary user mounted %q", r.mounts(r.state))
	inClaim, onHost := r.fill(r.at("first", "data.app.0", "file")), r.fill(r.at("first", "host", "file"))
	onHost(r.at("first", "local", "host", "file"))
	r.holds(r.at("first", "secret", "key"), "one")

	must.Do(r, r.agent.Stop())
	r.start().ready()
	r.mounted("first")
	r.check(r.tap.count("NodePublishVolume", disk.id()) == 1, "a restart published the volume again")
	r.delete(first)
	r.gone(first)
	r.pod("second", spec, r.dir)
	r.mounted("second")
	inClaim(r.at("second", "data", "part", "file"))
	r.finish()
	onHost(r.path("host", "file"))
}
