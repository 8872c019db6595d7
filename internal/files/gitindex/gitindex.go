// Package gitindex reads git's index file, in versions 2 to 4, with SHA-1 or SHA-256 names, split or sparse. It can
// also set the skip-worktree bit.
//
// The bytes may come from a sandbox, so every length is checked and the names are bounded. It does no I/O, and runs no
// git. Each function says what it answers for an index that cannot be read.
package gitindex

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"hash"
	"slices"
	"strings"
	"time"
)

const (
	sha1Size    = 20
	sha256Size  = 32
	indexHeader = 12
	entryMode   = 24
	entryStat   = 40 // the times, ids, mode and size before an entry's object name
	flagLength  = 0x0fff
	flagMore    = 0x4000 // two more bytes of flags follow
	// maxNameBytes bounds the names of an index, which version 4 can expand to far more than its size.
	maxNameBytes = 256 << 20
)

// An Index lists the paths that a repository tracks. A nil one could not be read, and tracks nothing.
type Index struct {
	names   []string // in the file's order; a sparse folder's ends in a slash
	sorted  []string
	shared  string // names the file that holds the rest of a split index
	deleted []byte // a bitmap of the shared file's entries that no longer count

	offsets  []int // where each name's entry starts in the file
	hashSize int

	only    []string  // if not nil, the names to keep; sorted
	content hash.Hash // if not nil, is given each entry's mode, object, flags and name
}

// Parse returns nil for an index that cannot be read. Unless fold is nil, paths are looked up in the form that it gives
// them, as for core.ignoreCase.
func Parse(data []byte, fold func(string) string) *Index {
	x := read(data, false, nil)
	if x != nil {
		x.offsets = nil // The result is cached.
		x.sort(fold)
	}
	return x
}

// Staged returns a value that is the same for two of git's index files if they stage the same, whatever
// times they record. It is "" for one that is split or cannot be read.
func Staged(data []byte) string {
	x := read(data, true, nil)
	if x == nil || x.shared != "" {
		return ""
	}
	return string(x.content.Sum(nil))
}

// read reads versions 2 to 4. The file does not say how long its object names are, but only
// the right length makes every entry and extension fit.
func read(data []byte, withContent bool, only []string) *Index {
	if len(data) < indexHeader || string(data[:4]) != "DIRC" {
		return nil
	}
	for _, hashSize := range []int{sha1Size, sha256Size} {
		if len(data) < indexHeader+hashSize {
			break
		}
		x := &Index{hashSize: hashSize, only: only}
		if withContent {
			x.content = sha256.New()
		}
		rest, ok := x.readEntries(data[:len(data)-hashSize], hashSize)
		if ok && x.readExtensions(rest, hashSize) {
			return x
		}
	}
	return nil
}

func (x *Index) sort(fold func(string) string) {
	x.sorted = x.names
	if fold == nil && slices.IsSorted(x.names) {
		return
	}
	x.sorted = slices.Clone(x.names)
	for i := 0; fold != nil && i < len(x.sorted); i++ {
		x.sorted[i] = fold(x.sorted[i])
	}
	slices.Sort(x.sorted)
}

func (x *Index) readEntries(data []byte, hashSize int) (rest []byte, ok bool) {
	version, count := binary.BigEndian.Uint32(data[4:]), binary.BigEndian.Uint32(data[8:])
	if version < 2 || version > 4 {
		return nil, false
	}
	var name []byte
	total := 0
	for rest = data[indexHeader:]; count > 0; count-- {
		entry := rest
		if name, rest, ok = readEntry(rest, entryStat+hashSize, version, name); !ok {
			return nil, false
		}
		total += len(name)
		if total > maxNameBytes {
			return nil, false
		}
		if x.only != nil && !x.wants(name) {
			continue
		}
		x.names, x.offsets = append(x.names, string(name)), append(x.offsets, len(data)-len(entry))
		if x.content != nil {
			x.content.Write(slices.Concat(entry[entryMode:entryMode+4], entry[entryStat:entryStat+hashSize+2], name, []byte{0}))
		}
	}
	return rest, true
}

