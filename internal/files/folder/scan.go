package folder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/watch"
)

// A Depth says how far a scan of a watched folder relies on file events. One that is not watched is scanned in full.
type Depth uint8

// The depths.
const (
	// Events looks only at what had events, and at the files that are known to be linked or held. Without [watch.Links],
	// a write through a new hard link may have no event, so it then looks at every file of a workspace.
	Events Depth = iota
	// Full looks at every file.
	Full
)

// ScanOptions say how to scan.
type ScanOptions struct {
	Rules Rules

	// Watch lets the index watch a large folder, so that later scans look only at what changed.
	Watch bool
	Depth Depth
	// Reread is files to read even if they seem unchanged.
	Reread []string
	// Processes, if not nil, lists those that may hold files of the folder. In a workspace every scan looks into them.
	// The user has too many for that, so in the user's folder only a full scan is sure to notice a new mapping.
	Processes func() []int
	// Steady, if not nil, makes the state one that the folder was in at one moment.
	Steady *Steady

	// Blobs, if not nil, is given each file that has to be read, which saves reading it again.
	Blobs BlobSink
	// Progress, if not nil, is told how many bytes were read, from several goroutines.
	Progress func(done, total int64)
}

// A BlobSink hashes and keeps all that r gives, which is at most limit bytes. It is safe for parallel use.
type BlobSink func(ctx context.Context, r io.Reader, limit int64) (hash tree.Hash, size int64, err error)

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
		err = x.pass(ctx, options)
	} else {
		snapshot.spool = options.Steady.Spool
		snapshot.Changing, err = x.scanSteady(ctx, options)
	}
	if err != nil {
		return nil, err
	}
	snapshot.Root, snapshot.root, snapshot.Held = x.root.hash, x.root, slices.Concat(x.held.Mapped.Inodes, slices.Collect(maps.Keys(x.maybeMapped)))
	return snapshot, nil
}

// pass brings the index up to date.
func (x *Index) pass(ctx context.Context, options ScanOptions) error {
	root, err := x.scan(ctx, options)
	if err != nil {
		x.tracking.stop()
		return err
	}
	x.root, x.relist = root, false
	return nil
}

