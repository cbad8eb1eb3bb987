// Package chart tests the Helm chart. The real helm installs it on a real API
// server, and the tests stand in for the kubelet: they run each container's
// arguments as a process, with a token of its pod's service account.
package chart
