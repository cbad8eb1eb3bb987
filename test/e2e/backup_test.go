//go:build linux

package e2e

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/tests3"
)

func init() {
	onThreeNodes("a backup outlives its node", backUpAndLoseNode)
	onThreeNodes("a schedule frees its expired backups", scheduleBackups)
}

// tryWithKeys runs stowage with the repository's password and keys.
func (b *box) tryWithKeys(args ...string) (string, error) {
	cmd := b.command("stowage", args...)
	for name, value := range tests3.Settings() {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	output, err := cmd.CombinedOutput()
	b.noteRace("stowage", string(output))
	return string(output), err
}

func (b *box) withKeys(t *testing.T, args ...string) string {
	t.Helper()
	output, err := b.tryWithKeys(args...)
	if err != nil {
		t.Fatalf("stowage %s: %v\n%s", strings.Join(args, " "), err, output)
	}
	return output
}

// useRepository gives the sandbox a directory for its backups.
func (b *box) useRepository(t *testing.T) string {
	t.Helper()
	repository := filepath.Join(b.home, "backups")
	b.withKeys(t, "up", "--backup-repository", repository)
	return repository
}

// backupsOf returns the IDs of a claim's backups, oldest first.
func (b *box) backupsOf(t *testing.T, repository, claim string) (ids []string) {
	t.Helper()
	var all []struct{ ID, Claim string }
	must.Do(t, json.Unmarshal([]byte(b.withKeys(t, "backup", "list", "--repository", repository, "-o", "json")), &all))
	for _, one := range all {
		if one.Claim == claim {
			ids = append(ids, one.ID)
		}
	}
	return ids
}

func backUpAndLoseNode(t *testing.T, b *box) {
	const name = "pvc/vault"
	b.refuse(t, "", []string{"up", "--backup-repository", "backups"}, "no default one")
	output, _ := b.tryWithKeys("up", "--backup-repository", filepath.Join(b.dir, "store", "backups"))
	contains(t, output, "would delete the backups")
	repository := b.useRepository(t)
	must.Do(t, filepath.WalkDir(filepath.Join(b.dir, "cluster", "backup"), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && must.Get(entry.Info())(t).Mode().Perm()&0o077 != 0 {
			t.Errorf("others may read %s", path)
		}
		return err
	}))

	b.up(t, claim("vault", waits)+podOn("stowage-3", "vault", "vault"))
	b.refuse(t, "", []string{"backup", name, "--class=stowage"}, "its snapshots are no backups")
	first := b.fill(t, "vault")
	contains(t, b.stowage(t, "backup", name, "--name=vault-1"), "The backup is whole")
	second := b.fill(t, "vault")
	b.stowage(t, "backup", name, "--name=vault-2")
	ids := b.backupsOf(t, repository, "vault")
	if len(ids) != 2 {
		t.Fatalf("the repository has %v, want two backups", ids)
	}

	t.Log("with the node gone, another restores one backup and deletes the other")
	b.stowage(t, "down", "--node=stowage-3")
	b.stowage(t, "restore", name, "--from=vault-2", "--as=vault-copy")
	b.run(t, podOn("stowage-2", "vault-copy", "vault-copy"), "kubectl", "create", "-f", "-")
	b.assertData(t, "vault-copy", second)
	content := b.field(t, "vs/vault-2", ".status.boundVolumeSnapshotContentName")
	b.kubectl(t, "patch", "volumesnapshotcontent", content, "--type=merge", "-p", `{"spec":{"deletionPolicy":"Delete"}}`)
	b.kubectl(t, "delete", "volumesnapshot", "vault-2", "--timeout="+testenv.Patience.String())
	b.kubectl(t, "delete", "volumesnapshot", "vault-1", "--timeout="+testenv.Patience.String())
	if left := b.backupsOf(t, repository, "vault"); !slices.Equal(left, ids[:1]) {
		t.Fatalf("the repository has %v, want only the retained %s", left, ids[0])
	}

	t.Log("the retained one is restored in place by its ID, in its own namespace only")
	b.kubectl(t, "delete", "pod", "vault-copy")
	b.refuse(t, "", []string{"restore", "pvc/vault-copy", "--from", ids[1]}, "no such backup")
	b.stowage(t, "restore", "pvc/vault-copy", "--from", ids[0])
	b.stowage(t, "up")
	b.up(t, pod("vault-copy", "vault-copy"))
	b.assertData(t, "vault-copy", first)
	b.kubectl(t, "create", "namespace", "vault-neighbour")
	b.refuse(t, "", []string{"restore", name, "-n", "vault-neighbour", "--from", ids[0], "--as=stolen"}, "another namespace")
	if phase := b.kubectl(t, "get", "pvc/stolen", "-n", "vault-neighbour", "-o", "jsonpath={.status.phase}"); phase != "Pending" {
		t.Errorf("the claim whose restore failed is %s", phase)
	}
	b.kubectl(t, "delete", "pvc/stolen", "-n", "vault-neighbour")

	t.Log("a local snapshot goes into a new claim too")
	b.takeSnapshot(t, "vault")
	b.stowage(t, "restore", name, "--from=snapshot/vault", "--as=vault-local")
	b.up(t, pod("vault-local", "vault-local"))
	b.assertData(t, "vault-local", second)
	b.refuse(t, "", []string{"restore", name, "--from=snapshot/vault", "--as=vault-copy"}, "makes only new claims")
}

