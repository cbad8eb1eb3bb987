//go:build linux || darwin

package driver

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/driver/backup"
	"github.com/stowage/stowage/internal/driver/store"
)

// DefaultReserve stays clear of the kubelet, which evicts pods once its filesystem has less than 10% free, or that of its images 15%.
const DefaultReserve = "20%"

// ParsePools reads settings of the form NAME=DIRECTORY.
func ParsePools(settings []string) (map[string]string, error) {
	dirs := map[string]string{}
	for _, setting := range settings {
		name, dir, _ := strings.Cut(setting, "=")
		switch {
		case dir == "":
			return nil, fmt.Errorf("%q is not of the form NAME=DIRECTORY", setting)
		case name == DefaultPool:
			return nil, fmt.Errorf("the pool %q is the store itself", name)
		case dirs[name] != "":
			return nil, fmt.Errorf("the pool %q is named twice", name)
		}
		if err := CheckPoolName(name); err != nil {
			return nil, err
		}
		dirs[name] = dir
	}
	return dirs, nil
}

// SetReserves reads settings of the form SPACE or POOL=SPACE, once Pools is set. Other pools get DefaultReserve.
func (o *Options) SetReserves(settings []string) error {
	o.PoolReserves = map[string]store.Reserve{}
	for _, setting := range append([]string{DefaultReserve}, settings...) {
		name, text, named := strings.Cut(setting, "=")
		if !named {
			text = setting
		}
		reserve, err := parseReserve(text)
		switch {
		case err != nil:
			return err
		case !named:
			o.Reserve = reserve
		case name != DefaultPool && o.Pools[name] == "":
			return fmt.Errorf("there is no pool %q", name)
		default:
			o.PoolReserves[name] = reserve
		}
	}
	return nil
}

func parseReserve(text string) (store.Reserve, error) {
	if number, ok := strings.CutSuffix(text, "%"); ok {
		if percent, err := strconv.ParseFloat(number, 64); err == nil && percent >= 0 && percent < 100 {
			return store.Reserve{Percent: percent}, nil
		}
	} else if plainQuantity.MatchString(text) {
		// A bare 15 is far more likely to mean percent than bytes.
		size, err := resource.ParseQuantity(text)
		if err == nil && (size.IsZero() || size.CmpInt64(1e6) >= 0) && size.CmpInt64(math.MaxInt64/2) < 0 {
			return store.Reserve{Bytes: size.Value()}, nil
		}
	}
	return store.Reserve{}, fmt.Errorf("%.40q is neither a share below 100%%, such as 10%%, nor a size such as 5Gi", text)
}

// ParseRepositories reads settings of the form NAME=URL, and those of their secrets of the form NAME=DIRECTORY.
func ParseRepositories(settings, secrets []string) (map[string]Repository, error) {
	all := map[string]Repository{}
	for _, setting := range settings {
		name, address, _ := strings.Cut(setting, "=")
		if _, taken := all[name]; taken || !poolName.MatchString(name) {
			return nil, errors.New("each needs the form NAME=URL, with a name of its own in lower-case letters, digits and dashes")
		}
		if _, err := backup.ParseURL(address); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		all[name] = Repository{URL: address}
	}
	for _, setting := range secrets {
		name, dir, _ := strings.Cut(setting, "=")
		if _, known := all[name]; !known || dir == "" {
			return nil, errors.New("each secret needs the form NAME=DIRECTORY, with the name of a repository")
		}
		all[name] = Repository{URL: all[name].URL, SecretDir: dir}
	}
	return all, nil
}
