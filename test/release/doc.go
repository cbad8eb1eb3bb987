// Package release tests what a user downloads or builds. The tests of a whole
// build are behind flags, which docs/contributing.md gives.
package release
