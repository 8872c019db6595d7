// Package tree describes a folder as content-addressed values, one for each subfolder, so that
// comparing or storing two states costs what differs between them.
//
// A tree that [Decode] accepts has only legal, distinct names, so no path built from trees can climb
// out of its root or lie beneath a file or a link. Trees are shared: never modify one.
package tree

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"slices"
	"strings"

	"sandbox-mcp/internal/support/errs"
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
