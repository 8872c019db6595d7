package folder

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/watch"
)

// ScanOptions say how to scan.
type ScanOptions struct {
	Rules Rules

	// Watch lets the index watch a large folder, so that later scans look only at what changed.
	Watch bool
	// Full looks at every file even so.
	Full bool
	// Processes, if not nil, lists those that may have files of the folder mapped.
	Processes func() []int
	// Steady, if not nil, makes the state one that the folder was in at one moment.
	Steady *Steady

	// Blobs, if not nil, is given each file that has to be read, which saves reading it again.
	Blobs BlobSink
	// Progress, if not nil, is told how many bytes were read, from several goroutines.
	Progress func(done, total int64)
}

// A BlobSink hashes and keeps content. It is safe for parallel use.
type BlobSink interface {
	PutBytes(ctx context.Context, data []byte) (tree.Hash, error)
	PutBlob(ctx context.Context, r io.Reader) (tree.Hash, int64, error)
}

// Scan returns the folder's present state. One past a limit gives [errs.LimitExceeded] before any
// file is read.
func (x *Index) Scan(ctx context.Context, options ScanOptions) (*Snapshot, error) {
	if err := x.lock(ctx); err != nil {
		return nil, err
	}
	defer x.unlock()
	if !x.rules.Equal(options.Rules) {
		x.rules, x.relist = options.Rules, true
		x.exclude, x.caches = ignore.Compile(x.rules.Exclude), ignore.Compile(x.rules.Caches)
		x.tracking.stop()
	}
	snapshot := &Snapshot{Since: x.now(), index: x, before: x.root}
	var err error
	if options.Steady == nil {
		err = x.pass(ctx, options, nil)
	} else {
		snapshot.spool = options.Steady.Spool
		snapshot.Changing, err = x.scanSteady(ctx, options)
	}
	if err != nil {
		return nil, err
	}
	snapshot.Root, snapshot.root, snapshot.Held = x.root.hash, x.root, x.held.Inodes
	return snapshot, nil
}

// pass brings the index up to date. It reads the files at reread even if they seem unchanged.
func (x *Index) pass(ctx context.Context, options ScanOptions, reread []string) error {
	root, err := x.scan(ctx, options, reread)
	if err != nil {
		x.tracking.stop()
		return err
	}
	x.root, x.relist = root, false
	return nil
}

func (x *Index) scan(ctx context.Context, options ScanOptions, reread []string) (*node, error) {
	since := x.now()
	a, st, err := x.open(toRead)
	if err != nil {
		return nil, err
	}
	defer a.close()
	if st.Ino != x.rootInode {
		x.rootInode, x.unreliableTimes = st.Ino, !watch.KeepsTimes(x.path)
		x.tracking.stop()
	}
	// Checking the mappings of all the user's processes is slow, so a scan of the user's folder starts without it.
	// It is not needed as long as every stamp is unchanged.
	var mappings mappingCheck
	reread = slices.Concat(reread, x.held.Paths)
	if options.Full && x.unreliableTimes || x.isWorkspace || options.Processes == nil {
		mappings = x.checkMappings(options)
	}
	marked, complete := x.tracking.begin(x, options.Watch)
	for _, path := range slices.Concat(reread, x.held.Paths) {
		marked = marked.with(watch.Touch{Path: path, Closed: true})
	}
	// Where a write through a mapping changes no time, only an event shows that a file was mapped and closed
	// again. Without a complete list of events, every file must be read.
	rereadAll := x.unreliableTimes && !complete && options.Processes != nil && (options.Watch || options.Full)
	full := options.Full || !complete
	if !full && marked == nil {
		return x.root, nil
	}
	for {
		s := &scanner{Index: x, access: a, ctx: ctx, since: since, mappings: mappings, rereadAll: rereadAll, pool: newWorkerPool()}
		root, err := s.list(a.root, place{old: x.root, marks: marked, full: full, stamp: stampOf(&st)})
		if err != nil {
			return nil, err
		}
		// A write through one name of a file raises no event for its other names.
		if !full && s.linked.Load() {
			full = true
			continue
		}
		if err := x.rules.check(root); err != nil {
			return nil, err
		}
		if err := s.read(options); err != nil {
			return nil, err
		}
		x.unsaved = seal(root) || len(s.jobs) > 0 || x.unsaved
		x.tracking.end(s.watched.Load())
		return root, nil
	}
}