// wants reports whether name is in x.only. Entries are sorted too, so it drops the names that were passed.
func (x *Index) wants(name []byte) bool {
	for len(x.only) > 0 && x.only[0] < string(name) {
		x.only = x.only[1:]
	}
	return len(x.only) > 0 && x.only[0] == string(name)
}

// readEntry returns the name in the room of the previous one.
func readEntry(data []byte, at int, version uint32, previous []byte) (name, rest []byte, ok bool) {
	name = previous[:0]
	if len(data) < at+2 {
		return nil, nil, false
	}
	flags := binary.BigEndian.Uint16(data[at:])
	at += 2
	if flags&flagMore != 0 {
		at += 2
	}
	if version == 4 {
		var strip int
		if strip, at = offsetNumber(data, at); strip > len(previous) {
			return nil, nil, false
		}
		name = previous[:len(previous)-strip]
	}
	length := bytes.IndexByte(data[min(at, len(data)):], 0)
	if length < 0 {
		return nil, nil, false
	}
	name = append(name, data[at:at+length]...)
	end := at + length + 1
	if version < 4 {
		end = (end + 7) &^ 7
	}
	if end > len(data) || min(len(name), flagLength) != int(flags&flagLength) {
		return nil, nil, false
	}
	return name, data[end:], true
}

// offsetNumber reads git's variable-length number, and returns the position after it. One that is cut
// short or absurd ends at the end of data.
func offsetNumber(data []byte, at int) (value, next int) {
	for ; at < len(data) && value < 1<<20; at++ {
		value |= int(data[at] & 0x7f)
		if data[at] < 0x80 {
			return value, at + 1
		}
		value = (value + 1) << 7
	}
	return 0, len(data)
}

func (x *Index) readExtensions(data []byte, hashSize int) bool {
	for len(data) >= 8 {
		size := int64(binary.BigEndian.Uint32(data[4:]))
		if size > int64(len(data)-8) {
			return false
		}
		body := data[8 : 8+size]
		if string(data[:4]) == "link" && len(body) >= hashSize && len(bytes.Trim(body[:hashSize], "\x00")) > 0 {
			x.shared, x.deleted = "sharedindex."+hex.EncodeToString(body[:hashSize]), bytes.Clone(body[hashSize:])
		}
		data = data[8+size:]
	}
	return len(data) == 0
}

// SharedFile names the file in the git folder that holds the rest of a split index. It is "" for any other.
func (x *Index) SharedFile() string {
	if x == nil {
		return ""
	}
	return x.shared
}

// Joined returns a split index together with its shared part.
func (x *Index) Joined(shared *Index, fold func(string) string) *Index {
	if shared == nil {
		return nil
	}
	whole := &Index{names: slices.Clone(x.names)}
	gone := readBitmap(x.deleted, len(shared.names))
	for i, name := range shared.names {
		if !gone[i] {
			whole.names = append(whole.names, name)
		}
	}
	whole.sort(fold)
	return whole
}

// readBitmap expands the first n bits of an EWAH bitmap: each marker word gives a run of equal words,
// and the number of plain words that follow it.
func readBitmap(data []byte, n int) []bool {
	bits := make([]bool, n)
	if len(data) < 8 {
		return bits
	}
	words := data[8:min(int64(len(data)), 8+8*int64(binary.BigEndian.Uint32(data[4:])))]
	for at, plain := 0, uint64(0); len(words) >= 8 && at < n; words = words[8:] {
		word := binary.BigEndian.Uint64(words)
		if plain > 0 {
			for i := 0; i < 64 && at < n; i, at = i+1, at+1 {
				bits[at] = word>>i&1 == 1
			}
			plain--
			continue
		}
		for run := (word >> 1 & (1<<32 - 1)) * 64; run > 0 && at < n; run, at = run-1, at+1 {
			bits[at] = word&1 == 1
		}
		plain = word >> 33
	}
	return bits
}

