package gitrepo

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/treeedit"
)

// A repository in the reftable format keeps its refs in a stack of tables, of which the later override the
// earlier. They are read and written here, without their reflogs, because git cannot work on a stored state.
// The format is in git's Documentation/technical/reftable.

const tableList = "reftable/tables.list"

// The kinds of a table's records.
const (
	recordDeleted = iota
	recordObject
	recordPeeled
	recordSymbolic
)

// A table is one file of the stack.
type table []byte

// sizes returns those of the table's header and of an object's name.
func (t table) sizes() (header, name int) {
	const version = 4
	switch {
	case len(t) < 28+68 && (len(t) < 24+68 || t[version] != 1), string(t[:version]) != "REFT":
		return 0, 0
	case t[version] == 1:
		return 24, 20
	case string(t[24:28]) == "s256":
		return 28, 32
	default:
		return 28, 20
	}
}

func uint24(b []byte) int { return int(b[0])<<16 | int(b[1])<<8 | int(b[2]) }

func appendUint24(b []byte, n int) []byte { return append(b, byte(n>>16), byte(n>>8), byte(n)) }

func (r *reader) tables(gitDir tree.Entry) (all []table) {
	for _, name := range strings.Fields(r.text(r.At(gitDir, tableList))) {
		all = append(all, table(r.text(r.At(gitDir, "reftable/"+name))))
	}
	return all
}

func (r *reader) tableRefs(gitDir tree.Entry) refs {
	all := refs{}
	for _, t := range r.tables(gitDir) {
		if !t.readInto(all) {
			r.Fail(errs.Conflict.Errorf("a table of git's refs in .git/reftable is missing or damaged; if git was busy, try again"))
		}
	}
	return all
}

// readInto reports whether the table's blocks of refs are whole.
func (t table) readInto(all refs) bool {
	header, nameSize := t.sizes()
	if header == 0 {
		return false
	}
	const footerRest = 44
	body, blockSize := t[:len(t)-header-footerRest], uint24(t[5:])
	// The first block includes the header.
	for start, skip := 0, header; start+skip+4 <= len(body) && body[start+skip] == 'r'; skip = 0 {
		end := start + uint24(body[start+skip+1:])
		if end > len(body) || end < start+skip+6 {
			return false
		}
		restarts := end - 2 - 3*int(binary.BigEndian.Uint16(body[end-2:]))
		if restarts < start+skip+4 || !readRecords(body[start+skip+4:restarts], nameSize, all) {
			return false
		}
		if next := start + blockSize; end < len(body) && body[end] == 0 && next > end {
			end = next // It is padded.
		}
		start = end
	}
	return true
}

func readRecords(data []byte, nameSize int, all refs) bool {
	whole := true
	take := func(n int) []byte {
		if whole = whole && n <= len(data); !whole {
			return make([]byte, 1)
		}
		taken := data[:n]
		data = data[n:]
		return taken
	}
	number := func() (n int) {
		for {
			b := take(1)[0]
			n |= int(b & 0x7f)
			if b < 0x80 || n > 1<<48 {
				return n
			}
			n = (n + 1) << 7
		}
	}
	for name := ""; len(data) > 0 && whole; {
		kept, word := number(), number()
		if kept > len(name) || kept+word>>3 > maxRefSize || len(all) > 10*maxLooseRefs {
			return false
		}
		name = name[:kept] + string(take(word>>3))
		number() // when it was written
		var value string
		switch word & 7 {
		case recordDeleted:
		case recordObject, recordPeeled:
			value = hex.EncodeToString(take(nameSize))
			take((word&7 - recordObject) * nameSize)
		case recordSymbolic:
			value = symbolic + string(take(number()))
		default:
			return false
		}
		if name == "HEAD" || isRefName(name) {
			all.set(name, value)
		}
	}
	return whole
}

func appendNumber(b []byte, n int) []byte {
	digits := []byte{byte(n & 0x7f)}
	for n >>= 7; n > 0; n >>= 7 {
		n--
		digits = append(digits, 0x80|byte(n&0x7f))
	}
	slices.Reverse(digits)
	return append(b, digits...)
}

// addTable puts a table on the stack that changes the refs from old to now. It has a single block.
func (w *writer) addTable(d *treeedit.Draft, old, now refs) {
	gitDir := d.Done()
	stack := w.tables(gitDir)
	names := slices.Concat(slices.Collect(maps.Keys(old)), slices.Collect(maps.Keys(now)))
	slices.Sort(names)
	names = slices.DeleteFunc(slices.Compact(names), func(name string) bool { return old[name] == now[name] })
	if len(names) == 0 || len(stack) == 0 || w.Err != nil {
		return
	}
	var records []byte
	for _, name := range names {
		kind, value := recordDeleted, []byte(nil)
		if target, ok := strings.CutPrefix(now[name], symbolic); ok {
			kind, value = recordSymbolic, append(appendNumber(nil, len(target)), target...)
		} else if now[name] != "" {
			kind = recordObject
			value, _ = hex.DecodeString(now[name])
		}
		// It shares no prefix with the name before, and has the table's own update number.
		records = appendNumber(append(records, 0), len(name)<<3|kind)
		records = append(append(append(records, name...), 0), value...)
	}

	last := stack[len(stack)-1]
	size, _ := last.sizes()
	length, update := size+4+len(records)+3+2, binary.BigEndian.Uint64(last[16:])+1
	if length >= 1<<24 {
		w.Fail(errs.LimitExceeded.Errorf("too many of git's refs changed at once; make a new sandbox"))
	}
	header := appendUint24(slices.Clone(last[:5]), max(length, uint24(last[5:])))
	header = append(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(header, update), update), last[24:size]...)
	block := append(appendUint24([]byte{'r'}, length), records...)
	block = append(appendUint24(block, size+4), 0, 1) // One restart, at the first record.
	footer := slices.Concat(header, make([]byte, 5*8))
	data := slices.Concat(header, block, binary.BigEndian.AppendUint32(footer, crc32.ChecksumIEEE(footer)))

	name, list := fmt.Sprintf("0x%012x-0x%012[1]x-%08x.ref", update, crc32.ChecksumIEEE(block)), w.At(gitDir, tableList)
	d.Set("reftable/"+name, w.Rewritten(list, string(data)))
	d.Set(tableList, w.Rewritten(list, w.text(list)+name+"\n"))
}
