package ignore

import (
	"bytes"
	"encoding/binary"
	"slices"
	"time"
)

// An IndexEntry is a file in git's index. Its slices are part of the index's bytes.
type IndexEntry struct {
	Name   string
	Stat   []byte // ten big-endian words: ctime and mtime in two each, device, inode, mode, user, group and size
	Object []byte
}

// IndexEntries returns the entries that git compares with files: not those that are unmerged, hidden by a
// sparse checkout or assumed unchanged. An index that is split or cannot be read has none.
func IndexEntries(data []byte) []IndexEntry {
	const flagsSpecial = 0xf000
	x := readIndex(data, false)
	if x == nil || x.shared != "" {
		return nil
	}
	entries := make([]IndexEntry, 0, len(x.names))
	for i, name := range x.names {
		entry := data[x.offsets[i]:]
		if binary.BigEndian.Uint16(entry[entryStat+x.hashSize:])&flagsSpecial == 0 {
			entries = append(entries, IndexEntry{name, entry[:entryStat], entry[entryStat : entryStat+x.hashSize]})
		}
	}
	return entries
}

// SameButStat reports whether two indexes differ only in what they remember of each file's inode, times and size.
func SameButStat(a, b []byte) bool {
	entries := IndexEntries(a)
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
func (e IndexEntry) Describes(size, mtime int64) bool {
	word := func(i int) uint32 { return binary.BigEndian.Uint32(e.Stat[4*i:]) }
	return word(9) == uint32(size) && int64(word(2))*int64(time.Second)+int64(word(3)) == mtime
}

// SkipsWorktree returns a test for the paths that an index keeps out of the working tree, as in a sparse
// checkout. An index that is split or cannot be read may keep out any.
func SkipsWorktree(data []byte) func(path string) bool {
	const flagSkip = 0x4000 // in the second word of flags
	x := readIndex(data, false)
	if x == nil || x.shared != "" {
		return func(string) bool { return true }
	}
	skipped := &index{}
	for i, name := range x.names {
		flags := data[x.offsets[i]+entryStat+x.hashSize:]
		if binary.BigEndian.Uint16(flags)&flagMore != 0 && binary.BigEndian.Uint16(flags[2:])&flagSkip != 0 {
			skipped.names = append(skipped.names, name)
		}
	}
	skipped.sort(false)
	return func(path string) bool { return skipped.tracks(path, false) }
}
