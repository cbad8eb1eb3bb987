//go:build linux || darwin

package driver

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/store"
)

// DefaultPool is the pool of Options.Store, and of classes that name none.
const DefaultPool = api.DefaultPool

const identitySuffix = ".json"

var poolName = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

// CheckPoolName fails unless name can be a pool's.
func CheckPoolName(name string) error {
	if !poolName.MatchString(name) {
		return fmt.Errorf("%.80q is not a pool's name: use up to 63 lower-case letters, digits and dashes", name)
	}
	return nil
}

// pool is one store, with the back ends that serve it.
type pool struct {
	*store.Store
	backends map[store.Backend]backend.Backend
}

// pools are the stores of a node. An ID belongs to one of them at most.
type pools struct {
	// open is in order of name.
	open []*pool
	// down holds why each of the others is not served.
	down map[string]error
}

// openPools opens every pool that it can, so that one lost disk does not take the others along.
func openPools(o Options) (*pools, error) {
	dirs, err := poolDirectories(o)
	if err != nil {
		return nil, err
	}
	all := &pools{down: map[string]error{}}
	var failures error
	for _, name := range slices.Sorted(maps.Keys(dirs)) {
		p, err := openPool(o, name, dirs[name])
		if err == nil {
			err = all.add(p)
		}
		if errors.Is(err, store.ErrLocked) {
			return nil, errors.Join(err, all.close())
		}
		if err != nil {
			all.down[name] = fmt.Errorf("pool %s: %w", name, err)
			failures = errors.Join(failures, all.down[name])
		}
	}
	if len(all.open) == 0 {
		return nil, failures
	}
	for _, err := range all.down {
		slog.Error("a pool is not served", "error", err)
	}
	return all, nil
}

// poolDirectories maps each pool to its directory. One that is only remembered has none.
func poolDirectories(o Options) (map[string]string, error) {
	dirs := map[string]string{}
	remembered, err := os.ReadDir(o.IdentityDir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, file := range remembered {
		if name, ok := strings.CutSuffix(file.Name(), identitySuffix); ok && CheckPoolName(name) == nil {
			dirs[name] = ""
		}
	}
	maps.Copy(dirs, o.Pools)
	dirs[DefaultPool] = o.Store
	return dirs, nil
}

func openPool(o Options, name, dir string) (*pool, error) {
	identity := filepath.Join(o.IdentityDir, name+identitySuffix)
	if err := store.Expect(identity, dir); err != nil {
		return nil, err
	}
	reserve, own := o.PoolReserves[name]
	if !own {
		reserve = o.Reserve
	}
	st, err := store.Open(dir, store.Options{Pool: name, Node: o.NodeName, Mode: o.Mode, Reserve: reserve})
	if err != nil {
		return nil, err
	}
	if err := st.Remember(identity); err != nil {
		return nil, errors.Join(fmt.Errorf("record the store's identity (--identity-dir says where): %w", err), st.Close())
	}
	return &pool{st, newBackends(st, o.Symlink)}, nil
}

func (ps *pools) add(p *pool) error {
	for _, other := range ps.open {
		if other.ID == p.ID {
			return errors.Join(fmt.Errorf("%s is a copy of the store of pool %s", p.Root, other.Pool), p.Close())
		}
	}
	ps.open = append(ps.open, p)
	return nil
}

func (ps *pools) close() (err error) {
	for _, p := range ps.open {
		err = errors.Join(err, p.Close())
	}
	return err
}

// named returns a pool that can take new entries. A node that lacks it has no room in it.
func (ps *pools) named(name string) (*pool, error) {
	if err := ps.down[name]; err != nil {
		return nil, fmt.Errorf("%w: %w", store.ErrNoSpace, err)
	}
	var names []string
	for _, p := range ps.open {
		if p.Pool == name {
			return p, p.Check()
		}
		names = append(names, p.Pool)
	}
	return nil, fmt.Errorf("%w: this node has no pool %q, only %s", store.ErrNoSpace, name, strings.Join(names, ", "))
}

// of returns the pool that an entry came from.
func (ps *pools) of(e *store.Entry) *pool {
	return ps.open[slices.IndexFunc(ps.open, func(p *pool) bool { return p.Pool == e.Pool })]
}

// errUnsure means that an entry is in no pool that can be read, but may be in another.
var errUnsure = errors.New("may lie in a pool that is not served")

// get finds an entry in whichever pool. Since ErrNotFound makes a deletion succeed, it needs every pool's word.
func (ps *pools) get(kind store.Kind, id string) (*store.Entry, error) {
	var damage, doubt error
	for _, p := range ps.open {
		e, err := p.Get(kind, id)
		if err == nil {
			return e, p.serves(e.Backend)
		}
		if lost := p.Check(); lost != nil {
			doubt = lost
		} else if !errors.Is(err, store.ErrNotFound) {
			damage = err
		}
	}
	for _, err := range ps.down {
		doubt = err
	}
	switch {
	case damage != nil:
		return nil, damage
	case doubt != nil:
		return nil, fmt.Errorf("%s %q %w: %s", kind, id, errUnsure, doubt.Error())
	}
	return nil, fmt.Errorf("%s %q: %w", kind, id, store.ErrNotFound)
}

// existing is get for an entry that is about to be made in a pool: it is nil if there is none. The same name
// always comes with the same pool, so another that is down cannot hold it.
func (ps *pools) existing(kind store.Kind, id string) (*store.Entry, error) {
	e, err := ps.get(kind, id)
	if errors.Is(err, store.ErrNotFound) || errors.Is(err, errUnsure) {
		return nil, nil
	}
	return e, err
}

// list returns the entries of a kind in order of ID.
func (ps *pools) list(kind store.Kind) ([]*store.Entry, error) {
	var all []*store.Entry
	for _, p := range ps.open {
		entries, _, err := p.List(kind)
		if err != nil {
			return nil, err
		}
		all = append(all, entries...)
	}
	slices.SortFunc(all, func(a, b *store.Entry) int { return cmp.Compare(a.ID, b.ID) })
	return all, nil
}

func (ps *pools) dropDraft(name string) (err error) {
	for _, p := range ps.open {
		err = errors.Join(err, p.DropDraft(name))
	}
	return err
}

// serves fails if this process cannot run a back end.
func (p *pool) serves(name store.Backend) error {
	if p.backends[name] == nil {
		return fmt.Errorf("%w: %w", store.ErrState, imageSupport())
	}
	return nil
}