// open opens the root folder. If a command has removed a workspace's root or taken away its permissions, open
// repairs that.
func (x *Index) open(need uint32) (*access, unix.Stat_t, error) {
	var st unix.Stat_t
	if x.isWorkspace {
		if err := unix.Stat(x.path, &st); errors.Is(err, unix.ENOENT) {
			_ = os.MkdirAll(x.path, 0o755) // Opening it reports a failure.
		} else if err == nil && permissions(&st)&need != need {
			_ = unix.Chmod(x.path, permissions(&st)|toWrite)
		}
	} else if need == toRead {
		need = 0
	}
	a, err := openAccess(x.path, need)
	if err != nil {
		return nil, st, errs.Unavailable.Errorf("%w; put the folder back, or make it readable", err)
	}
	if err := unix.Fstat(a.root, &st); err != nil {
		a.close()
		return nil, st, err
	}
	return a, st, nil
}

// A scanner looks at names and times, and notes the files to read.
type scanner struct {
	*Index
	access *access
	ctx    context.Context
	since  int64
	pool   *workerPool

	mappings  mappingCheck
	rereadAll bool

	seen    atomic.Int64
	linked  atomic.Bool // a changed file has other names
	recent  atomic.Bool // a large file changed within the clock's last tick
	watched atomic.Bool // a watch was added

	mu   sync.Mutex
	jobs []job
}

// A place is a folder to look at.
type place struct {
	path  string
	depth int
	stamp stamp
	old   *node
	marks *marks
	full  bool // look at all that is beneath, and not only at what is marked
	renew bool // its watch was dropped
}

var errTagged = errors.New("the folder is a cache")

func (s *scanner) list(fd int, p place) (*node, error) {
	if p.depth >= tree.MaxDepth {
		top, _, _ := strings.Cut(p.path, "/")
		return nil, errs.LimitExceeded.Errorf("folders nest more than %d deep in %q; remove it or add it to workspace.exclude", tree.MaxDepth, top)
	}
	if err := s.ctx.Err(); err != nil {
		return nil, err
	}
	n := &node{before: p.old, watch: s.tracking.generation}
	p.renew = p.renew || p.marks != nil && p.marks.renew
	if p.old == nil || p.renew || p.old.watch != n.watch {
		p.full = true
		if s.tracking.add(p.path) {
			s.watched.Store(true)
			// What was added before the watch began shows only in a fresh listing.
			p.stamp = stamp{}
		}
	}
	room := scratches.Get().(*scratch)
	defer scratches.Put(room)
	names, err := s.names(fd, n, p, room)
	if err != nil {
		return nil, err
	}
	if p.path != "" && isCache(fd, names) {
		return nil, errTagged
	}
	l := listing{scanner: s, fd: fd, place: p, node: n}
	return l.build(names, room)
}

// names returns what may be in a folder, without reading it where that is safe.
func (s *scanner) names(fd int, n *node, p place, room *scratch) ([]string, error) {
	if p.full && (s.relist || p.old == nil || p.stamp == stamp{} || p.old.listed != p.stamp) {
		n.listed = p.stamp.trusted(s.since)
		if _, err := unix.Seek(fd, 0, io.SeekStart); err != nil {
			return nil, err
		}
		return readNames(fd, s.rules.MaxFiles)
	}
	if p.old.listed == p.stamp {
		n.listed = p.stamp
	}
	names := room.names[:0]
	for i := range p.old.entries {
		names = append(names, p.old.entries[i].Name)
	}
	for _, h := range p.old.hidden {
		names = append(names, h.Path)
	}
	if p.marks != nil {
		for name := range p.marks.below {
			names = append(names, name)
		}
	}
	if len(names) > len(p.old.entries) {
		slices.Sort(names)
		names = slices.Compact(names)
	}
	room.names = names
	return names, nil
}
