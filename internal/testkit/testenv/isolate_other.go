//go:build !linux

package testenv

import "os/exec"

func isolated() bool { return false }

// Isolate does nothing: only Linux has mount namespaces.
func Isolate() {}

func dieWithParent(*exec.Cmd) {}
