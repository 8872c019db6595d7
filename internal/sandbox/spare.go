package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/sandbox/provider/onhost"
	"sandbox-mcp/internal/workspace"
)

// After a fork on this machine, the parent is copied once more, to a [folder.Spare]. The next fork of the same tenant
// and project then writes only what differs.
//
// A spare is made under a random name, and renamed when it is complete. Whoever takes or deletes one renames it first,
// so only one process can get it. Its maker holds a lock on it, and any process deletes a spare that is not locked.

const (
	// spareDelay lets a fork's first command, or a row of forks, go first.
	spareDelay = time.Second
	// spareLife is how long a spare waits for a fork.
	spareLife = 10 * time.Minute
	// spareCheck is how often its maker checks that a spare should stay.
	spareCheck = 500 * time.Millisecond

	// A spare leaves this much of the disk free, or twice resources.min_free_disk if that is more.
	spareFreeBytes  = 2 << 30
	spareFreeInodes = 100_000

	// spareParentFile, in a spare, has the key of the sandbox that it was copied from.
	spareParentFile = "parent"
)

var errNoSpare = errors.New("the disk is short, or another process keeps the spare")

func sparesFolder(cfg *config.Loaded) string { return filepath.Join(cfg.Places.StateDir, "spares") }

func sparePath(cfg *config.Loaded, id identity) string {
	return filepath.Join(sparesFolder(cfg), digest([]string{id.Tenant, id.Scope}))
}

// spares knows the spares that this process keeps, by their paths.
type spares struct {
	records records
	tasks   *tasks
	now     func() time.Time
	log     *slog.Logger

	keepers sync.Map // of *spareKeeper
}

// A spareKeeper is the task that makes one spare, and deletes it unless a fork has taken it.
type spareKeeper struct {
	cancel        context.CancelFunc
	started, made chan struct{} // made is closed after a failure too
}

// take moves the spare at path to another place, and reports whether there was one. If this process is making one, the
// first caller waits for it, which is quicker than to start a second copy.
func (s *spares) take(ctx context.Context, path, to string) bool {
	if found, ok := s.keepers.LoadAndDelete(path); ok {
		keeper := found.(*spareKeeper)
		defer keeper.cancel()
		select {
		case <-keeper.started:
			select {
			case <-keeper.made:
			case <-ctx.Done():
			}
		default:
		}
	}
	// A spare whose maker has died may have lost writes in a power cut.
	return isLocked(path) && os.Rename(path, to) == nil
}

// keep starts a task that keeps a spare for the next fork like req. A process that ends soon never gets to make it.
func (s *spares) keep(req request) {
	path := sparePath(req.cfg, req.parent.record.identity)
	_, _ = s.tasks.start(context.Background(), func(ctx context.Context) { // It fails only as the process ends.
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		keeper := &spareKeeper{cancel, make(chan struct{}), make(chan struct{})}
		if earlier, ok := s.keepers.Swap(path, keeper); ok {
			earlier.(*spareKeeper).cancel()
		}
		defer s.keepers.CompareAndDelete(path, keeper)
		select {
		case <-ctx.Done():
			return
		case <-time.After(spareDelay):
		}

		close(keeper.started)
		defer sweepSpares(req.cfg, false)
		var making sync.WaitGroup
		making.Go(func() {
			defer cancel()
			unlock, err := s.fill(ctx, req, path)
			close(keeper.made)
			if err != nil {
				s.log.Debug("made no spare", "error", err)
				return
			}
			<-ctx.Done()
			unlock()
		})
		s.awaitEnd(ctx, req)
		cancel()
		making.Wait()
	})
}

// awaitEnd returns when a spare is too old, the disk is short, or the parent's environment has gone.
func (s *spares) awaitEnd(ctx context.Context, req request) {
	for end := s.now().Add(spareLife); s.now().Before(end); {
		select {
		case <-ctx.Done():
			return
		case <-time.After(spareCheck):
		}
		if _, err := os.Stat(req.parent.statePath); err != nil || !hasRoom(req.cfg, 0, 0) {
			return
		}
	}
}

