package folder

import (
	"cmp"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
)

const smallFolder = 4

// A listing builds the node of one folder. Its subfolders may be looked at in parallel.
type listing struct {
	*scanner
	fd    int
	place place
	node  *node
	stale []int // the entries whose content must be read
	count int64 // of those looked at

	tasks taskGroup
	guard sync.Mutex // for err and node.hidden
	err   error
}

// A scratch is room in which to build a listing. Most turn out unchanged, and then cost no allocation.
type scratch struct {
	names   []string
	entries tree.Tree
	slots   []slot
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// build returns the folder's node, which is the old one if nothing in it or beneath it differs.
func (l *listing) build(names []string, room *scratch) (*node, error) {
	n, old := l.node, l.place.old
	room.entries = slices.Grow(room.entries[:0], len(names))[:len(names)]
	room.slots = slices.Grow(room.slots[:0], len(names))[:len(names)]
	defer clear(room.entries)
	defer clear(room.slots)
	n.entries, n.slots = room.entries, room.slots
	l.fill(names)
	if l.err != nil {
		return nil, l.err
	}
	slices.SortFunc(n.hidden, func(a, b Hidden) int { return cmp.Compare(a.Path, b.Path) })
	switch {
	case old == nil || len(l.stale) > 0 || !slices.Equal(n.entries, old.entries):
		n.entries = slices.Clone(n.entries)
	case n.listed == old.listed && n.watch == old.watch && slices.Equal(n.slots, old.slots) && slices.Equal(n.hidden, old.hidden):
		return old, nil
	default:
		n.entries = old.entries // Or the scan that starts to watch would hold every listing twice.
	}
	n.slots = slices.Clone(n.slots)
	l.queue(l.place.path, n, l.stale)
	return n, nil
}

func (l *listing) fill(names []string) {
	n, old := l.node, l.place.old
	next := 0
	for i, name := range names {
		if old != nil {
			for next < len(old.entries) && old.entries[next].Name < name {
				next++
			}
			if next < len(old.entries) && old.entries[next].Name == name {
				n.entries[i], n.slots[i] = old.entries[next], old.slots[next]
			}
		}
		marked := l.place.marks.child(name)
		if !l.place.full && marked == nil && n.entries[i].Exists() {
			continue
		}
		l.look(i, name, marked)
	}
	l.pool.wait(&l.tasks)
	l.seen.Add(l.count)
}

// look replaces the old entry at i, if there is one, with what is there now.
func (l *listing) look(i int, name string, marked *marks) {
	n := l.node
	was, wasSlot := n.entries[i], n.slots[i]
	n.entries[i], n.slots[i] = tree.Entry{}, slot{}
	// Past the limit the scan will fail, and it has seen enough to name the largest folders.
	if strings.HasPrefix(name, TempPrefix) || l.rules.MaxFiles > 0 && l.seen.Load()+l.count > l.rules.MaxFiles {
		return
	}
	st, err := statAt(l.fd, name)
	if err != nil {
		l.fail(name, err)
		return
	}
	e := entryOf(name, &st)
	if !e.Exists() || !l.admit(e) {
		return
	}
	l.count++
	if e.Kind == tree.File {
		isNew := l.place.fresh || was.Kind != tree.File || marked != nil && marked.renew
		if err := l.watchFile(name, &st, isNew, wasSlot.linked); err != nil {
			l.fail(name, err)
			return
		}
		e = entryOf(name, &st)
		n.slots[i].linked, n.slots[i].held = st.Nlink > 1, l.mappings.held.Has(st.Ino)
	}
	// A write through a mapping of another name may move no time, and only fanotify has an event for it.
	unseen := l.unreliableTimes && l.isWorkspace && l.tracking.links == nil && (n.slots[i].linked || wasSlot.linked)
	mustRead := l.rereadAll || unseen || marked != nil && marked.reread || l.mappings.held.Mapped.Has(st.Ino)
	switch now := stampOf(&st); {
	case e.Kind == tree.Dir:
		n.entries[i] = e
		l.enter(i, place{
			path: tree.Join(l.place.path, name), depth: l.place.depth + 1, stamp: now, old: wasSlot.dir,
			entry: &n.entries[i], marks: marked, full: l.place.full, renew: l.place.renew,
		})
	case !mustRead && now == wasSlot.stamp && was.Kind == e.Kind && was.MTime == e.MTime && was.Size == e.Size && was.Mode == e.Mode:
		n.entries[i], n.slots[i].stamp = was, now
	case e.Kind == tree.Link:
		if e.Target, err = readLink(l.fd, name); err != nil {
			l.fail(name, err)
			return
		}
		n.entries[i], n.slots[i].stamp = e, now.trusted(l.since)
	default:
		if n.slots[i].linked {
			l.linked.Store(true)
		}
		if e.Size > jobBytes && !now.predates(l.since) {
			l.recent.Store(true)
		}
		n.entries[i] = e
		l.stale = append(l.stale, i)
	}
}

// watchFile has a file watched for writes through other names, unless it is already. It then brings st up to date,
// since what happened before the watch began causes no event.
func (l *listing) watchFile(name string, st *unix.Stat_t, isNew, wasLinked bool) (err error) {
	t := &l.tracking
	if t.links == nil || t.linksFailed.Load() {
		return nil
	}
	add := func(add func(dir int, name string) error) {
		// A file of the user's that cannot be read is left out of the scan.
		if err := add(l.fd, name); err != nil && (l.isWorkspace || !errors.Is(err, fs.ErrPermission)) {
			t.linksFailed.Store(true)
		}
		if *st, err = statAt(l.fd, name); err == nil && kindOf(st) != tree.File {
			err = unix.ENOENT
		}
	}
	if isNew && t.everyFile {
		add(t.links.Add)
	}
	if err == nil && st.Nlink > 1 && (isNew || !wasLinked) {
		add(t.links.AddLinked)
	}
	return err
}

// admit reports whether the rules let an entry into the scan.
func (l *listing) admit(e tree.Entry) bool {
	if len(l.rules.Exclude)+len(l.rules.Caches) == 0 {
		return true
	}
	path := tree.Join(l.place.path, e.Name)
	if l.exclude.MatchEntry(path, e.Kind == tree.Dir) {
		return false
	}
	if l.caches.MatchEntry(path, e.Kind == tree.Dir) {
		l.hide(e.Name, Cached)
		return false
	}
	return true
}

// enter looks at the subfolder at i, on a spare worker if there is one.
func (l *listing) enter(i int, p place) {
	// Waking another goroutine costs as much as looking at a small folder.
	if p.full && (p.old == nil || len(p.old.entries) > smallFolder) && l.pool.reserve() {
		l.pool.start(&l.tasks, func() { l.descend(i, p) })
	} else {
		l.descend(i, p)
	}
}

func (l *listing) descend(i int, p place) {
	e := &l.node.entries[i]
	fd, err := l.access.subdir(l.fd, e.Name, e.Mode)
	var sub *node
	if err == nil {
		sub, err = l.list(fd, p)
		unix.Close(fd)
	}
	if err != nil {
		l.fail(e.Name, err)
		*e = tree.Entry{}
		return
	}
	l.node.slots[i].dir = sub
	e.Hash = sub.hash // It is zero until a new node is sealed.
	e.Size, e.Count = sub.entries.Totals()
}

// fail handles an error about name. The entry is either hidden or has gone, or else the whole scan fails.
func (l *listing) fail(name string, err error) {
	switch {
	case errors.Is(err, errTagged):
		l.hide(name, Tagged)
	case errors.Is(err, fs.ErrPermission):
		l.hide(name, Unreadable)
	case !gone(err):
		if _, named := errors.AsType[*fs.PathError](err); !named && errors.As(err, new(unix.Errno)) {
			err = pathError("scan", tree.Join(l.place.path, name), err)
		}
		l.guard.Lock()
		l.err = cmp.Or(l.err, err)
		l.guard.Unlock()
	}
}

func (l *listing) hide(name string, why Why) {
	l.guard.Lock()
	defer l.guard.Unlock()
	l.node.hidden = append(l.node.hidden, Hidden{name, why})
}

// seal completes the nodes that a scan made, and reports whether any tree changed. It writes only to entries that
// differ, since the others may be shared with a snapshot.
func seal(n *node) (changed bool) {
	if n.sealed {
		return false
	}
	kept := 0
	n.hides = len(n.hidden) > 0
	for i := range n.entries {
		e, s := &n.entries[i], n.slots[i]
		if !e.Exists() {
			continue
		}
		if s.dir != nil && !s.dir.sealed {
			seal(s.dir)
			e.Hash = s.dir.hash
			e.Size, e.Count = s.dir.entries.Totals()
		}
		n.hides = n.hides || s.dir != nil && s.dir.hides
		n.shares = n.shares || s.linked || s.held || s.dir != nil && s.dir.shares
		if kept < i {
			n.entries[kept], n.slots[kept] = *e, s
		}
		kept++
	}
	n.entries, n.slots = n.entries[:kept], n.slots[:kept]
	if changed = n.before == nil || !slices.Equal(n.entries, n.before.entries); changed {
		n.hash = tree.Sum(n.entries.Encode())
	} else {
		n.entries, n.hash = n.before.entries, n.before.hash
	}
	n.sealed, n.before = true, nil
	return changed
}
