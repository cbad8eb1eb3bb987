package explain

import (
	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/explain/report"
)

// moveStory has no driver. The sandbox's tests explain moves that copy data.
func moveStory(s scene) {
	s.create(volume("@", ""), claim("data", ""))
	s.bound("data")
	subject := "claim: {name: data, uid: " + s.field("pvc/data", "metadata", "uid") + "}"
	const header = "apiVersion: stowage.local/v1alpha1\nkind: "
	asked := header + "VolumeMove\nmetadata: {name: data}\nspec: {" + subject + "}"

	s.create(asked)
	s.cure(s.expect("pvc/data", report.Moving, "waiting to begin", "volume-move-controller"), "cancel it")

	s.create(header + "VolumeTransfer\nmetadata: {name: '@'}\n" +
		"spec: {purpose: Failover, stage: Retired, namespace: '@', volume: '@', handle: old, fromNode: a, toNode: b, " + subject + "}")
	s.cure(s.expect("pvc/data", report.StaleCopy, "node a has returned"), "delete the stale copy")

	s.create(asked)
	s.runController(controller.Options{Controllers: []string{"volume-move-controller"}})
	s.cure(s.expect("pvc/data", report.MoveFailed, "keeps the volume that it had", "bring it in first"), "forget the move")
}
