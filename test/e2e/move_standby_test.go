//go:build linux

package e2e

import (
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/stowage/stowage/internal/testkit/testenv"
)

// awaitStandby waits until the only transfer is a standby that shows an instant after now, and returns its node.
func (b *box) awaitStandby(t *testing.T) (node string) {
	t.Helper()
	now := time.Now()
	testenv.Eventually(t, "a fresh standby", func() error {
		var stage, asOf string
		text := b.kubectl(t, "get", "volumetransfers", "-o", "jsonpath={.items[*]['spec.stage', 'spec.toNode', 'status.target.asOf']}")
		_, _ = fmt.Sscan(text, &stage, &node, &asOf)
		if instant, err := time.Parse(time.RFC3339, asOf); err != nil || stage != "Refreshing" || !instant.After(now) {
			return fmt.Errorf("the transfers are %s", b.kubectl(t, "get", "volumetransfers", "-o", "yaml"))
		}
		return nil
	})
	return node
}

func loseNode(t *testing.T, b *box) {
	const lost = "stowage-2"
	a := b.deploy(t, "vault", single("vault", "stowage-wait"))
	if a.node(t) == lost {
		a.move(t, "--to-node=stowage")
	}
	b.kubectl(t, "annotate", "pvc", a.claim, "stowage.local/standby=1s", "stowage.local/standby-node="+lost)
	b.awaitStandby(t)
	b.refuse(t, "", []string{"move", "pvc/" + a.claim, "--from-standby", "--yes"}, "is ready")

	contains(t, a.move(t), "to node "+lost, "only the changes are sent")
	a.assertRunsOn(t, lost)
	if sent, _ := strconv.Atoi(b.field(t, "volumemove/"+a.claim, ".status.sentBytes")); sent == 0 || sent > len(a.bulk)/2 {
		t.Errorf("the move to the standby's node sent %d bytes, of a volume with %d", sent, len(a.bulk))
	}

	safe := a.acknowledged.Load()
	spare := b.awaitStandby(t)
	a.stop()
	b.cutPower(t, lost)
	b.refuse(t, "", []string{"move", "pvc/" + a.claim}, "use --from-standby")
	b.refuse(t, "no\n", []string{"move", "pvc/" + a.claim, "--from-standby"},
		"from its standby on node "+spare, "s old", "nothing was changed")
	contains(t, b.run(t, "y\n", "stowage", "move", "pvc/"+a.claim, "--from-standby"), "the stale copy on node "+lost+" is kept")
	if left := a.entries(t); left < safe {
		t.Fatalf("the standby has %d entries, and %d were written before its instant", left, safe)
	} else {
		a.acknowledged.Store(left)
	}
	a.start(t)
	b.kubectl(t, "annotate", "pvc", a.claim, "stowage.local/standby-")

	b.stowage(t, "up")
	b.awaitCopies(t, 2, "Retired")
	a.assertRunsOn(t, spare)
	b.followFix(t, a.claim, "kubectl delete volumetransfer")
	b.awaitCopies(t, 1)
	a.assertRunsOn(t, spare)

	// The end of the test checks that a standby goes with its claim.
	b.kubectl(t, "annotate", "pvc", a.claim, "stowage.local/standby=1s")
	b.awaitStandby(t)
}
