//go:build linux

package mounts

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
)

// MountDisk mounts a device that may be anyone's. For a writable mount it first formats a blank device, or has
// fsck check a filesystem. For a read-only mount it does neither. The filesystem "auto" is whichever is there.
//
// No step can be cancelled, since stopping half way is what does harm.
func MountDisk(device, path, filesystem string, options Options) error {
	if strings.Contains(filesystem, "/") {
		return fmt.Errorf("%q is not a type of filesystem", filesystem)
	}
	found, err := probe(device)
	if filesystem == "auto" {
		filesystem = cmp.Or(found, "ext4")
	}
	switch {
	case err != nil:
	case found == "" && options.ReadOnly():
		err = fmt.Errorf("%s has no filesystem, and is not formatted because the volume is read-only", device)
	case found == "":
		err = format(device, filesystem)
	case !options.ReadOnly():
		err = check(device)
	}
	if err != nil {
		return err
	}
	err = Mount(device, path, filesystem, options)
	if err != nil && found != "" && found != filesystem {
		return fmt.Errorf("%s holds %s: %w", device, found, err)
	}
	return err
}

// probe returns what blkid finds on a device, or "".
func probe(device string) (string, error) {
	const nothingFound = 2
	output, err := exec.Command("blkid", "-p", "-o", "export", device).CombinedOutput()
	if exitCode(err) == nothingFound {
		return "", nil
	}
	if err != nil {
		return "", fmt.Errorf("blkid %s: %w: %s", device, err, bytes.TrimSpace(output))
	}
	found := map[string]string{}
	for line := range strings.Lines(string(output)) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		found[key] = value
	}
	if found["TYPE"] == "" && found["PTTYPE"] != "" {
		return "", fmt.Errorf("%s has a partition table and no filesystem, and is left as it is: name one of its partitions", device)
	}
	return found["TYPE"], nil
}

func format(device, filesystem string) error {
	if err := checkBlank(device); err != nil {
		return err
	}
	// No block is kept back for root: all of the volume is its user's.
	flags := map[string][]string{"ext3": {"-F", "-m", "0"}, "ext4": {"-F", "-m", "0"}}[filesystem]
	if output, err := exec.Command("mkfs."+filesystem, append(flags, device)...).CombinedOutput(); err != nil {
		return fmt.Errorf("format %s as %s: %w: %s", device, filesystem, err, bytes.TrimSpace(output))
	}
	return nil
}

// checkBlank refuses a device that blkid does not recognise and that has been written to all the same:
// that may be a database's raw data, or a filesystem that has lost its superblock.
func checkBlank(path string) error {
	device, err := os.Open(path)
	if err != nil {
		return err
	}
	start, err := io.ReadAll(io.LimitReader(device, 1<<20))
	if err := errors.Join(err, device.Close()); err != nil {
		return err
	}
	if slices.ContainsFunc(start, func(b byte) bool { return b != 0 }) {
		return fmt.Errorf("%s has no filesystem but is not blank, so it is not formatted: run mkfs on it if its content can go", path)
	}
	return nil
}

// check fails only for errors that fsck found and left. If it cannot run, as on a device that is mounted, the kernel decides.
func check(device string) error {
	const errorsLeft = 4
	output, err := exec.Command("fsck", "-a", device).CombinedOutput()
	if code := exitCode(err); code > 0 && code&errorsLeft != 0 {
		return fmt.Errorf("the filesystem on %s needs repair by hand: %s", device, bytes.TrimSpace(output))
	}
	return nil
}

// exitCode returns -1 unless err says that a program exited.
func exitCode(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	return -1
}
