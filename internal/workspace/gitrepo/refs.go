package gitrepo

import (
	"cmp"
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

const (
	maxLooseRefs = 100_000
	maxRefSize   = 4096
	maxSymbolic  = 5
	symbolic     = "ref: "
	branches     = "refs/heads/"
	stash        = "refs/stash"
	// detached takes the place of a branch's name where HEAD is on none.
	detached = "HEAD"
	// projectRefs is where a sandbox keeps the project's version of a ref that both sides have moved.
	projectRefs = "refs/project/"
)

// refs maps HEAD and each ref's name to an object's name, or to [symbolic] and another ref's.
type refs map[string]string

func (r *reader) refs(gitDir tree.Entry) refs {
	if r.At(gitDir, tableList).Exists() {
		return r.tableRefs(gitDir)
	}
	all := refs{}
	for line := range strings.Lines(r.text(r.At(gitDir, "packed-refs"))) {
		if object, name, _ := strings.Cut(strings.TrimSpace(line), " "); isObjectName(object) && isRefName(name) {
			all[name] = object
		}
	}
	loose := r.At(gitDir, "refs")
	if loose.Count > maxLooseRefs {
		r.Fail(errs.LimitExceeded.Errorf("a repository has more than %d loose refs; run `git pack-refs --all`", maxLooseRefs))
	}
	note := func(name string, file tree.Entry) {
		if file.Kind == tree.File && file.Size <= maxRefSize && !strings.HasSuffix(name, ".lock") {
			all[name] = strings.TrimSpace(r.text(file))
		}
	}
	r.Diff(tree.Entry{}, loose, func(d tree.Delta) bool {
		note("refs/"+d.Path, d.New)
		return true
	})
	note("HEAD", r.At(gitDir, "HEAD"))
	return all
}

// writeRefs changes the refs of a git folder from old to now. Loose files take precedence over packed ones.
func (w *writer) writeRefs(d *treeedit.Draft, old, now refs) {
	gitDir := d.Done()
	if w.At(gitDir, tableList).Exists() {
		w.addTable(d, old, now)
		return
	}
	deleted := false
	for name := range old {
		if now[name] == "" {
			deleted = true
			d.Set(name, tree.Entry{})
			d.Set("logs/"+name, tree.Entry{})
		}
	}
	if packed := w.At(gitDir, "packed-refs"); deleted && packed.Kind == tree.File {
		d.Set("packed-refs", w.Rewritten(packed, stillPacked(w.text(packed), now)))
	}
	for name, value := range now {
		if value != old[name] && value != "" {
			d.Set(name, w.Rewritten(tree.Entry{MTime: gitDir.MTime}, value+"\n"))
		}
	}
}

func stillPacked(packed string, now refs) string {
	var out strings.Builder
	keep := true
	for line := range strings.Lines(packed) {
		// A line that starts with a caret belongs to the one before.
		_, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		if line[0] != '^' {
			keep = line[0] == '#' || now[name] != ""
		}
		if keep {
			out.WriteString(line)
		}
	}
	return out.String()
}

func isRefName(name string) bool { return strings.HasPrefix(name, "refs/") && tree.ValidPath(name) }

// checkedOut returns the ref that HEAD stands for, or [detached].
func (r refs) checkedOut() string {
	if name, ok := strings.CutPrefix(r["HEAD"], symbolic); ok && isRefName(name) {
		return name
	}
	return detached
}

// at returns the object that a ref leads to, or "".
func (r refs) at(name string) string {
	value := r[name]
	for range maxSymbolic {
		if name, ok := strings.CutPrefix(value, symbolic); ok {
			value = r[name]
		}
	}
	if !isObjectName(value) {
		return ""
	}
	return value
}

// head returns HEAD's commit, or "" before the first.
func (r refs) head() string { return r.at("HEAD") }

// set deletes a ref for the value "".
func (r refs) set(name, value string) {
	r[name] = value
	if value == "" {
		delete(r, name)
	}
}

// objects returns the objects that the refs name, in order.
func (r refs) objects() []string {
	return slices.DeleteFunc(slices.Compact(slices.Sorted(maps.Values(r))), func(value string) bool { return !isObjectName(value) })
}

// remotes returns the commits that the remote-tracking branches name.
func (r refs) remotes() []string {
	remotes := maps.Clone(r)
	maps.DeleteFunc(remotes, func(name, _ string) bool { return !strings.HasPrefix(name, "refs/remotes/") })
	return remotes.objects()
}

// branches returns the names of the branches, in order.
func (r refs) branches() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r)), func(name string) bool {
		return !strings.HasPrefix(name, branches) || !isObjectName(r[name])
	})
}

// inTheWay returns a ref whose name clashes with a new one, because one would be a folder of the other, or "".
func (r refs) inTheWay(name string) (found string) {
	for other := range r {
		if other != name && (tree.Within(other, name) || tree.Within(name, other)) {
			found = min(cmp.Or(found, other), other)
		}
	}
	return found
}

// isMirror reports whether a ref only mirrors one that is kept elsewhere, as a remote-tracking branch does.
func isMirror(name string) bool {
	return strings.HasPrefix(name, "refs/remotes/") || strings.HasPrefix(name, "refs/prefetch/") || strings.HasPrefix(name, projectRefs)
}

// projectRefName returns the name below [projectRefs] for a ref.
func projectRefName(name string) string {
	return projectRefs + strings.TrimPrefix(branchName(name), "refs/")
}

// An unfinishedOperation is an operation of git's that can stop half way, with the file that shows that it has.
type unfinishedOperation struct{ name, file string }

var unfinishedOperations = []unfinishedOperation{
	{"rebase", "rebase-merge"}, {"rebase", "rebase-apply"}, {"merge", "MERGE_HEAD"}, {"cherry-pick", "CHERRY_PICK_HEAD"},
	{"revert", "REVERT_HEAD"}, {"cherry-pick", "sequencer"}, {"bisect", "BISECT_LOG"},
}

// operation names what git is in the middle of in a git folder, or is "".
func (r *reader) operation(gitDir tree.Entry) string {
	for _, op := range unfinishedOperations {
		if r.At(gitDir, op.file).Exists() {
			return op.name
		}
	}
	return ""
}

// ownOperation is operation for the sandbox, but passes over one that came from the project and was not continued.
func (r *reader) ownOperation(base, sandbox tree.Entry) string {
	if slices.ContainsFunc(unfinishedOperations, func(op unfinishedOperation) bool { return !r.sameFiles(r.At(base, op.file), r.At(sandbox, op.file)) }) {
		return r.operation(sandbox)
	}
	return ""
}

// sameFiles reports whether two entries are equal but for times, at any depth.
func (r *reader) sameFiles(a, b tree.Entry) bool {
	same := a.Same(b)
	r.Diff(a, b, func(d tree.Delta) bool {
		same = same && d.Old.Same(d.New)
		return same
	})
	return same
}

// sameContent reports whether two folders have the same content at each of the paths.
func (r *reader) sameContent(a, b tree.Entry, paths ...string) bool {
	for _, path := range paths {
		if x, y := r.At(a, path), r.At(b, path); x.Kind != y.Kind || x.Hash != y.Hash || x.Target != y.Target {
			return false
		}
	}
	return true
}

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
