package explain

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/rules/keep"
)

// kept reports whether a class's keepDeleted holds a Released volume. That is as it should be, and not stuck.
func kept(volume *corev1.PersistentVolume) bool { return keep.Of(volume).Kept }

// restore is the fix that gives a kept volume back to the name of its claim.
func (w *world) restore(volume *corev1.PersistentVolume) Fix {
	ref := volume.Spec.ClaimRef
	fix := Fix{
		Description: fmt.Sprintf("bring claim %s back with the data of %s, which is kept %s",
			ref.Name, volume.Name, keep.Of(volume).Phrase()),
		Command: w.commandOf("stowage", "restore", "pvc/"+ref.Name, "-n", ref.Namespace, "--from", "deleted", "--volume="+volume.Name),
	}
	if w.claim(ref.Namespace, ref.Name) != nil {
		fix.Warning = "This replaces the present claim and restarts its pods. Its volume, if it has one, is kept."
	}
	return fix
}