func (x *Index) scan(ctx context.Context, options ScanOptions) (*node, error) {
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
	//
	// The check comes before the events are collected, so a file that is closed in between has its event.
	var mappings mappingCheck
	heldBefore := x.held
	if options.Depth == Full && x.unreliableTimes || x.isWorkspace || options.Processes == nil {
		mappings = x.checkMappings(options)
	}
	events := x.tracking.begin(x, options.Watch)
	// A process that hides what it holds may be writing to any file without an event.
	blind := x.isWorkspace && x.held.Hidden
	// Where a write through a mapping changes no time, only an event shows that a file was mapped and closed
	// again. Without a complete list of events, every file must be read.
	rereadAll := x.unreliableTimes && (blind || !events.complete || events.linked && x.isWorkspace) && options.Processes != nil && (options.Watch || options.Depth == Full)
	full := !events.complete || events.linked || blind || options.Depth == Full || x.isWorkspace && !x.tracking.seesNewLinks()
	marked := events.marked.withHeld(heldBefore).withHeld(x.held)
	for _, path := range options.Reread {
		marked = marked.with(watch.Touch{Path: path, Changed: true})
	}
	if !full {
		marked = x.markShared(marked, heldBefore)
	}
	if !full && marked == nil {
		return x.root, nil
	}
	for {
		s := &scanner{Index: x, access: a, ctx: ctx, since: since, mappings: mappings, rereadAll: rereadAll, pool: newWorkerPool(workers())}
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
	entry *tree.Entry // in the listing above; the root has none
	old   *node
	marks *marks
	full  bool // look at all that is beneath, and not only at what is marked
	renew bool // its watch was dropped
	fresh bool // it was not watched before this scan, and neither were its files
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
		p.full, p.fresh = true, true
		if s.tracking.add(p.path) {
			s.watched.Store(true)
			// What was added or removed before the watch began shows only in a fresh listing, and in the folder's time.
			p.stamp = stamp{}
			if p.entry != nil {
				var st unix.Stat_t
				if err := unix.Fstat(fd, &st); err != nil {
					return nil, err
				}
				p.entry.MTime = st.Mtim.Nano()
			}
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

const (
	largestShown = 3  // how many paths an error about a limit names
	negligible   = 20 // it leaves out one that is this many times smaller than the first
)

func (r Rules) check(root *node) error {
	size, count := root.entries.Totals()
	switch {
	case r.MaxFiles > 0 && count > r.MaxFiles:
		return errs.LimitExceeded.Errorf("the workspace has more than %d files (workspace.max_files); add the largest folders to workspace.exclude: %s",
			r.MaxFiles, largest(root, func(e tree.Entry) int64 { return e.Count }, func(n int64) string { return fmt.Sprintf("at least %d files", n) }))
	case r.MaxSize > 0 && size > r.MaxSize:
		return errs.LimitExceeded.Errorf("the workspace holds %s, more than %s (workspace.max_size); add the largest folders to workspace.exclude: %s",
			text.Size(size), text.Size(r.MaxSize), largest(root, func(e tree.Entry) int64 { return e.Size }, text.Size))
	}
	return nil
}

// largest names the heaviest entries of the root. It goes down while one subfolder holds nearly all of one.
func largest(root *node, weight func(tree.Entry) int64, show func(int64) string) string {
	heaviest := func(n *node) []int {
		order := make([]int, len(n.entries))
		for i := range order {
			order[i] = i
		}
		slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(weight(n.entries[b]), weight(n.entries[a])) })
		return order
	}
	var named []string
	order := heaviest(root)
	for _, i := range order {
		e, at := root.entries[i], root.slots[i].dir
		if weight(e) <= weight(root.entries[order[0]])/negligible || len(named) == largestShown {
			break
		}
		path := e.Name
		for at != nil && len(at.entries) > 0 {
			j := heaviest(at)[0]
			if at.entries[j].Kind != tree.Dir || weight(at.entries[j]) < weight(e)-weight(e)/10 || weight(at.entries[j]) == 0 {
				break
			}
			e, path, at = at.entries[j], path+"/"+at.entries[j].Name, at.slots[j].dir
		}
		if e.Kind == tree.Dir {
			path += "/"
		}
		named = append(named, fmt.Sprintf("%s (%s)", text.Visible(path), show(weight(e))))
	}
	if named == nil {
		return "the files lie in the top folder"
	}
	return strings.Join(named, ", ")
}

// steadyTries is how often a scan looks again for a quiet moment, where it cannot pause the writers.
const steadyTries = 3

// Steady asks for a state that the folder was in at one moment, as a crash could have left it. A
// database is then whole, together with its journal.
//
// Two passes in a row that find the same state prove it. If they differ, the writers are paused for one
// more. Where they cannot be, the scan tries a few times, and [Snapshot.Changing] names what never held still.
type Steady struct {
	// Quiet, if not nil, reports that nothing can have written since the scan began, which spares the second pass.
	Quiet func() bool
	// Pause, if not nil, stops the writers.
	Pause func() (resume func())
	// Spool gets what is read during a pause, so that the writers need not wait until it is fetched.
	Spool *Spool
	// Changing is files that are known to change. If there are any, the scan starts with the pause.
	Changing []string
}

// scanSteady scans as [Steady] describes. It returns the paths that kept changing.
func (x *Index) scanSteady(ctx context.Context, options ScanOptions) (changing []string, _ error) {
	steady := options.Steady
	changing = steady.Changing
	if len(changing) == 0 {
		last := x.root
		if err := x.pass(ctx, options); err != nil {
			return nil, err
		}
		if last != nil && last.hash == x.root.hash || steady.Quiet != nil && steady.Quiet() {
			return nil, nil
		}
		again := options
		again.Depth, again.Reread, again.Blobs, again.Progress = Events, nil, nil, nil
		for range steadyTries {
			last = x.root
			if err := x.pass(ctx, again); err != nil || last.hash == x.root.hash {
				return nil, err
			}
			changing = differing(nil, "", last, x.root)
			if steady.Pause != nil {
				break
			}
		}
	}
	if steady.Pause == nil {
		return changing, nil
	}
	resume := steady.Pause()
	defer resume()
	options.Blobs, options.Reread = steady.Spool.put, slices.Concat(options.Reread, changing)
	return nil, x.pass(ctx, options)
}

// differing appends the files and links that differ between two nodes, either of which may be nil.
func differing(paths []string, path string, before, after *node) []string {
	if before == after {
		return paths
	}
	var was, now tree.Tree
	if before != nil {
		was = before.entries
	}
	if after != nil {
		now = after.entries
	}
	for a, b := range tree.Pairs(was, now) {
		if a == b {
			continue
		}
		name := max(a.Name, b.Name)
		if a.IsLeaf() || b.IsLeaf() {
			paths = append(paths, tree.Join(path, name))
		}
		paths = differing(paths, tree.Join(path, name), before.sub(name), after.sub(name))
	}
	return paths
}

// workers is how many goroutines share a scan. More would only queue on the file system.
func workers() int { return min(runtime.GOMAXPROCS(0), 8) }

// A workerPool keeps some goroutines busy on a tree, however unbalanced it is: a subfolder goes to another
// goroutine whenever one is idle, and is otherwise handled in place.
type workerPool struct{ idle atomic.Int64 }

func newWorkerPool(size int) *workerPool {
	p := &workerPool{}
	p.idle.Store(int64(size - 1))
	return p
}

// A taskGroup is the work that one folder has given to other goroutines.
type taskGroup struct {
	group  sync.WaitGroup
	shared bool
}

// reserve takes an idle worker, and reports whether there was one. If so, the caller must call start.
func (p *workerPool) reserve() bool {
	idle := p.idle.Load()
	return idle > 0 && p.idle.CompareAndSwap(idle, idle-1)
}

// start runs work on a worker that was reserved.
func (p *workerPool) start(g *taskGroup, work func()) {
	g.shared = true
	g.group.Go(func() {
		work()
		p.idle.Add(1)
	})
}

// wait waits for a group's work. The caller counts as an idle worker meanwhile, so that this work can be split
// further.
func (p *workerPool) wait(g *taskGroup) {
	if g.shared {
		p.idle.Add(1)
		g.group.Wait()
		p.idle.Add(-1)
	}
}
