// Package e2e tests the built binary against the real Kubernetes programs, with
// real mounts.
//
// A sandbox takes seconds to start, so a new scenario joins the shared one, from
// a file of its own:
//
//	func init() { onThreeNodes("a claim is restored", restoreClaim) }
//
//	func restoreClaim(t *testing.T, b *box) {
//		b.up(t, claim("ledger", waits)+podOn("stowage-2", "ledger", "ledger"))
//		data := b.fill(t, "ledger")
//		…
//		b.assertData(t, "ledger", data)
//	}
//
// harness_test.go runs commands, manifests_test.go writes objects, and
// checks_test.go waits and compares.
//
// STOWAGE_E2E_BINARY names a binary to test in place of a fresh build. If it was
// built with -race, a report in any log or output fails the test.
package e2e
