//go:build linux

package driver_test

import (
	"errors"
	"os"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/testkit/must"
)

func TestAFilesystemGrowsWhileMounted(t *testing.T) {
	t.Parallel()
	for filesystem, size := range map[string]int64{"ext4": 32 * mib, "xfs": 300 * mib} {
		t.Run(filesystem, func(t *testing.T) {
			t.Parallel()
			v, data := start(t, driver.ModeLoop).claim("data", filesystem, size), random(mib)
			dir := v.up()
			write(t, dir+"/file", data)
			before := filesystemSize(t, dir)
			must.Do(t, v.expand(size+200*mib))
			must.Do(t, v.expand(size))
			if filesystem == "ext4" && !mounts.Capable(unix.CAP_SYS_RESOURCE) {
				t.Log("without CAP_SYS_RESOURCE, ext4 is checked to grow at its next mount instead")
				wantCode(t, v.expandOnNode(), codes.FailedPrecondition, "CAP_SYS_RESOURCE")
				v.down()
				v.up()
			}
			must.Do(t, v.expandOnNode())
			wantContents(t, dir+"/file", data)
			if after, problems := filesystemSize(t, dir), v.problems(); after < before+170*mib || len(problems) > 0 {
				t.Errorf("it grew from %d to %d bytes; problems: %v", before, after, problems)
			}
		})
	}
}

func TestAnExt4WithNothingFreeGrowsAtItsNextMount(t *testing.T) {
	t.Parallel()
	v, data := start(t, driver.ModeLoop).claim("data", "ext4", 16*mib), random(mib)
	dir := v.up()
	write(t, dir+"/file", data)
	var full error
	for i := 0; full == nil; i++ {
		full = os.WriteFile(dir+"/"+strconv.Itoa(i), nil, 0o600)
	}
	if !errors.Is(full, unix.ENOSPC) || !errors.Is(os.WriteFile(dir+"/0", random(16*mib), 0o600), unix.ENOSPC) {
		t.Fatalf("the volume did not fill: %v", full)
	}
	v.down()
	must.Do(t, v.expand(144*mib))
	v.up()
	wantContents(t, dir+"/file", data)
	write(t, dir+"/more", random(32*mib))
}

func TestABlockDeviceGrowsWhilePublished(t *testing.T) {
	t.Parallel()
	v, data := start(t, driver.ModeLoop).claim("data", "block", 4*mib), random(8*mib)
	v.up()
	must.Do(t, v.expand(8*mib))
	must.Do(t, v.expandOnNode())
	write(t, v.target("pod"), data)
	wantContents(t, v.file("disk.img"), data)
}