func scheduleBackups(t *testing.T, b *box) {
	const schedule = "snapshotschedule/diary"
	repository := b.useRepository(t)
	b.up(t, claim("diary", waits)+pod("diary", "diary"))
	data := b.fill(t, "diary")
	b.kubectl(t, "label", "pvc/diary", "backup=diary")
	b.stowage(t, "backup", "pvc/diary", "--name=diary-by-hand")
	b.up(t, `---
{apiVersion: stowage.local/v1alpha1, kind: SnapshotSchedule, metadata: {name: diary}, spec: {
  selector: {matchLabels: {backup: diary}}, volumeSnapshotClassName: stowage-backup,
  schedule: "@every 3s", timeZone: Asia/Kathmandu, keep: {last: 1}}}`)
	await := func(what string, holds func(ids []string) bool) (ids []string) {
		t.Helper()
		testenv.Eventually(t, what, func() error {
			if ids = b.backupsOf(t, repository, "diary"); !holds(ids) {
				return fmt.Errorf("the repository has %v", ids)
			}
			return nil
		})
		return ids
	}
	early := await("the first run", func(ids []string) bool { return len(ids) > 1 })
	await("its backup to expire", func(ids []string) bool { return len(ids) > 1 && !slices.Contains(ids, early[1]) })
	b.awaitEvent(t, schedule, "RunSucceeded")

	t.Log("while the repository is away, the schedule says why it fails and keeps what it has")
	must.Do(t, os.Rename(repository, repository+".away"))
	b.awaitEvent(t, schedule, "ScheduleFailing", "of claim diary")
	testenv.Eventually(t, "explain to tell", func() error {
		if output, _ := b.try("", "stowage", "explain"); !strings.Contains(output, "snapshotschedule/diary") {
			return fmt.Errorf("it prints:\n%s", output)
		}
		return nil
	})
	b.kubectl(t, "delete", schedule)
	must.Do(t, os.Rename(repository+".away", repository))
	good := strings.Fields(b.kubectl(t, "get", "vs", "-l", "stowage.local/schedule-uid", "-o",
		`jsonpath={.items[?(@.status.readyToUse==true)].metadata.name}`))
	if len(good) == 0 || b.backupsOf(t, repository, "diary")[0] != early[0] {
		t.Fatalf("the schedule left %v, and the repository has %v", good, b.backupsOf(t, repository, "diary"))
	}
	b.up(t, claim("diary-copy", fromSnapshot(good[len(good)-1]))+pod("diary-copy", "diary-copy"))
	b.assertData(t, "diary-copy", data)
	b.kubectl(t, "delete", "vs", "-l", "stowage.local/schedule-uid", "--wait=false")
}
