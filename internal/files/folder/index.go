// Package folder connects a real folder with its [tree] form. An [Index] scans a folder, [Fill] writes a state into
// an empty one, and an [Editor] changes one.
//
// Every file is opened through a descriptor of its parent, and no link is followed, so an untrusted folder cannot
// lead a caller outside it. A scan reads only the files whose size, times or inode changed, those that changed
// within the file system's last clock tick, and those that a process could write to through a mapping. A careful
// edit never loses a file that somebody saves while it runs.
package folder

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/watch"
)

// TempPrefix starts the names of the product's staging files. Scans pass over them.
const TempPrefix = ".sandbox-mcp-tmp-"

// IndexFile is the name under which a guest keeps its index, in its state folder.
const IndexFile = "index"

// CacheTag is the file that marks its folder as a cache, unless that is a virtual environment.
const CacheTag = "CACHEDIR.TAG"

// Rules say what a scan leaves out, and when it gives up. A zero limit is none.
type Rules struct {
	Exclude  []string // gitignore patterns
	Caches   []string // likewise; a copy takes these along
	MaxFiles int64
	MaxSize  int64
}

// Equal reports whether two sets of rules are the same.
func (r Rules) Equal(other Rules) bool {
	return slices.Equal(r.Exclude, other.Exclude) && slices.Equal(r.Caches, other.Caches) &&
		r.MaxFiles == other.MaxFiles && r.MaxSize == other.MaxSize
}

// An Index remembers the last scan of a folder. It is safe for parallel use; calls take turns.
type Index struct {
	path        string
	isWorkspace bool // and not a folder of the user's
	busy        chan struct{}
	now         func() int64

	rules           Rules
	exclude, caches *ignore.Patterns
	root            *node
	rootInode       uint64
	unreliableTimes bool            // see [watch.KeepsTimes]
	held            watch.Held      // at the last mappingCheck
	maybeMapped     map[uint64]bool // the inodes that had a writer when they were last read, and a process was hidden
	relist          bool            // remembered names are not to be trusted
	unsaved         bool
	tracking        tracking
	lastEdit        editNotes
}

// NewIndex returns an empty index of a folder that belongs to the user. Scans change nothing in it, and
// leave out what they cannot read.
func NewIndex(path string) *Index {
	return &Index{path: path, busy: make(chan struct{}, 1), now: fileClock, maybeMapped: map[uint64]bool{}}
}

// NewOwnIndex returns an empty index of a workspace. To read a file or folder whose mode forbids it, a scan changes
// the mode for a moment.
func NewOwnIndex(path string) *Index {
	x := NewIndex(path)
	x.isWorkspace = true
	return x
}

