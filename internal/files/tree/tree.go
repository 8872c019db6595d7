// Package tree describes a folder as content-addressed values, one for each subfolder, so that
// comparing or storing two states costs what differs between them.
//
// A tree that [Decode] accepts has only legal, distinct names, so no path built from trees can climb
// out of its root or lie beneath a file or a link. Trees are shared: never modify one.
package tree

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/filename"
)

// MaxDepth bounds how deeply folders nest, and with it every recursion over trees.
const MaxDepth = 512

// A Hash is the SHA-256 of a file's content or of an encoded tree.
type Hash [sha256.Size]byte

// Empty is the hash of a folder with nothing in it. No [Source] is asked for it.
var Empty = Sum(Tree(nil).Encode())

// Sum returns the hash of data.
func Sum(data []byte) Hash { return sha256.Sum256(data) }

func (h Hash) String() string { return hex.EncodeToString(h[:]) }

// MarshalText returns the hash in lower-case hex.
func (h Hash) MarshalText() ([]byte, error) { return []byte(h.String()), nil }

// UnmarshalText reads 64 lower-case hex digits.
func (h *Hash) UnmarshalText(text []byte) error {
	raw, err := hex.DecodeString(string(text))
	if err != nil || len(raw) != len(h) || hex.EncodeToString(raw) != string(text) {
		return errs.InvalidArgument.Errorf("%q is not 64 lower-case hex digits", text)
	}
	copy(h[:], raw)
	return nil
}

// A Kind says what an entry is. Pipes, sockets and devices are not recorded.
type Kind uint8

// The kinds. The zero Entry has kind None, and stands for a path that does not exist.
const (
	None Kind = iota
	File
	Dir
	Link
)

// An Entry is one name in a folder.
type Entry struct {
	Name   string // any bytes but NUL and '/'
	Kind   Kind
	Mode   uint32 // permission, setuid, setgid and sticky bits; 0 for a link
	MTime  int64  // nanoseconds since 1970
	Size   int64  // a file's length, or that of all files beneath a folder
	Count  int64  // the entries beneath a folder, at any depth
	Hash   Hash   // of a file's content or a folder's tree
	Target string // of a link
}

// Exists reports whether e stands for anything.
func (e Entry) Exists() bool { return e.Kind != None }

// IsLeaf reports whether e is a file or a link.
func (e Entry) IsLeaf() bool { return e.Kind == File || e.Kind == Link }

// Same reports whether two entries are equal, ignoring their names, their times and the content of a folder.
func (e Entry) Same(other Entry) bool {
	return e.Kind == other.Kind && e.Mode == other.Mode && e.Target == other.Target &&
		(e.Kind != File || e.Hash == other.Hash)
}

// Subtree returns the hash of what lies beneath e, which is [Empty] unless e is a folder.
func (e Entry) Subtree() Hash {
	if e.Kind != Dir {
		return Empty
	}
	return e.Hash
}

// A Tree lists one folder, in byte order of the names.
type Tree []Entry

// Search returns the position of the entry with that name, and whether there is one.
func (t Tree) Search(name string) (int, bool) {
	return slices.BinarySearchFunc(t, name, func(e Entry, name string) int { return strings.Compare(e.Name, name) })
}

// Find returns the entry with that name, or the zero Entry.
func (t Tree) Find(name string) Entry {
	if i, ok := t.Search(name); ok {
		return t[i]
	}
	return Entry{}
}

// Totals returns the Size and Count of an entry for this folder. Zero entries, which a scan leaves in a listing
// until it is complete, do not count.
func (t Tree) Totals() (size, count int64) {
	for i := range t {
		if e := &t[i]; e.Exists() {
			size, count = size+e.Size, count+e.Count+1
		}
	}
	return size, count
}

// A Source gives trees by their hash.
type Source interface {
	Tree(ctx context.Context, hash Hash) (Tree, error)
}

// Objects gives trees and the content of files by their hash. A checkpoint store is one.
type Objects interface {
	Source
	OpenBlob(ctx context.Context, hash Hash) (io.ReadCloser, error)
}

// Load returns a tree from src, or nothing for [Empty].
func Load(ctx context.Context, src Source, hash Hash) (Tree, error) {
	if hash == Empty {
		return nil, nil
	}
	return src.Tree(ctx, hash)
}

// MaxName is the longest name in bytes. Linux allows 255; some file systems count characters instead.
const MaxName = 1024

// ValidName reports whether a folder can hold an entry with this name.
func ValidName(name string) bool {
	return name != "" && name != "." && name != ".." && len(name) <= MaxName && !strings.ContainsAny(name, "/\x00")
}

// ValidPath reports whether path is relative and made only of valid names.
func ValidPath(path string) bool {
	for name := range strings.SplitSeq(path, "/") {
		if !ValidName(name) {
			return false
		}
	}
	return strings.Count(path, "/") < MaxDepth
}

