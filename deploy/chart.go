// Package deploy gives Go code the data files of the Helm chart, so that the
// sandbox runs under the very roles and policies that a cluster gets.
package deploy

import "embed"

// Files holds the chart's definitions, permissions and admission policies, at
// their paths from this directory.
//
//go:embed stowage/files/definitions stowage/files/permissions stowage/files/confinement.yaml
var Files embed.FS
