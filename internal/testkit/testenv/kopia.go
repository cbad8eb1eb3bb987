package testenv

import (
	"os/exec"
	"testing"
)

// Kopia returns the stock kopia program.
func Kopia(tb testing.TB) string {
	path, err := exec.LookPath("kopia")
	if err != nil {
		tb.Skip("needs the kopia program: go install github.com/kopia/kopia@v0.23.1")
	}
	return path
}
