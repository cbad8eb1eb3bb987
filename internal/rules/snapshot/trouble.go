package snapshot

import (
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"k8s.io/utils/ptr"
)

// Trouble returns the error of a snapshot that is not ready, or "". A call that a long copy has outlasted is none.
func Trouble(snapshot *snapshotv1.VolumeSnapshot) string {
	if Ready(snapshot) || snapshot.Status == nil || snapshot.Status.Error == nil {
		return ""
	}
	message := ptr.Deref(snapshot.Status.Error.Message, "the driver gave no reason")
	if Outlasted(message) {
		return ""
	}
	return message
}

// Outlasted reports whether an error says only that the driver is still at work. The API keeps nothing but its text.
func Outlasted(message string) bool { return names(message, "DeadlineExceeded", "Aborted") }

// Lasting reports whether an error is likely to stay until somebody acts.
func Lasting(message string) bool {
	return message != "" && !Outlasted(message) && !names(message, "Unavailable", "Canceled", "the object has been modified")
}

func names(message string, words ...string) bool {
	return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(message, word) })
}
