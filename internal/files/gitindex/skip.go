package gitindex

import (
	"bytes"
	"crypto/sha1" //nolint:gosec // Git's checksum.
	"crypto/sha256"
	"encoding/binary"
	"slices"
)

const (
	flagStage     = 0x3000
	flagSkip      = 0x4000 // in the second word of flags
	modeSubmodule = 0o160000
)

// WithSkipWorktree returns an index with the skip-worktree bit set on the selected entries, so that git does not miss
// their files. It returns nil if that changes nothing, and for an index that is split, damaged or cannot be read.
func WithSkipWorktree(data []byte, selects func(path string, isDir bool) bool) []byte {
	x := read(data, false, nil)
	if x == nil || x.shared != "" {
		return nil
	}
	version, flagsAt := binary.BigEndian.Uint32(data[4:]), entryStat+x.hashSize
	body, stored := data[:len(data)-x.hashSize], data[len(data)-x.hashSize:]
	out := append(make([]byte, 0, len(data)), data[:indexHeader]...)
	binary.BigEndian.PutUint32(out[4:], max(version, 3)) // Version 2 has no second word of flags.
	rest, changed := body[indexHeader:], false
	var name []byte
	for _, path := range x.names {
		entry := rest
		name, rest, _ = readEntry(rest, flagsAt, version, name)
		entry = entry[:len(entry)-len(rest)]
		if selects(path, binary.BigEndian.Uint32(entry[entryMode:]) == modeSubmodule) {
			skipping := skippingEntry(entry, flagsAt, version, path)
			entry, changed = skipping, changed || !bytes.Equal(skipping, entry)
		}
		out = append(out, entry...)
	}
	// With index.skipHash the checksum is zero.
	if !changed || len(bytes.Trim(stored, "\x00")) > 0 && !bytes.Equal(stored, checksum(body, x.hashSize)) {
		return nil
	}
	for len(rest) > 0 {
		end := 8 + int(binary.BigEndian.Uint32(rest[4:]))
		// These two only speed up reading, and hold offsets that have moved.
		if kind := string(rest[:4]); kind != "EOIE" && kind != "IEOT" {
			out = append(out, rest[:end]...)
		}
		rest = rest[end:]
	}
	return append(out, checksum(out, x.hashSize)...)
}

// skippingEntry returns an entry with the skip-worktree bit, unless it is unmerged.
func skippingEntry(entry []byte, flagsAt int, version uint32, path string) []byte {
	flags, more, name := binary.BigEndian.Uint16(entry[flagsAt:]), uint16(0), entry[flagsAt+2:]
	if flags&flagStage != 0 {
		return entry
	}
	if flags&flagMore != 0 {
		more, name = binary.BigEndian.Uint16(name), name[2:]
	}
	out := binary.BigEndian.AppendUint16(slices.Clone(entry[:flagsAt]), flags|flagMore)
	out = binary.BigEndian.AppendUint16(out, more|flagSkip)
	if version == 4 {
		return append(out, name...)
	}
	out = append(out, path...)
	return append(out, make([]byte, 8-len(out)%8)...)
}

func checksum(body []byte, size int) []byte {
	if size == sha256Size {
		sum := sha256.Sum256(body)
		return sum[:]
	}
	sum := sha1.Sum(body) //nolint:gosec // Git's choice.
	return sum[:]
}
