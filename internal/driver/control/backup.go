package control

import "strings"

// The parameters of CreateSnapshot that make it a backup.
const (
	// RepositoryParameter is a VolumeSnapshotClass's. It names one of the driver's repositories.
	RepositoryParameter = "repository"
	// ClaimParameter holds a ClaimSpec as JSON. The controller adds it.
	ClaimParameter = "stowage.local/claim"
)

// ClaimSpec is what a backup keeps of its claim, so that the claim can be made again in another cluster.
type ClaimSpec struct {
	Labels      map[string]string `json:"labels,omitempty"`
	Class       string            `json:"class,omitempty"`
	AccessModes []string          `json:"accessModes,omitempty"`
}

const handlePrefix = "backup/"

// BackupHandle returns the snapshot ID of a backup. Any node that has the repository can list, restore and delete it.
// It also serves as a Rollback's Snapshot.
func BackupHandle(repository, id string) string { return handlePrefix + repository + "/" + id }

// ParseBackupHandle undoes BackupHandle.
func ParseBackupHandle(handle string) (repository, id string, isBackup bool) {
	rest, isBackup := strings.CutPrefix(handle, handlePrefix)
	repository, id, _ = strings.Cut(rest, "/")
	return repository, id, isBackup
}
