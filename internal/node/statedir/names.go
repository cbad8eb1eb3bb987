//go:build linux

package statedir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// hiddenPrefix begins the name of a hidden link. No pod's name can begin with it.
const hiddenPrefix = "."

func linkTo(uid types.UID) string { return filepath.Join("..", "..", "pods", string(uid), "volumes") }

func (d *Dir) hidden(namespace, name string) string { return d.Named(namespace, hiddenPrefix+name) }

// NamePod links a pod's stable directory to its volumes. A name leads to one pod until that one lets
// go, so a workload never finds another pod's volumes under its path.
func (d *Dir) NamePod(uid types.UID, namespace, name string) error {
	d.names.Lock()
	defer d.names.Unlock()
	link := d.Named(namespace, name)
	for _, place := range []string{link, d.hidden(namespace, name)} {
		switch holder := holderOf(place); holder {
		case "":
		case uid:
			return os.Rename(place, link)
		default:
			return podvolumes.Waiting(fmt.Sprintf("%s still belongs to the pod with UID %s", link, holder))
		}
	}
	if err := mkdir(filepath.Dir(link), passable); err != nil {
		return err
	}
	return os.Symlink(linkTo(uid), link)
}

// HideName takes a pod's stable directory out of sight, and keeps the name for the pod.
func (d *Dir) HideName(uid types.UID, namespace, name string) {
	// On a full disk the link may have to stay in sight, which must not stop a teardown.
	_ = d.moveName(uid, d.Named(namespace, name), d.hidden(namespace, name))
}

// ShowName undoes HideName. It gives no name to a pod that had none.
func (d *Dir) ShowName(uid types.UID, namespace, name string) error {
	return d.moveName(uid, d.hidden(namespace, name), d.Named(namespace, name))
}

func (d *Dir) moveName(uid types.UID, from, to string) error {
	d.names.Lock()
	defer d.names.Unlock()
	if holderOf(from) != uid {
		return nil
	}
	return os.Rename(from, to)
}

// Unname removes a pod's stable directory, if the pod has it.
func (d *Dir) Unname(uid types.UID, namespace, name string) error {
	d.names.Lock()
	defer d.names.Unlock()
	for _, link := range []string{d.Named(namespace, name), d.hidden(namespace, name)} {
		if holderOf(link) != uid {
			continue
		}
		if err := remove(link); err != nil {
			return err
		}
		if err := remove(filepath.Dir(link)); err != nil && !errors.Is(err, unix.ENOTEMPTY) {
			return err
		}
	}
	return nil
}

// holderOf returns the pod that a link leads to, or "" if it is not one of ours.
func holderOf(link string) types.UID {
	target, err := os.Readlink(link)
	uid := types.UID(filepath.Base(filepath.Dir(target)))
	if err != nil || target != linkTo(uid) {
		return ""
	}
	return uid
}

// links returns the stable links, hidden ones too, relative to their common directory.
func (d *Dir) links() ([]string, error) { return fs.Glob(os.DirFS(d.path("volumes")), "*/*") }
