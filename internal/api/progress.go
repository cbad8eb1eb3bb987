package api

import "k8s.io/apimachinery/pkg/types"

// A claim or snapshot that is being copied has one event that is kept up to date, with the bytes in these annotations.
// It is all that a node may write and a namespace's user may read.
const (
	DoneAnnotation  = Driver + "/done-bytes"
	TotalAnnotation = Driver + "/total-bytes"
)

// ProgressEvent returns the name of that event.
func ProgressEvent(owner types.UID) string { return string(owner) + ".progress" }