func (x *Index) lock(ctx context.Context) error {
	select {
	case x.busy <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (x *Index) unlock() { <-x.busy }

// A node is one scanned folder. Once sealed it never changes, so snapshots share nodes.
type node struct {
	entries tree.Tree
	slots   []slot // one for each entry
	hidden  []Hidden
	hash    tree.Hash
	listed  stamp // the folder's, when its names were read
	watch   int   // the generation of the tracker that watches it
	sealed  bool
	hides   bool  // something at or beneath it is hidden
	shares  bool  // a file in it or beneath it is linked or held
	before  *node // what it replaces, until it is sealed
}

type slot struct {
	stamp
	dir *node

	// With either of these, a file can change through a name that is not watched.
	linked bool // it has several names
	held   bool // a process held it, perhaps by a name that is gone
}

// A stamp is compared, together with a file's entry, to tell that the file is unchanged without reading it. The
// zero stamp matches no file.
type stamp struct {
	ctime int64
	inode uint64
}

// sub returns the subfolder with a name, or nil.
func (n *node) sub(name string) *node {
	if n != nil {
		if i, ok := n.entries.Search(name); ok {
			return n.slots[i].dir
		}
	}
	return nil
}

// A Why says why a path that exists is not in a scan.
type Why uint8

// The reasons. Excluded paths are not listed: the rules tell them.
const (
	Cached     Why = iota + 1 // by a pattern of [Rules.Caches]
	Tagged                    // a folder with a [CacheTag]
	Unreadable                // by this user
)

// A Hidden is a path that exists but is not in a scan.
type Hidden struct {
	Path string
	Why  Why
}

// A Snapshot is the result of a scan.
type Snapshot struct {
	Root  tree.Hash
	Since int64    // on the file system's clock: whatever has an older change time is as the scan saw it
	Held  []uint64 // except the files with these inodes, which were mapped

	Changing []string // see [Steady]

	spool        *Spool
	index        *Index
	root, before *node
}

// Trees visits the listings of the folders at paths, in order. One that does not exist is empty.
func (s *Snapshot) Trees(_ context.Context, paths []string, visit func(tree.Tree) error) error {
	for _, path := range paths {
		if err := visit(s.tree(path)); err != nil {
			return err
		}
	}
	return nil
}

func (s *Snapshot) tree(path string) tree.Tree {
	at := s.root
	if path != "" {
		for name := range strings.SplitSeq(path, "/") {
			at = at.sub(name)
		}
	}
	if at == nil {
		return nil
	}
	return at.entries
}

// Changed returns, by path, the encoded listings that differ from the scan before. It returns none if
// they would take more than most bytes.
func (s *Snapshot) Changed(most int) map[string][]byte {
	const leastEntry = 40
	changed := map[string][]byte{}
	var visit func(path string, n, before *node) bool
	visit = func(path string, n, before *node) bool {
		if n == nil || before != nil && n.hash == before.hash {
			return true
		}
		if len(n.entries)*leastEntry > most {
			return false
		}
		changed[path] = n.entries.Encode()
		most -= len(path) + len(changed[path])
		for i := range n.slots {
			if sub := n.slots[i].dir; sub != nil {
				if was := before.sub(n.entries[i].Name); was != sub && !visit(tree.Join(path, n.entries[i].Name), sub, was) {
					return false
				}
			}
		}
		return most >= 0
	}
	if !visit("", s.root, s.before) {
		return nil
	}
	return changed
}

// ChangedFiles returns the files whose content differs from the scan before, level by level. It returns none if they are
// more than count, or larger than size together.
func (s *Snapshot) ChangedFiles(count int, size int64) (paths []string) {
	type change struct {
		path        string
		now, before *node
	}
	for queue := []change{{"", s.root, s.before}}; len(queue) > 0; queue = queue[1:] {
		dir := queue[0]
		if dir.now == dir.before {
			continue
		}
		var before tree.Tree
		if dir.before != nil {
			before = dir.before.entries
		}
		for was, e := range tree.Pairs(before, dir.now.entries) {
			switch {
			case e.Kind == was.Kind && e.Hash == was.Hash:
			case e.Kind == tree.Dir:
				queue = append(queue, change{tree.Join(dir.path, e.Name), dir.now.sub(e.Name), dir.before.sub(e.Name)})
			case e.Kind == tree.File:
				paths, size = append(paths, tree.Join(dir.path, e.Name)), size-e.Size
			}
			if len(paths) > count || size < 0 {
				return nil
			}
		}
	}
	return paths
}

// Hidden returns the paths that the scan left out.
func (s *Snapshot) Hidden() []Hidden {
	var found []Hidden
	var visit func(path string, n *node)
	visit = func(path string, n *node) {
		if n == nil || !n.hides {
			return
		}
		for _, h := range n.hidden {
			found = append(found, Hidden{tree.Join(path, h.Path), h.Why})
		}
		for i := range n.slots {
			if sub := n.slots[i].dir; sub != nil {
				visit(tree.Join(path, n.entries[i].Name), sub)
			}
		}
	}
	visit("", s.root)
	return found
}

// savedMagic starts a saved index. It is only a cache: one of another format is passed over. So is one
// of another [Epoch], which comes next, since a file can lose its content and keep its times.
const savedMagic = "sandbox-mcp index 2\n"

// Save writes what the index knows to a file, if that changed since it was loaded or saved.
func (x *Index) Save(ctx context.Context, file string) error {
	if err := x.lock(ctx); err != nil {
		return err
	}
	defer x.unlock()
	if !x.unsaved || x.root == nil {
		return nil
	}
	// Another process may be writing too. The checksum tells a torn file, which costs only a slower scan.
	out, err := os.OpenFile(file, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	sum := crc32.NewIEEE()
	w := bufio.NewWriterSize(io.MultiWriter(out, sum), 64<<10)
	_, _ = w.WriteString(savedMagic + EpochOf(x.path).encode()) // Flush reports a failure.
	saveNode(w, x.root)
	if err = w.Flush(); err == nil {
		_, err = out.Write(sum.Sum(nil))
	}
	err = errors.Join(err, out.Close())
	x.unsaved = err != nil
	return err
}

func saveNode(w *bufio.Writer, n *node) {
	encoded := n.entries.Encode()
	out := append(binary.BigEndian.AppendUint32(w.AvailableBuffer(), uint32(len(encoded))), encoded...)
	for _, s := range n.slots {
		out = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(out, uint64(s.ctime)), s.inode)
	}
	_, _ = w.Write(out) // Flush reports a failure.
	for _, s := range n.slots {
		if s.dir != nil {
			saveNode(w, s.dir)
		}
	}
}

// Load starts a new index from what Save wrote. A file that is missing or damaged is passed over.
func (x *Index) Load(file string) {
	data, err := os.ReadFile(file)
	end := len(data) - crc32.Size
	if err != nil || end < len(savedMagic) || string(data[:len(savedMagic)]) != savedMagic ||
		crc32.ChecksumIEEE(data[:end]) != binary.BigEndian.Uint32(data[end:]) {
		return
	}
	data = data[len(savedMagic):end]
	if start := bytes.IndexByte(data, '\n') + 1; EpochOf(x.path).is(string(data[:start])) {
		x.root, _ = loadNode(data[start:], 0)
	}
}

// loadNode returns nil for data that is malformed.
func loadNode(data []byte, depth int) (*node, []byte) {
	const stampSize = 16
	if len(data) < 4 || depth > tree.MaxDepth || int64(binary.BigEndian.Uint32(data)) > int64(len(data)-4) {
		return nil, nil
	}
	end := 4 + int(binary.BigEndian.Uint32(data))
	entries, err := tree.Decode(data[4:end])
	if err != nil || len(data)-end < stampSize*len(entries) {
		return nil, nil
	}
	n := &node{entries: entries, slots: make([]slot, len(entries)), hash: tree.Sum(data[4:end]), sealed: true}
	data = data[end:]
	for i := range n.slots {
		n.slots[i].stamp = stamp{int64(binary.BigEndian.Uint64(data)), binary.BigEndian.Uint64(data[8:])}
		data = data[stampSize:]
	}
	for i := range n.slots {
		if entries[i].Kind == tree.Dir {
			if n.slots[i].dir, data = loadNode(data, depth+1); n.slots[i].dir == nil {
				return nil, nil
			}
		}
	}
	return n, data
}

// Last returns the state that the index last saw or loaded, without looking at the folder. It is nil if
// there is none, or while the index is in use.
func (x *Index) Last() *Snapshot {
	select {
	case x.busy <- struct{}{}:
		defer x.unlock()
	default:
		return nil
	}
	if x.root == nil {
		return nil
	}
	return &Snapshot{Root: x.root.hash, index: x, root: x.root}
}

// A Finder finds files by name in one snapshot after another, at the cost of what changed between them.
type Finder struct {
	root  *node
	found []string
}

// Find returns the files and links whose names match, outside the folders whose names are to be skipped.
// Both tests must be the same in each call. For a nil snapshot it repeats its last answer.
func (f *Finder) Find(s *Snapshot, match, skip func(name string) bool) []string {
	if s == nil {
		return f.found
	}
	var found []string
	var visit func(path string, n, before *node)
	visit = func(path string, n, before *node) {
		if before != nil && n.hash == before.hash {
			for _, known := range f.found {
				if tree.Within(known, path) {
					found = append(found, known)
				}
			}
			return
		}
		for i := range n.entries {
			switch name, sub := n.entries[i].Name, n.slots[i].dir; {
			case sub == nil && match(name):
				found = append(found, tree.Join(path, name))
			case sub != nil && !skip(name):
				visit(tree.Join(path, name), sub, before.sub(name))
			}
		}
	}
	visit("", s.root, f.root)
	f.root, f.found = s.root, found
	return found
}
