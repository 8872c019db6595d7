//go:build linux

package soak

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	diskSize = 256 << 20

	// ext4's request to stop all writing, and whether it first commits names and sizes to its journal.
	shutDown       = 0x8004587d
	withJournal    = 1
	withoutJournal = 2
)

// Power is [Crash] with a power cut in place of each kill. The project and the state folder lie on a disk
// image, and the trial goes on from a copy that is taken while the image is mounted. It needs root and mkfs.ext4.
func Power(ctx context.Context, options Options, cuts int) (*CrashReport, error) {
	return crash(ctx, options, operations(), cuts, power)
}

// A disk is a mounted image, in a folder of its own.
type disk struct{ folder, image, mount string }

func command(ctx context.Context, name string, args ...string) error {
	if output, err := exec.CommandContext(ctx, name, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", name, err, output)
	}
	return nil
}

func newDisk(ctx context.Context, dir string) (*disk, error) {
	folder, err := os.MkdirTemp(dir, "soak-disk-")
	if err != nil {
		return nil, err
	}
	d := &disk{folder, filepath.Join(folder, "image"), filepath.Join(folder, "mount")}
	err = errors.Join(os.Mkdir(d.mount, 0o755), os.WriteFile(d.image, nil, 0o600), os.Truncate(d.image, diskSize))
	if err == nil {
		err = command(ctx, "mkfs.ext4", "-q", "-b", "4096", d.image)
	}
	if err == nil {
		err = d.attach(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(folder))
	}
	return d, nil
}

// attach keeps the file system from writing by itself, which could tear the copy.
func (d *disk) attach(ctx context.Context) error {
	return command(ctx, "mount", "-o", "loop,commit=600,noinit_itable", d.image, d.mount)
}

// cut loses all that has not reached the image, and mounts what is left.
func (d *disk) cut(ctx context.Context, how int) error {
	root, err := os.Open(d.mount)
	if err != nil {
		return err
	}
	if err := errors.Join(unix.IoctlSetPointerInt(int(root.Fd()), shutDown, how), root.Close()); err != nil {
		return fmt.Errorf("stop the file system: %w", err)
	}
	if err := command(ctx, "cp", "--sparse=always", d.image, d.image+".copy"); err != nil {
		return err
	}
	if err := errors.Join(unix.Unmount(d.mount, unix.MNT_DETACH), os.Rename(d.image+".copy", d.image)); err != nil {
		return err
	}
	return d.attach(ctx)
}

// end removes the disk. It keeps the image of a trial that failed.
func (d *disk) end(failure error) error {
	failure = errors.Join(failure, unix.Unmount(d.mount, unix.MNT_DETACH))
	if failure != nil {
		return fmt.Errorf("%w\nmount %s to see the files", failure, d.image)
	}
	return os.RemoveAll(d.folder)
}

// flush syncs each file and folder below a folder for which chosen returns true.
func flush(folder string, chosen func() bool) error {
	return filepath.WalkDir(folder, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() && !entry.Type().IsRegular() || !chosen() {
			return err
		}
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		return errors.Join(file.Sync(), file.Close())
	})
}

func always() bool { return true }

// cutPower follows the kill of the process that ran the operation. It returns the workspace as the cut left it.
func (c *crashTrial) cutPower(ctx context.Context) (listing, error) {
	_ = c.server.command.Process.Kill() // It may be dead already.
	killGuests := func() {
		for _, key := range c.keys {
			c.inspector.kill(ctx, key)
		}
	}
	killGuests()
	c.server.stop()
	c.server = nil
	// A guest that was just starting could not be found yet.
	if err := awaitNoChildren(ctx, killGuests); err != nil {
		return nil, err
	}
	how := []int{withJournal, withoutJournal}[c.random.IntN(2)]
	// Sometimes the kernel had begun to write the workspace back.
	if c.random.IntN(3) == 0 {
		if err := flush(c.workspace, func() bool { return c.random.IntN(4) == 0 }); err != nil {
			return nil, err
		}
	}
	if err := c.disk.cut(ctx, how); err != nil {
		return nil, err
	}
	found, err := list(c.workspace)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	maps.DeleteFunc(found, func(path, _ string) bool { return strings.HasPrefix(path, ".sandbox-mcp-tmp-") })
	return found, err
}

// powerRound is a round that ends in a power cut. If the workspace is taken back, a notice must name a
// checkpoint that holds exactly what the cut left.
func (c *crashTrial) powerRound(ctx context.Context, p scenario) error {
	a, err := p.prepare(c, ctx)
	if err == nil {
		err = flush(c.project, always) // The user's own edits are not the product's to keep.
	}
	if err != nil {
		return fmt.Errorf("before the cut: %w", err)
	}
	if a.saved != nil {
		a.before = a.saved
	}
	outcome, err := c.interrupt(ctx, a, p)
	if err != nil {
		return err
	}
	var found listing
	if outcome.killed {
		if found, err = c.cutPower(ctx); err != nil {
			return err
		}
	}
	began := time.Now()
	if c.server == nil {
		if c.server, err = c.serve(ctx); err != nil {
			return err
		}
	}
	next, err := c.server.call(ctx, "exec", arguments{Command: "grep -q core ~/.gitconfig"})
	if err != nil {
		return fmt.Errorf("the next command: %w", err)
	}
	c.report.Recoveries = append(c.report.Recoveries, time.Since(began))
	named := regexp.MustCompile(`are in the checkpoint (\w+)`).FindStringSubmatch(strings.Join(next.Notices, " "))
	if named == nil && found != nil && a.tool != "pull" {
		if err := expect(c.workspace, found); err != nil {
			return fmt.Errorf("the workspace was changed with no notice: %w", err)
		}
	}
	if err := c.checkOutcome(ctx, a, outcome); err != nil {
		return err
	}
	if _, err := c.run(ctx, "verify"); err != nil {
		return err
	}
	if named != nil && found != nil {
		p.tally.Midway++
		if err := c.restoresAs(ctx, named[1], found); err != nil {
			return err
		}
	}
	return c.checkRestore(ctx, c.returned[c.random.IntN(len(c.returned))])
}
