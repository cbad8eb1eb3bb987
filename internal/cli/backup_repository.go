//go:build linux || darwin

package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/backup"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/terminal"
)

func init() {
	backupSubcommands = append(backupSubcommands, newBackupListCommand, newBackupVerifyCommand, newBackupExtractCommand)
}

const repositoryHelp = `

It needs no cluster. The password is in ` + backup.PasswordSetting + `, and the keys of a
bucket are in ` + backup.AccessKeySetting + ` and ` + backup.SecretKeySetting + `.`

// repositoryFlags name a repository for a command that only reads it.
type repositoryFlags struct{ url string }

func (f *repositoryFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.url, "repository", "", "the repository's directory, or `URL`: s3://BUCKET/PREFIX?endpoint=https://HOST:PORT")
}

// open calls use with the repository.
func (f *repositoryFlags) open(ctx context.Context, use func(*backup.Repository) error) error {
	if f.url == "" {
		return errors.New("--repository is required")
	}
	location, err := backup.Locate(f.url, "")
	if err != nil {
		return err
	}
	r, err := backup.Open(ctx, location, backup.Options{Work: os.TempDir()})
	if err != nil {
		return err
	}
	return errors.Join(use(r), r.Close())
}

// listedBackup is the JSON of a backup.
type listedBackup struct {
	ID        string    `json:"id"`
	Namespace string    `json:"namespace"`
	Claim     string    `json:"claim"`
	Time      time.Time `json:"time"`
	Size      int64     `json:"size"`
	Bytes     int64     `json:"bytes"`
	Type      string    `json:"type"`
	Class     string    `json:"class,omitempty"`
}

func listBackup(b backup.Backup) listedBackup {
	kind := cmp.Or(b.Shape.Filesystem, string(b.Shape.Backend))
	if b.Shape.Block {
		kind = "block"
	}
	return listedBackup{b.ID, b.Namespace, b.Claim, b.Time, b.Shape.Size, b.Bytes, kind, b.Spec.Class}
}

func newBackupListCommand() *cobra.Command {
	var flags repositoryFlags
	cmd := &cobra.Command{
		Use:     "list --repository URL",
		Short:   "List the backups in a repository",
		Long:    "List the backups in a repository, oldest first." + repositoryHelp,
		Example: "  stowage backup list --repository 's3://backups/prod?endpoint=https://s3.example.com'",
		Args:    cobra.NoArgs,
	}
	flags.add(cmd)
	format := addOutputFormat(cmd, "text", "json")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return flags.open(cmd.Context(), func(r *backup.Repository) error {
			all, damaged, err := r.List(cmd.Context())
			if err != nil {
				return err
			}
			return errors.Join(printBackups(cmd.OutOrStdout(), format.value, all), errors.Join(damaged...))
		})
	}
	return cmd
}

func printBackups(out io.Writer, format string, all []backup.Backup) error {
	listed, rows := []listedBackup{}, [][]string{}
	for _, b := range all {
		l := listBackup(b)
		listed = append(listed, l)
		rows = append(rows, []string{
			l.ID, l.Namespace, l.Claim, l.Time.Format(time.RFC3339), l.Type, store.Bytes(l.Size), humanize.IBytes(uint64(l.Bytes)),
		})
	}
	if format == "json" {
		return terminal.JSON(out, listed)
	}
	if len(rows) == 0 {
		_, err := fmt.Fprintln(out, "The repository holds no backup.")
		return err
	}
	return terminal.Table(out, []string{"ID", "NAMESPACE", "CLAIM", "TIME", "TYPE", "SIZE", "DATA"}, rows)
}

func newBackupVerifyCommand() *cobra.Command {
	var flags repositoryFlags
	cmd := &cobra.Command{
		Use:   "verify [ID...] --repository URL",
		Short: "Read backups whole, and check every part",
		Long: `Read each backup, or those that are named, and check every part against its hash.
The exit code is 1 if any is damaged.` + repositoryHelp,
		Example: "  stowage backup verify --repository /mnt/backups",
	}
	flags.add(cmd)
	cmd.RunE = func(cmd *cobra.Command, ids []string) error {
		return flags.open(cmd.Context(), func(r *backup.Repository) error { return verifyBackups(cmd, r, ids) })
	}
	return cmd
}

func verifyBackups(cmd *cobra.Command, r *backup.Repository, ids []string) error {
	all, damaged, err := r.List(cmd.Context())
	if err != nil {
		return err
	}
	if len(ids) > 0 {
		all, damaged = make([]backup.Backup, len(ids)), nil
	}
	for i, id := range ids {
		if all[i], err = r.Find(cmd.Context(), id); err != nil {
			return err
		}
	}
	for _, err := range damaged {
		_, _ = fmt.Fprintln(cmd.OutOrStdout(), "✗", terminal.Safe(err.Error()))
	}
	sound := 0
	for _, b := range all {
		name := terminal.Safe(fmt.Sprintf("%s of %s/%s", b.ID, b.Namespace, b.Claim))
		switch err := r.Verify(cmd.Context(), b, func(int64) {}); {
		case err == nil:
			sound++
			_, _ = fmt.Fprintln(cmd.OutOrStdout(), "✓", name)
		case errors.Is(err, backup.ErrDamaged):
			_, _ = fmt.Fprintf(cmd.OutOrStdout(), "✗ %s: %s\n", name, terminal.Safe(err.Error()))
		default:
			return fmt.Errorf("verify %s: %w", b.ID, err)
		}
	}
	total := len(all) + len(damaged)
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "Backups that are whole: %d of %d\n", sound, total)
	if err == nil && sound < total {
		return errFinding
	}
	return err
}

func newBackupExtractCommand() *cobra.Command {
	var flags repositoryFlags
	var to string
	cmd := &cobra.Command{
		Use:   "extract ID --to DIRECTORY --repository URL",
		Short: "Put the files of a backup in a directory",
		Long: `Put the files of a backup in a directory, which must be new or empty.

A filesystem is first restored beside the directory and mounted, which takes root and
room for a second copy. Without root, and for a block volume, you get disk.img.` + repositoryHelp,
		Example: "  stowage backup extract snapshot-1234 --to ./rescued --repository /mnt/backups",
		Args:    cobra.ExactArgs(1),
	}
	flags.add(cmd)
	cmd.Flags().StringVar(&to, "to", "", "`directory` to put the files in (required)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if to == "" {
			return withHelpHint(cmd, errors.New("--to is required"))
		}
		return flags.open(cmd.Context(), func(r *backup.Repository) error {
			b, err := r.Find(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			image, err := driver.Extract(cmd.Context(), r, b, to, func(int64) {})
			if err != nil {
				return fmt.Errorf("extract %s: %w", b.ID, err)
			}
			what := "The files of %s/%s are in %s"
			if image && b.Shape.Block {
				what = "The contents of the block volume %s/%s are in %s/disk.img"
			} else if image {
				what = "Only root can mount the filesystem of %s/%s, so its image is in %s/disk.img"
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), terminal.Safe(fmt.Sprintf(what, b.Namespace, b.Claim, to)))
			return err
		})
	}
	return cmd
}
