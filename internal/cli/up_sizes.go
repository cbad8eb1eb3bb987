//go:build linux

package cli

import (
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/terminal"
)

// warnOfDoubtfulSizes finds the sizes of PVCs and PVs, and of claim templates at any depth, in operators' kinds too.
func warnOfDoubtfulSizes(w io.Writer, objects []manifest.Object) {
	for _, object := range objects {
		var body map[string]any
		if object.DecodeKnown(&body) != nil {
			continue
		}
		for _, size := range storageSizes("", body) {
			quantity, _ := amount.Parse(size)
			if warning, _ := amount.Doubt(quantity); warning != "" {
				_, _ = fmt.Fprintln(w, "Warning:", terminal.Safe(object.Errorf("the size %s", warning).Error()))
			}
		}
	}
}

func storageSizes(field string, value any) (sizes []string) {
	switch value := value.(type) {
	case []any:
		for _, element := range value {
			sizes = append(sizes, storageSizes(field, element)...)
		}
	case map[string]any:
		if size, set := value["storage"]; set && slices.Contains([]string{"requests", "limits", "capacity"}, field) {
			return []string{fmt.Sprint(size)}
		}
		for _, key := range slices.Sorted(maps.Keys(value)) {
			sizes = append(sizes, storageSizes(key, value[key])...)
		}
	}
	return sizes
}
