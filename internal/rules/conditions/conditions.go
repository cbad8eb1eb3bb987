// Package conditions reads and edits the conditions in a claim's status, which
// apimachinery's helpers do not cover because claims have a type of their own.
package conditions

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Find returns the claim's condition of a kind, or nil.
func Find(claim *corev1.PersistentVolumeClaim, kind corev1.PersistentVolumeClaimConditionType) *corev1.PersistentVolumeClaimCondition {
	for i := range claim.Status.Conditions {
		if claim.Status.Conditions[i].Type == kind {
			return &claim.Status.Conditions[i]
		}
	}
	return nil
}

// Set gives the claim a condition and returns it. One that is already there
// keeps its time, so that a repeat changes nothing.
func Set(
	claim *corev1.PersistentVolumeClaim, kind corev1.PersistentVolumeClaimConditionType, message string, now time.Time,
) *corev1.PersistentVolumeClaimCondition {
	if Find(claim, kind) == nil {
		claim.Status.Conditions = append(claim.Status.Conditions, corev1.PersistentVolumeClaimCondition{
			Type: kind, Status: corev1.ConditionTrue, LastTransitionTime: metav1.NewTime(now),
		})
	}
	condition := Find(claim, kind)
	condition.Message = message
	return condition
}

// Drop removes the claim's conditions of some kinds.
func Drop(claim *corev1.PersistentVolumeClaim, kinds ...corev1.PersistentVolumeClaimConditionType) {
	claim.Status.Conditions = slices.DeleteFunc(claim.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
		return slices.Contains(kinds, c.Type)
	})
}
