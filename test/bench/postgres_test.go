//go:build linux

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testpostgres"
)

func BenchmarkPostgreSQL(b *testing.B) {
	// Many short rounds cancel a machine's changes of speed better than a few long ones.
	const rounds, transactions, scale = 24, 200, 10
	testpostgres.Require(b)
	d := startLocalDriver(b)
	var hosts [2]string
	for i := range hosts {
		hosts[i] = filepath.Join(d.dir, fmt.Sprint("host", i))
		must.Do(b, os.Mkdir(hosts[i], 0o755))
	}
	directory, removeDirectory := d.directory(2 << 30)
	defer removeDirectory()
	image, removeImage := d.mount("ext4", 2<<30)
	defer removeImage()

	places := []struct{ name, dir string }{
		{"host", hosts[0]}, {"host, again", hosts[1]}, {"directory volume", directory}, {"image volume", image},
	}
	var servers []*testpostgres.Server
	for _, place := range places {
		server := testpostgres.Start(b, place.dir)
		defer server.Stop()
		server.Run("pgbench", "--initialize", "--quiet", fmt.Sprint("--scale=", scale))
		server.Run("psql", "--command=CHECKPOINT")
		servers = append(servers, server)
	}
	unix.Sync()

	var rows [][]string
	for _, clients := range []int{1, 8} {
		rates := make([][]float64, len(places))
		for round := range rounds {
			for turn := range places {
				// Each place takes each turn equally often, and after a different place each time.
				i := (round + []int{0, 1, 3, 2}[turn]) % len(places)
				rates[i] = append(rates[i], servers[i].Bench(clients, transactions))
			}
		}
		for i, place := range places {
			var ratios []float64
			for round, rate := range rates[i] {
				ratios = append(ratios, rate/rates[0][round])
			}
			slices.Sort(ratios)
			rows = append(rows, []string{
				fmt.Sprint(clients), place.name, fmt.Sprintf("%.0f", median(rates[i])),
				ratio(median(ratios), 1), ratio(ratios[rounds/4], 1) + " to " + ratio(ratios[rounds-1-rounds/4], 1),
			})
		}
	}
	report(b, "PostgreSQL in a volume, beside the filesystem that holds it",
		fmt.Sprintf("pgbench's default transaction at scale %d, with default settings and page checksums, on %s. "+
			"Medians of %d rounds of %d transactions a client, in which the places take turns; "+
			"a ratio is to the host in the same round. "+
			"The second server on the host shows the noise.", scale, servers[0].Run("postgres", "--version"), rounds, transactions),
		[]string{"CLIENTS", "PLACE", "TPS", "RATIO", "MIDDLE HALF"}, rows)
}
