package folder

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha1" //nolint:gosec // Git names objects with it.
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"io"
	"math"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/gitindex"
	"sandbox-mcp/internal/files/tree"
)

// Git's index records the inode and times of each file, and commands such as diff-index report a file as changed if
// they differ. A copy or an edit gives files new inodes and times. A refresh writes the new ones into the index,
// for each file of one of these kinds:
//
//   - An earlier index knew it to be unchanged. That is the donor's index, or the one that the edit replaced.
//   - Its content hashes to the entry's object name. This is checked only up to maxRefreshRead bytes.
//   - It has the entry's size and modification time. That is no proof, so the index is dated no later than the
//     file, which makes git compare the content itself, through its filters.
//
// The index never gets a later date, so git still checks every entry that it would have checked before.

const (
	maxGitIndex = 64 << 20
	// maxRefreshRead bounds the bytes of files that a refresh reads. Each file counts for at least leastRead.
	maxRefreshRead = 16 << 20
	leastRead      = 8 << 10
)

// A gitStat is [gitindex.Entry.Stat].
type gitStat []byte

// The words of a gitStat.
const (
	wordCtime = 0
	wordMtime = 2
	wordDev   = 4
	wordInode = 5
	wordMode  = 6
	wordUser  = 7
	wordGroup = 8
	wordSize  = 9
)

func (g gitStat) word(i int) uint32 { return binary.BigEndian.Uint32(g[4*i:]) }

func (g gitStat) time(i int) int64 { return int64(g.word(i))*int64(time.Second) + int64(g.word(i+1)) }

func (g gitStat) kind() tree.Kind {
	switch g.word(wordMode) & unix.S_IFMT {
	case unix.S_IFREG:
		return tree.File
	case unix.S_IFLNK:
		return tree.Link
	default:
		return tree.None
	}
}

func (g gitStat) has(s stamp) bool {
	return s != stamp{} && g.time(wordCtime) == s.ctime && g.word(wordInode) == uint32(s.inode)
}

func (g gitStat) set(st *unix.Stat_t) {
	for i, word := range [...]uint32{
		wordCtime: uint32(st.Ctim.Sec), uint32(st.Ctim.Nsec), wordMtime: uint32(st.Mtim.Sec), uint32(st.Mtim.Nsec),
		wordDev: uint32(st.Dev), wordInode: uint32(st.Ino), wordMode: g.word(wordMode), wordUser: st.Uid, wordGroup: st.Gid, wordSize: uint32(st.Size),
	} {
		binary.BigEndian.PutUint32(g[4*i:], word)
	}
}

// A gitIndex is an index file as it was read.
type gitIndex struct {
	data []byte
	st   unix.Stat_t
}

// An earlierIndex is a parsed index from before a copy or edit. It may recognise files that the present one does
// not.
type earlierIndex struct {
	entries map[string]gitindex.Entry // nil if they are those of the present index
	second  int64                     // of its date
}

// before parses g as what came before the present index. A copy has the same one, which is not held twice.
func (g gitIndex) before(present gitIndex, only []string) earlierIndex {
	w := earlierIndex{second: g.st.Mtim.Nano() / int64(time.Second)}
	if bytes.Equal(g.data, present.data) {
		return w
	}
	entries := gitindex.EntriesAt(g.data, only)
	w.entries = make(map[string]gitindex.Entry, len(entries))
	for _, e := range entries {
		w.entries[e.Name] = e
	}
	return w
}

// A certainty says how sure it is that a file has the content that its entry stages.
type certainty int

const (
	unknown certainty = iota
	likely
	proven
)

// certaintyOf says what the earlier index proves about a file. Git itself does not trust an entry that was modified
// in the same second as its index, or one whose size it has set to 0.
func (w earlierIndex) certaintyOf(e gitindex.Entry, file stamp, size int64) certainty {
	earlier := e
	if w.entries != nil {
		earlier = w.entries[e.Name]
	}
	switch stat := gitStat(earlier.Stat); {
	case !bytes.Equal(earlier.Object, e.Object) || !stat.has(file) || size == 0 || stat.word(wordSize) != uint32(size):
		return unknown
	case int64(stat.word(wordMtime)) < w.second:
		return proven
	default:
		return likely
	}
}

