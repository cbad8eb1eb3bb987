package directory

const noLimit = -1

// subvolumes has none to offer: macOS has no btrfs.
type subvolumes struct{}

func (*subvolumes) create(string) (bool, error) { return false, nil }

func (*subvolumes) snapshot(_, _ string) (bool, error) { return false, nil }

func (*subvolumes) limit(string, int64) error { return nil }

func (*subvolumes) used(string) (int64, bool) { return 0, false }

func (*subvolumes) recount(string) error { return nil }
