//go:build linux

package e2e

import (
	"strings"
	"syscall"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testpostgres"
	"github.com/stowage/stowage/internal/testkit/tests3"
)

// killControllerDuring holds the driver still until its controller has called it, and kills that controller as the driver sets to work.
func (b *box) killControllerDuring(t *testing.T, call func()) {
	t.Helper()
	pids := map[string]int{}
	for _, process := range b.status(t).Processes {
		pids[process.Name] = process.PID
	}
	driver, controller := pids["driver"], pids["csi-controller"]
	if driver <= 0 || controller <= 0 {
		t.Fatalf("the processes are %v", pids)
	}
	must.Do(t, syscall.Kill(driver, syscall.SIGSTOP))
	defer func() {
		must.Do(t, syscall.Kill(driver, syscall.SIGCONT))
		must.Do(t, syscall.Kill(controller, syscall.SIGKILL))
	}()
	call()
}

func TestAPurgedClusterComesBackFromS3(t *testing.T) {
	t.Parallel()
	b := newBox(t, root)
	testpostgres.Require(t)
	repository := tests3.Start(t).URL("shop")
	files := class("files", "backend: directory")
	diskPod := strings.Replace(pod("disk", "disk"),
		"volumeMounts: [{name: data, mountPath: /data}]", "volumeDevices: [{name: data, devicePath: /dev/data}]", 1)
	b.withKeys(t, "up", "--backup-repository", repository)
	b.up(t, files+sizedClaim("db", "256Mi", waits)+pod("db", "db")+claim("disk", "volumeMode: Block")+diskPod+
		claim("files", "storageClassName: files")+pod("files", "files"))
	b.kubectl(t, "label", "pvc/db", "app=shop")
	b.kubectl(t, "create", "namespace", "annex")
	b.up(t, strings.Replace(claim("spare", ""), "name: spare", "name: spare, namespace: annex", 1))
	b.kubectl(t, "wait", "pvc/spare", "-n", "annex", "--for=jsonpath={.status.phase}=Bound", "--timeout="+testenv.Patience.String())
	b.stowage(t, "backup", "pvc/spare", "-n", "annex")

	blocks := noise("blocks", 4*mebibyte)
	b.write(t, b.mounted(t, "disk", "data").Path, string(blocks))
	b.stowage(t, "backup", "pvc/disk")
	b.fill(t, "files")
	b.stowage(t, "backup", "pvc/files")
	newest := b.fill(t, "files")
	b.stowage(t, "backup", "pvc/files")

	database := testpostgres.Start(t, b.mounted(t, "db", "data").Path)
	database.Run("pgbench", "--initialize", "--scale=1", "--quiet")
	load := testenv.StartCommand(t, database.Command("pgbench", "--no-vacuum", "--client=2", "--rate=200", "--time=900"))
	const transactions = "select count(*) from pgbench_history"
	var backup *testenv.Process
	b.killControllerDuring(t, func() {
		backup = testenv.StartCommand(t, b.command("stowage", "backup", "pvc/db", "--name=first"))
		b.kubectl(t, "wait", "--for=create", "vs/first", "--timeout="+testenv.Patience.String())
		content := "vsc/snapcontent-" + b.field(t, "vs/first", ".metadata.uid")
		b.kubectl(t, "wait", "--for=create", content, "--timeout="+testenv.Patience.String())
		b.awaitField(t, content, `.metadata.annotations.snapshot\.storage\.kubernetes\.io/volumesnapshot-being-created`, "yes")
	})
	<-backup.Done()
	contains(t, backup.Output(), "The backup is whole")
	committed := database.Number(transactions)
	t.Log(b.stowage(t, "backup", "pvc/db"))
	select {
	case <-load.Done():
		t.Fatalf("pgbench ended before the backups did:\n%s", load.Output())
	default:
	}
	load.Kill()
	database.Stop()
	describe := func() string {
		return b.kubectl(t, "get", "pvc", "-A", "-o",
			`jsonpath={range .items[*]}{.metadata.namespace}/{.metadata.name} {.metadata.labels} `+
				`{.spec.resources} {.spec.storageClassName} {.spec.accessModes} {.spec.volumeMode}{"\n"}{end}`)
	}
	claims := describe()

	b.stowage(t, "down", "--purge")
	b.withKeys(t, "up", "--backup-repository", repository)
	all := []string{"restore", "--all", "--repository", repository}
	output, err := b.tryWithKeys(all...)
	if err == nil {
		t.Errorf("restore --all succeeded without the class of a claim:\n%s", output)
	}
	contains(t, output, "Claim default/disk is restored", "Claim annex/spare is restored", "until you create its StorageClass, files")

	t.Log("the sandbox remembers the repository, and the command can be repeated")
	b.stowage(t, "down")
	b.up(t, files)
	contains(t, b.withKeys(t, all...), "Claim default/disk exists, and is left as it is", "default/db is filled when a pod first uses it")
	if restored := describe(); restored != claims {
		t.Errorf("the claims were\n%sand are\n%s", claims, restored)
	}
	b.up(t, diskPod+pod("files", "files"))
	assertChecksum(t, b.mounted(t, "disk", "data").Path, blocks)
	b.assertData(t, "files", newest)
	b.killControllerDuring(t, func() {
		b.run(t, pod("db", "db"), "kubectl", "create", "-f", "-")
		b.awaitEvent(t, "pvc/db", "is creating the volume")
	})

	database = testpostgres.Start(t, b.mounted(t, "db", "data").Path)
	database.Run("pg_amcheck", "--install-missing", "--heapallindexed", "--parent-check")
	balance := "select (select sum(abalance) from pgbench_accounts) - (select sum(delta) from pgbench_history)"
	if got, off := database.Number(transactions), database.Number(balance); committed == 0 || got < committed || off != 0 {
		t.Errorf("%d transactions were committed before the backup, and it has %d, whose sum is off by %d", committed, got, off)
	}
	database.Stop()
}