// readGitFile gives no data for a file that is missing, unreadable or too large.
func (a *access) readGitFile(path string) gitIndex {
	at := cursor{access: a}
	defer at.release()
	dir, name, err := at.parent(path)
	if err != nil {
		return gitIndex{}
	}
	fd, st, err := a.file(dir, name)
	if err != nil {
		return gitIndex{}
	}
	defer unix.Close(fd)
	if st.Size > maxGitIndex {
		return gitIndex{}
	}
	data := make([]byte, st.Size)
	if _, err := io.ReadFull(descriptor(fd), data); err != nil {
		return gitIndex{}
	}
	return gitIndex{data, st}
}

// An editNotes is what a refresh needs to know of the edit before it.
type editNotes struct {
	replaced map[string]gitIndex // by path
	added    map[string]bool     // the indexes that replaced none
	recorded map[string]int64    // the modification times of the files that got the current time instead
	only     []string            // sorted; if not nil, the edit changed nothing else that an index may list, and nothing in a .git
}

func (e *Editor) takeNotes() editNotes {
	notes := editNotes{replaced: map[string]gitIndex{}, added: map[string]bool{}, recorded: map[string]int64{}}
	// If no refresh followed the edit before, the next one has to make up for it.
	if e.index.lastEdit.recorded == nil && !slices.ContainsFunc(e.ops, func(op Op) bool { return tree.InGit(op.Path) }) {
		notes.only = []string{}
		for _, op := range e.ops {
			if op.New.IsLeaf() {
				notes.only = append(notes.only, op.Path)
			}
		}
		slices.Sort(notes.only)
	}
	for _, op := range e.ops {
		switch {
		case !op.rewrites():
		case op.Touch:
			notes.recorded[op.Path] = op.New.MTime
		case path.Base(op.Path) != "index" || !tree.InGit(op.Path):
		case op.Old.Kind == tree.File:
			notes.replaced[op.Path] = e.access.readGitFile(op.Path)
		default:
			notes.added[op.Path] = true
		}
	}
	return notes
}

// RefreshGit brings the index of each repository in a workspace up to date with its files. Call it after an
// edit and the scan that follows. It changes nothing that is staged, and passes over an index that git is using.
//
// With keepNew it leaves the indexes that the edit added byte for byte. If there are any, it returns what is left to do.
func (x *Index) RefreshGit(ctx context.Context, keepNew bool) (late *LateRefresh, _ error) {
	if err := x.lock(ctx); err != nil {
		return nil, err
	}
	defer x.unlock()
	notes := x.lastEdit
	x.lastEdit = editNotes{}
	if keepNew && len(notes.added) > 0 {
		late = &LateRefresh{notes.recorded}
	} else {
		notes.added = nil
	}
	return late, x.refreshGit(notes)
}

// A LateRefresh is what a refresh that was put off needs to know of its edit.
type LateRefresh struct {
	Recorded map[string]int64 `json:"recorded"`
}

// RefreshGitLate makes a refresh that was put off. Files may have changed meanwhile.
func (x *Index) RefreshGitLate(ctx context.Context, late *LateRefresh) error {
	if err := x.lock(ctx); err != nil {
		return err
	}
	defer x.unlock()
	return x.refreshGit(editNotes{recorded: late.Recorded})
}

func (x *Index) refreshGit(notes editNotes) error {
	a, err := openAccess(x.path, 0)
	if err != nil {
		return err
	}
	defer a.close()
	r := refresh{
		at: cursor{access: a}, root: x.path, recorded: notes.recorded, kept: notes.added, only: notes.only,
		earlier: func(path string) gitIndex { return notes.replaced[path] },
		origin:  func(n *node, i int) stamp { return n.slots[i].stamp },
	}
	return r.run(x.root)
}

