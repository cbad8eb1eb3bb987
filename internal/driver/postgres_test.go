//go:build linux

package driver_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testpostgres"
)

func TestPostgreSQLRecoversFromASnapshotTakenUnderLoad(t *testing.T) {
	if testing.Short() {
		t.Skip("starts PostgreSQL")
	}
	t.Parallel()
	testpostgres.Require(t)
	for name, newRig := range map[string]func(*testing.T) *rig{
		"image":     func(t *testing.T) *rig { return newRig(t, driver.ModeLoop) },
		"subvolume": newBtrfsRig,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const transactions = "SELECT count(*) FROM pgbench_history"
			r := newRig(t).start()
			v := r.claim("data", "", 384*mib)
			original := testpostgres.Start(t, v.up())
			original.Run("pgbench", "--initialize", "--scale=1", "--quiet")
			// The rate keeps the log within the volume however long the test takes.
			load := testenv.StartCommand(t, original.Command("pgbench", "--no-vacuum", "--client=4", "--rate=1000", "--time=600"))
			advance := func(past int) (committed int) {
				testenv.Eventually(t, "pgbench commits", func() error {
					if committed = original.Number(transactions); committed < past+300 {
						return fmt.Errorf("%d transactions: %s", committed, load.Tail())
					}
					return nil
				})
				return committed
			}
			// From here on, recovery needs both the tables' files and the log.
			advance(0)
			original.Run("psql", "--command=CHECKPOINT")
			before := advance(original.Number(transactions))
			must.Do(t, v.snapshot("snap"))
			after := original.Number(transactions)
			advance(after)
			load.Kill()
			original.Stop()

			restored := testpostgres.Start(t, r.claim("restored", "", 384*mib).restoring("snap").up())
			if !strings.Contains(restored.Log(), "redo done") {
				t.Error("the server replayed no log")
			}
			restored.Run("pg_amcheck", "--install-missing", "--heapallindexed", "--parent-check")
			// A transaction is in the log a moment before it can be seen, and each client has one.
			if got := restored.Number(transactions); got < before || got > after+4 {
				t.Errorf("the snapshot holds %d transactions, and was taken between %d and %d", got, before, after)
			}
			for table, column := range map[string]string{"accounts": "abalance", "tellers": "tbalance", "branches": "bbalance"} {
				query := fmt.Sprintf("SELECT (SELECT sum(%s) FROM pgbench_%s) - (SELECT sum(delta) FROM pgbench_history)", column, table)
				if off := restored.Number(query); off != 0 {
					t.Errorf("the %s are off by %d", table, off)
				}
			}
		})
	}
}
