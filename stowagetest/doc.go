// Package stowagetest gives a test's API server, such as envtest's, working
// storage. After one call to Start, claims bind, provision, expand, clone and
// snapshot, and deleted ones go away. It needs no root, scheduler, kubelet or
// node, and runs on Linux and macOS.
//
// Stowage's own controller and driver run inside the test's process, and each
// volume is a temporary directory. Nothing mounts it, so any size, access mode,
// volume mode and class parameter is accepted and none is enforced.
//
// With no scheduler to ask, a claim whose class says WaitForFirstConsumer binds
// at once, whether or not a pod uses it.
//
// A StatefulSet gets its claims, though no pods.
//
// Inject makes provisioning slow or fail, or expansion fail, and Fill makes a volume
// look full. With Options.Nodes, each volume lies on a Node, which
// StopNode can take away.
package stowagetest