// A refresh is one pass over the repositories of a folder.
type refresh struct {
	at       cursor
	root     string                     // the folder's path, as an absolute .git file spells it
	recorded map[string]int64           // see [editNotes]
	kept     map[string]bool            // the indexes to leave alone
	earlier  func(path string) gitIndex // has no data if there is none
	origin   func(n *node, i int) stamp // what the earlier index would know an entry by
	only     []string                   // if not nil, the files to refresh; sorted
	read     int64
}

// onlyIn returns the part of r.only that lies in a folder, relative to it. It reports false if there is nothing to
// refresh there.
func (r *refresh) onlyIn(dir string) (only []string, ok bool) {
	if r.only == nil || dir == "" {
		return r.only, r.only == nil || len(r.only) > 0
	}
	i, _ := slices.BinarySearch(r.only, dir+"/")
	for ; i < len(r.only) && strings.HasPrefix(r.only[i], dir+"/"); i++ {
		only = append(only, r.only[i][len(dir)+1:])
	}
	return only, only != nil
}

func (r *refresh) run(root *node) (err error) {
	defer r.at.release()
	var visit func(dir string, n *node)
	visit = func(dir string, n *node) {
		only, ok := r.onlyIn(dir)
		if !ok {
			return
		}
		for i := range n.entries {
			if e := &n.entries[i]; e.Name == ".git" {
				err = errors.Join(err, r.repository(dir, n, r.gitDir(dir, e.Kind)+"/index", only))
			} else if sub := n.slots[i].dir; sub != nil {
				visit(tree.Join(dir, e.Name), sub)
			}
		}
	}
	if root != nil {
		visit("", root)
	}
	return err
}

// gitDir returns the git folder of a checkout. The path may lead out of the root.
func (r *refresh) gitDir(checkout string, kind tree.Kind) string {
	own := tree.Join(checkout, ".git")
	if kind != tree.File {
		return own
	}
	target := strings.TrimRight(strings.TrimPrefix(string(r.at.readGitFile(own).data), "gitdir: "), "\r\n")
	if path.IsAbs(target) {
		return strings.TrimPrefix(target, r.root+"/")
	}
	return path.Join(checkout, target)
}

func (r *refresh) repository(checkout string, top *node, file string, only []string) error {
	if !tree.ValidPath(file) || !tree.InGit(file) || r.kept[file] {
		return nil
	}
	index := r.at.readGitFile(file)
	entries := gitindex.EntriesAt(index.data, only)
	earlier := sync.OnceValue(func() earlierIndex {
		if replaced := r.earlier(file); replaced.data != nil {
			return replaced.before(index, only)
		}
		return index.before(index, only) // A worktree's index came from outside the donor's folder.
	})
	date, changed := index.st.Mtim.Nano(), false
	for _, e := range entries {
		stat := gitStat(e.Stat)
		n, i := top.find(e.Name)
		if n == nil || n.entries[i].Kind != stat.kind() || stat.has(n.slots[i].stamp) {
			continue
		}
		known := earlier().certaintyOf(e, r.origin(n, i), n.entries[i].Size)
		st, known := r.examine(tree.Join(checkout, e.Name), e, n.slots[i].stamp, known)
		if known == likely {
			date = min(date, st.Mtim.Nano())
		}
		if known == unknown {
			continue
		}
		if !changed && !index.intact(len(e.Object)) {
			return nil
		}
		stat.set(&st)
		changed = true
	}
	if !changed {
		return nil
	}
	index.seal(len(entries[0].Object))
	return r.replace(file, index, date)
}

// examine looks at a file that the index does not recognise. known counts only if the file still has the stamp
// seen.
func (r *refresh) examine(file string, e gitindex.Entry, seen stamp, known certainty) (st unix.Stat_t, _ certainty) {
	dir, name, err := r.at.parent(file)
	if err == nil {
		st, err = statAt(dir, name)
	}
	stat := gitStat(e.Stat)
	if err != nil || kindOf(&st) != stat.kind() || stat.has(stampOf(&st)) {
		return st, unknown
	}
	if stampOf(&st) != seen {
		known = unknown
	}
	sameSize := stat.word(wordSize) == uint32(st.Size)
	if known == proven || (sameSize || stat.word(wordSize) == 0) && r.matchesObject(dir, name, &st, e.Object) {
		return st, proven
	}
	mtime, touched := r.recorded[file]
	if !touched {
		mtime = st.Mtim.Nano()
	}
	// Git trusts every entry of an index that is dated 0.
	datable := st.Mtim.Sec > 0 && st.Mtim.Sec <= math.MaxUint32
	if datable && (known == likely || sameSize && stat.time(wordMtime) == mtime) {
		return st, likely
	}
	return st, unknown
}

