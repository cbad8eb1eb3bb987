//go:build linux

package driver_test

import (
	"testing"

	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// TestSanity runs csi-sanity. Ginkgo allows one suite a process, so the modes share it.
func TestSanity(t *testing.T) {
	t.Parallel()
	add := func(name string, r *rig, adjust func(*sanity.TestConfig)) {
		config := sanity.NewTestConfig()
		config.Address = r.start().options.Address
		config.TargetPath, config.StagingPath = r.path("mnt", "target"), r.path("mnt", "staging")
		config.TestVolumeSize, config.TestVolumeExpandSize, config.IdempotentCount = 16*mib, 32*mib, 2
		adjust(&config)
		ginkgo.Describe(name, func() { t.Cleanup(sanity.GinkgoTest(&config).Finalize) })
	}
	symlinks := newRig(t, driver.ModeDirectory)
	symlinks.options.Symlink = true
	add("directory", symlinks, func(*sanity.TestConfig) {})

	privileged := false
	t.Run("loop mode is included", func(t *testing.T) {
		testenv.RequireRoot(t)
		privileged = true
	})
	if privileged {
		add("bind", newRig(t, driver.ModeDirectory), func(*sanity.TestConfig) {})
		add("subvolume", newBtrfsRig(t), func(*sanity.TestConfig) {})
		add("block", newRig(t, driver.ModeLoop), func(c *sanity.TestConfig) { c.TestVolumeAccessType = "block" })
		add("ext4", newRig(t, driver.ModeLoop), func(*sanity.TestConfig) {})
	}
	suite, reporter := ginkgo.GinkgoConfiguration()
	suite.RandomSeed, reporter.NoColor, reporter.SilenceSkips = 1, true, true
	gomega.RegisterFailHandler(ginkgo.Fail)
	ginkgo.RunSpecs(t, "csi-sanity", suite, reporter)
}
