package api

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// BackupClass is the VolumeSnapshotClass for backups that the chart and the sandbox install.
const BackupClass = "stowage-backup"

// SnapshotSchedule takes VolumeSnapshots of the claims of its namespace, and deletes those of them that have expired.
type SnapshotSchedule struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   ScheduleSpec   `json:"spec"`
	Status ScheduleStatus `json:"status,omitzero"`
}

// ScheduleSpec says what to take, when, and for how long.
type ScheduleSpec struct {
	// Selector picks claims. An empty one picks all.
	Selector metav1.LabelSelector `json:"selector"`
	// VolumeSnapshotClassName is empty for the default class of each claim's driver.
	VolumeSnapshotClassName string `json:"volumeSnapshotClassName,omitempty"`
	// Schedule and TimeZone are as a CronJob's, except that the default zone is UTC.
	Schedule string `json:"schedule"`
	TimeZone string `json:"timeZone,omitempty"`
	Keep     Keep   `json:"keep,omitzero"`
	// MaxAge, such as 36h or 90d, overrules Keep.
	MaxAge  string `json:"maxAge,omitempty"`
	Suspend bool   `json:"suspend,omitempty"`
}

// Keep counts, for each claim, the periods whose newest snapshot stays. The zero value keeps every snapshot.
type Keep struct {
	Last    int32 `json:"last,omitempty"`
	Hourly  int32 `json:"hourly,omitempty"`
	Daily   int32 `json:"daily,omitempty"`
	Weekly  int32 `json:"weekly,omitempty"`
	Monthly int32 `json:"monthly,omitempty"`
}

// ScheduleStatus names each run by the time at which it was due.
type ScheduleStatus struct {
	LastScheduleTime metav1.Time `json:"lastScheduleTime,omitzero"`
	NextScheduleTime metav1.Time `json:"nextScheduleTime,omitzero"`
	// LastSuccessfulTime is the last run since which every claim has a ready snapshot.
	LastSuccessfulTime metav1.Time `json:"lastSuccessfulTime,omitzero"`
	// Message says what is wrong, and is empty if nothing is.
	Message string `json:"message,omitempty"`
}

// SnapshotScheduleList is a list of SnapshotSchedules.
type SnapshotScheduleList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []SnapshotSchedule `json:"items"`
}

// DeepCopy relies on the selector being the only part of the spec and the status that is not a value.
func (s *SnapshotSchedule) DeepCopy() *SnapshotSchedule {
	next := *s
	next.ObjectMeta, next.Spec.Selector = *s.ObjectMeta.DeepCopy(), *s.Spec.Selector.DeepCopy()
	return &next
}

// DeepCopyObject implements runtime.Object.
func (s *SnapshotSchedule) DeepCopyObject() runtime.Object { return s.DeepCopy() }

// DeepCopyObject implements runtime.Object.
func (l *SnapshotScheduleList) DeepCopyObject() runtime.Object {
	next := &SnapshotScheduleList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy(), Items: make([]SnapshotSchedule, len(l.Items))}
	for i := range l.Items {
		next.Items[i] = *l.Items[i].DeepCopy()
	}
	return next
}