// matchesObject reports whether a file or link hashes to a git object name. It reports false if that would take too
// much reading.
func (r *refresh) matchesObject(dir int, name string, st *unix.Stat_t, object []byte) bool {
	cost := max(st.Size, leastRead)
	if st.Size == 0 || kindOf(st) == tree.Link {
		cost = 0
	}
	if r.read+cost > maxRefreshRead {
		return false
	}
	r.read += cost
	sum := gitHash(len(object))
	fmt.Fprintf(sum, "blob %d\x00", st.Size)
	if kindOf(st) == tree.Link {
		target, err := readLink(dir, name)
		sum.Write([]byte(target))
		return err == nil && bytes.Equal(sum.Sum(nil), object)
	}
	fd, opened, err := r.at.file(dir, name)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	buf := getBuffer()
	defer buffers.Put(buf)
	_, err = io.CopyBuffer(sum, io.LimitReader(descriptor(fd), st.Size), buf[:])
	return err == nil && stampOf(&opened) == stampOf(st) && bytes.Equal(sum.Sum(nil), object)
}

func gitHash(size int) hash.Hash {
	if size == sha256.Size {
		return sha256.New()
	}
	return sha1.New() //nolint:gosec // Git's choice.
}

// checksum returns the checksum at the end of the index, and the one that its content gives. With index.skipHash
// both are zero.
func (g gitIndex) checksum(size int) (stored, actual []byte) {
	body, stored := g.data[:len(g.data)-size], g.data[len(g.data)-size:]
	if bytes.Equal(stored, make([]byte, size)) {
		return stored, stored
	}
	sum := gitHash(size)
	sum.Write(body)
	return stored, sum.Sum(nil)
}

func (g gitIndex) intact(size int) bool { return bytes.Equal(g.checksum(size)) }

func (g gitIndex) seal(size int) {
	stored, actual := g.checksum(size)
	copy(stored, actual)
}

// replace writes an index under git's own lock, unless git has written it meanwhile. The lock is held for two
// system calls, since one that a kill left behind would stop git.
func (r *refresh) replace(file string, index gitIndex, date int64) error {
	dir, name, err := r.at.parent(file)
	if err != nil {
		return pathError("open", file, err)
	}
	temp, lock := TempPrefix+rand.Text()[:8], name+".lock"
	if _, err := writeFile(dir, temp, tree.Entry{Mode: permissions(&index.st), MTime: date}, bytes.NewReader(index.data), false); err != nil {
		return pathError("write", file, err)
	}
	defer unix.Unlinkat(dir, temp, 0) //nolint:errcheck // Scans pass over one that stays.
	if err := unix.Linkat(dir, temp, dir, lock, 0); errors.Is(err, unix.EEXIST) {
		return nil
	} else if err != nil {
		return pathError("lock", file, err)
	}
	st, err := statAt(dir, name)
	if err == nil && stampOf(&st) == stampOf(&index.st) {
		if err = unix.Renameat(dir, lock, dir, name); err == nil {
			return nil
		}
	}
	return pathError("write", file, errors.Join(err, unix.Unlinkat(dir, lock, 0)))
}

// find returns the folder that holds a path and the path's place in it, or nil.
func (n *node) find(path string) (*node, int) {
	for {
		name, rest, deeper := strings.Cut(path, "/")
		if !deeper {
			break
		}
		if n, path = n.sub(name), rest; n == nil {
			return nil, 0
		}
	}
	if i, ok := n.entries.Search(path); ok {
		return n, i
	}
	return nil, 0
}