// Tracks reports whether the index has path, or for a folder anything beneath it.
func (x *Index) Tracks(path string, isDir bool) bool {
	if x == nil {
		return false
	}
	i, found := slices.BinarySearch(x.sorted, path)
	if found || i > 0 && strings.HasSuffix(x.sorted[i-1], "/") && strings.HasPrefix(path, x.sorted[i-1]) {
		return true
	}
	if !isDir {
		return false
	}
	i, _ = slices.BinarySearch(x.sorted, path+"/")
	return i < len(x.sorted) && strings.HasPrefix(x.sorted[i], path+"/")
}

// Has reports whether path itself is an entry, as a submodule's folder is.
func (x *Index) Has(path string) bool {
	if x == nil {
		return false
	}
	_, found := slices.BinarySearch(x.sorted, path)
	return found
}

// An Entry is a file in git's index. Its slices are part of the index's bytes.
type Entry struct {
	Name   string
	Stat   []byte // ten big-endian words: ctime and mtime in two each, device, inode, mode, user, group and size
	Object []byte
}

// Entries returns the entries that git compares with files: not those that are unmerged, hidden by a
// sparse checkout or assumed unchanged. An index that is split or cannot be read has none.
func Entries(data []byte) []Entry { return EntriesAt(data, nil) }

// EntriesAt is Entries for some paths, which must be sorted, or for all if paths is nil. It is many times quicker.
func EntriesAt(data []byte, paths []string) []Entry {
	const flagsSpecial = 0xf000
	x := read(data, false, paths)
	if x == nil || x.shared != "" {
		return nil
	}
	entries := make([]Entry, 0, len(x.names))
	for i, name := range x.names {
		entry := data[x.offsets[i]:]
		if binary.BigEndian.Uint16(entry[entryStat+x.hashSize:])&flagsSpecial == 0 {
			entries = append(entries, Entry{name, entry[:entryStat], entry[entryStat : entryStat+x.hashSize]})
		}
	}
	return entries
}

// SameButStat reports whether two indexes differ only in what they remember of each file's inode, times and size.
func SameButStat(a, b []byte) bool {
	entries := Entries(a)
	if len(a) != len(b) || len(entries) == 0 {
		return false
	}
	patched := slices.Clone(a)
	for _, e := range entries {
		at := cap(a) - cap(e.Stat)
		copy(patched[at:at+entryMode], b[at:])
		copy(patched[at+entryMode+4:at+entryStat], b[at+entryMode+4:])
	}
	checksum := len(a) - len(entries[0].Object)
	return bytes.Equal(patched[:checksum], b[:checksum])
}

// Describes reports whether the entry was last compared with a file of this size and modification time.
func (e Entry) Describes(size, mtime int64) bool {
	word := func(i int) uint32 { return binary.BigEndian.Uint32(e.Stat[4*i:]) }
	return word(9) == uint32(size) && int64(word(2))*int64(time.Second)+int64(word(3)) == mtime
}

// SkipsWorktree returns a test for the paths that an index keeps out of the working tree, as in a sparse
// checkout. An index that is split or cannot be read may keep out any.
func SkipsWorktree(data []byte) func(path string) bool {
	x := read(data, false, nil)
	if x == nil || x.shared != "" {
		return func(string) bool { return true }
	}
	skipped := &Index{}
	for i, name := range x.names {
		flags := data[x.offsets[i]+entryStat+x.hashSize:]
		if binary.BigEndian.Uint16(flags)&flagMore != 0 && binary.BigEndian.Uint16(flags[2:])&flagSkip != 0 {
			skipped.names = append(skipped.names, name)
		}
	}
	skipped.sort(nil)
	return func(path string) bool { return skipped.Tracks(path, false) }
}