// Join returns the path of name in dir. The root's path is "".
func Join(dir, name string) string {
	if dir == "" {
		return name
	}
	return dir + "/" + name
}

// Split is the reverse of [Join].
func Split(path string) (dir, name string) {
	i := strings.LastIndexByte(path, '/')
	return path[:max(i, 0)], path[i+1:]
}

// Within reports whether path is dir or lies beneath it. Both are clean, and both relative or both absolute.
func Within(path, dir string) bool {
	rest, ok := strings.CutPrefix(path, dir)
	return ok && (dir == "" || dir == "/" || rest == "" || rest[0] == '/')
}

// InGit reports whether any part of path is .git, in any spelling that a file system may take for that.
func InGit(path string) bool {
	for name := range strings.SplitSeq(path, "/") {
		if name != "" && (name[0] == '.' || name[0] >= utf8.RuneSelf) && strings.EqualFold(filename.WithoutIgnored(name), ".git") {
			return true
		}
	}
	return false
}

const (
	formatVersion = 1
	maxTarget     = 4096
	// maxTotal keeps sums of sizes and counts far from overflow.
	maxTotal = 1 << 56
	// MaxEncoded bounds one encoded tree. It holds a million entries with names of everyday length.
	MaxEncoded = 128 << 20
)

// Encode returns the one byte form of t, whose [Sum] is its hash: a version byte, then for each entry
// its kind, name, mode and time, followed by the size and hash of a file, the size, count and hash of a
// folder, or the target of a link. Numbers are varints, and a string follows its length.
func (t Tree) Encode() []byte {
	out := append(make([]byte, 0, 1+len(t)*72), formatVersion)
	for i := range t {
		e := &t[i]
		out = appendString(append(out, byte(e.Kind)), e.Name)
		out = binary.AppendVarint(out, int64(e.Mode))
		out = binary.AppendVarint(out, e.MTime)
		if e.Kind == Link {
			out = appendString(out, e.Target)
			continue
		}
		out = binary.AppendVarint(out, e.Size)
		if e.Kind == Dir {
			out = binary.AppendVarint(out, e.Count)
		}
		out = append(out, e.Hash[:]...)
	}
	return out
}

func appendString(out []byte, s string) []byte {
	return append(binary.AppendVarint(out, int64(len(s))), s...)
}

// Decode reads an encoded tree. Anything that [Tree.Encode] would not write for a valid tree is
// [errs.Corrupt].
func Decode(data []byte) (Tree, error) {
	if len(data) == 0 || len(data) > MaxEncoded || data[0] != formatVersion {
		return nil, errs.Corrupt.Errorf("a folder's listing has an unknown format")
	}
	var (
		t     Tree
		total int64
		d     = decoder{rest: data[1:]}
	)
	const usualEntry = 52 // bytes, with a short name
	t = slices.Grow(t, len(d.rest)/usualEntry)
	for len(d.rest) > 0 {
		e := d.entry()
		total += e.Size + e.Count
		if d.failed || total > maxTotal || !ValidName(e.Name) || len(t) > 0 && t[len(t)-1].Name >= e.Name {
			return nil, errs.Corrupt.Errorf("a folder's listing has a bad entry %q", e.Name)
		}
		t = append(t, e)
	}
	if !bytes.Equal(t.Encode(), data) {
		return nil, errs.Corrupt.Errorf("a folder's listing is not in its canonical form")
	}
	return t, nil
}

type decoder struct {
	rest   []byte
	failed bool
}

func (d *decoder) entry() Entry {
	e := Entry{Kind: Kind(d.rest[0])}
	d.rest = d.rest[1:]
	e.Name = string(d.take(d.natural(MaxName)))
	e.Mode = uint32(d.natural(0o7777))
	e.MTime = d.number()
	switch e.Kind {
	case File, Dir:
		e.Size = d.natural(maxTotal)
		if e.Kind == Dir {
			e.Count = d.natural(maxTotal)
		}
		copy(e.Hash[:], d.take(int64(len(e.Hash))))
	case Link:
		e.Target = string(d.take(d.natural(maxTarget)))
		d.failed = d.failed || e.Target == "" || strings.Contains(e.Target, "\x00")
	default:
		d.failed = true
	}
	return e
}

func (d *decoder) number() int64 {
	value, n := binary.Varint(d.rest)
	if n <= 0 {
		d.failed = true
		return 0
	}
	d.rest = d.rest[n:]
	return value
}

func (d *decoder) natural(most int64) int64 {
	value := d.number()
	if value < 0 || value > most {
		d.failed = true
		return 0
	}
	return value
}

func (d *decoder) take(n int64) []byte {
	if n > int64(len(d.rest)) {
		d.failed = true
		return nil
	}
	taken := d.rest[:n]
	d.rest = d.rest[n:]
	return taken
}
