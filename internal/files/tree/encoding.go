package tree

import (
	"bytes"
	"encoding/binary"
	"strings"

	"sandbox-mcp/internal/support/errs"
)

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
