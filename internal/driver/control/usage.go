package control

import "github.com/stowage/stowage/internal/rules/amount"

// The calls that measure.
const (
	// Measure takes a volume's ID. The answer is zero unless a pod has the volume.
	Measure Method[string, Usage] = "Measure"
	// ListPools returns the pools that are served, in order of name.
	ListPools Method[struct{}, []Pool] = "ListPools"
)

// Usage is how full a volume is now.
type Usage struct {
	Bytes  amount.Fill `json:"bytes"`
	Inodes amount.Fill `json:"inodes"`
}

// PoolsAnnotation on each CSIStorageCapacity of a node holds its answer to ListPools.
const PoolsAnnotation = "stowage.local/pools"

// Pool is the room in one pool, in bytes.
type Pool struct {
	Name string `json:"name"`
	// Size is that of the pool's filesystem.
	Size int64 `json:"size"`
	// Promised adds up the sizes of the volumes, standbys too. With thin volumes it can pass Size.
	Promised int64 `json:"promised"`
	// Free is what new volumes can still reserve.
	Free int64 `json:"free"`
}
