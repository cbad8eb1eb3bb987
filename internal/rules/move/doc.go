// Package move decides how a volume goes to another node, pool or class, and how its standby is kept.
//
// The central controller turns a VolumeMove into a VolumeTransfer (Plan), and takes that through its stages (Next).
// Each node derives from the stage what to ask of its driver (SourceCall, TargetCall). No stage comes twice,
// but for Refreshing, so an answer that is on record stays true.
//
//	Move      Copying → Switching → HandingOver → Finishing → Finished
//	a group   Copying → Switching → HandingOver → Promoting → Finishing → Finished
//	Import    Copying → Switching → Stopping → HandingOver → Rebinding → Finished
//	undone    Recalling (from HandingOver) → Returning (from after Copying) → Dropping → Dropped
//	Standby   Refreshing → Dropping → Dropped
//	Failover  Refreshing → Promoting → Switching → Retiring → Retired
//
// The drivers see to it that only one copy can be staged. These rules see to it that the PV ends up naming that one,
// and that its reclaim policy is Retain for as long as it may name the other.
package move