// fill copies the parent of a fork to a spare at path. After an error, the caller sweeps.
func (s *spares) fill(ctx context.Context, req request, path string) (_ func(), err error) {
	parent := req.parent
	seed, err := s.records.history(parent.record.identity).Seed(ctx, workspace.SeedOptions{
		Template: req.template, Source: func(context.Context) (*workspace.Project, error) { return nil, notFound(parent.Name) },
	})
	if err != nil {
		return nil, err
	}
	defer seed.Close()
	size, count, err := seed.Totals(ctx)
	if err != nil {
		return nil, err
	}
	if !hasRoom(req.cfg, size, count) || isLocked(path) {
		return nil, errNoSpare
	}

	sweepSpares(req.cfg, false)
	draft := filepath.Join(sparesFolder(req.cfg), rand.Text())
	if err := os.MkdirAll(draft, 0o700); err != nil {
		return nil, err
	}
	unlock, err := lockFolder(draft, unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	err = seed.FillSpare(ctx, folder.Spare(draft))
	if err == nil {
		err = parent.provider.PrepareCaches(ctx, parent.record.spec(ctx), folder.Spare(draft))
	}
	if err == nil {
		err = os.WriteFile(filepath.Join(draft, spareParentFile), []byte(parent.Key), 0o600)
	}
	if err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		unlock()
	}
	return unlock, err
}

// hasRoom reports whether the state folder's disk could take that many more bytes and files, and not be short.
func hasRoom(cfg *config.Loaded, size, count int64) bool {
	var disk unix.Statfs_t
	if unix.Statfs(cfg.Places.StateDir, &disk) != nil {
		return false
	}
	block := int64(disk.Bsize) //nolint:unconvert // Its width differs by system.
	return int64(disk.Bavail)*block-size-count*block >= max(spareFreeBytes, 2*int64(cfg.Config.Resources.MinFreeDisk)) &&
		(disk.Files == 0 || disk.Ffree >= uint64(count+spareFreeInodes)) // Some file systems do not count inodes.
}

// sweepSpares deletes the spares that no process keeps, or all of them.
func sweepSpares(cfg *config.Loaded, all bool) {
	entries, _ := os.ReadDir(sparesFolder(cfg)) // Mostly there is no such folder.
	for _, entry := range entries {
		path := filepath.Join(sparesFolder(cfg), entry.Name())
		if !all && isLocked(path) {
			continue
		}
		// A full disk can refuse the new name. A spare that is not locked can go without one, since no fork takes it.
		trash := filepath.Join(sparesFolder(cfg), rand.Text())
		if os.Rename(path, trash) == nil {
			_ = onhost.RemoveTree(trash) // The next sweep tries again.
		} else if !isLocked(path) {
			_ = onhost.RemoveTree(path)
		}
	}
}

// spareDiskUse returns the bytes of the spare that was copied from a sandbox, if there is one.
func spareDiskUse(ctx context.Context, cfg *config.Loaded, r record) (size int64) {
	path := sparePath(cfg, r.identity)
	if parent, _ := os.ReadFile(filepath.Join(path, spareParentFile)); string(parent) == r.Key {
		size, _ = onhost.DiskUse(ctx, path) // It fails only when ctx ends.
	}
	return size
}

func sparesDiskUse(ctx context.Context, cfg *config.Loaded) (size int64) {
	if entries, _ := os.ReadDir(sparesFolder(cfg)); len(entries) > 0 {
		size, _ = onhost.DiskUse(ctx, sparesFolder(cfg)) // It fails only when ctx ends.
	}
	return size
}

// isLocked reports whether a spare's maker still keeps it.
func isLocked(path string) bool {
	unlock, err := lockFolder(path, unix.LOCK_SH)
	if err == nil {
		unlock()
	}
	return errors.Is(err, unix.EWOULDBLOCK)
}

func lockFolder(path string, how int) (unlock func(), _ error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), how|unix.LOCK_NB); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return func() {
		_ = unix.Flock(int(dir.Fd()), unix.LOCK_UN) // A child between fork and exec has a copy of the descriptor.
		_ = dir.Close()
	}, nil
}
