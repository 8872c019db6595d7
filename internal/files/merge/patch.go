package merge

import (
	"bufio"
	"bytes"
	"compress/zlib"
	"context"
	"crypto/sha1"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	unicodetext "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"sandbox-mcp/internal/files/tree"
)

const (
	contextLines = 3
	// maxBinaryPatch bounds the new content that a binary patch carries.
	maxBinaryPatch = 16 << 20
)

// A Style says whom a patch is for.
type Style int

const (
	// Exact is a patch that git apply takes. It is valid UTF-8: other text goes as a binary patch.
	Exact Style = iota
	// Readable is for a person. It has UTF-16 converted and other text as it is, and only names a binary file.
	Readable
)

// WritePatch writes the changes to files and links among deltas as a patch. Git knows no mode but
// "executable", so other changes of mode do not show. Each of the renames stands for two of the deltas.
//
// A binary file over 16 MiB is only said to differ, which git refuses to apply, and its path is returned.
func WritePatch(ctx context.Context, w io.Writer, style Style, objects tree.Objects, deltas []tree.Delta, renames ...Rename) (omitted []string, err error) {
	_, omitted, err = WritePatchPart(ctx, w, style, objects, deltas, renames, Part{})
	return omitted, err
}

// A Part selects some whole files of a patch. The zero value selects all.
type Part struct {
	From   int         // the index of the first delta
	Enough func() bool // if not nil, it is asked before each file, when all before that is written
}

// WritePatchPart is [WritePatch] for a part. It also returns where the next part starts, or len(deltas).
func WritePatchPart(ctx context.Context, w io.Writer, style Style, objects tree.Objects, deltas []tree.Delta, renames []Rename, part Part) (next int, omitted []string, err error) {
	p := patch{ctx: ctx, style: style, objects: objects, out: bufio.NewWriter(w)}
	renamed := make(map[string]Rename, 2*len(renames))
	for _, r := range renames {
		renamed[r.From], renamed[r.To] = r, r
	}
	// Git refuses to write beneath a link that the patch renames, though not beneath one that it deletes.
	for _, d := range deltas {
		if r, ok := renamed[d.Path]; ok && d.Old.Kind == tree.Link && d.New.Kind == tree.Dir {
			delete(renamed, r.From)
			delete(renamed, r.To)
		}
	}
	for next = part.From; next < len(deltas) && (part.Enough == nil || !part.Enough()); next++ {
		d := deltas[next]
		r, isRenamed := renamed[d.Path]
		if d.Operation() == "" || isRenamed && d.Path == r.From {
			continue
		}
		from, to := leafOnly(d.Old), leafOnly(d.New)
		switch {
		case isRenamed:
			err = p.rename(r)
		case from.Exists() && to.Exists() && from.Kind != to.Kind:
			err = errors.Join(p.file(d.Path, from, tree.Entry{}), p.file(d.Path, tree.Entry{}, to))
		default:
			err = p.file(d.Path, from, to)
		}
		if err = errors.Join(err, p.out.Flush(), ctx.Err()); err != nil {
			return 0, nil, err
		}
	}
	return next, p.omitted, nil
}

// A Stat sums up the change to one file or link.
type Stat struct {
	Added, Deleted int  // lines
	Binary         bool // or too large to compare by line
}

// Count compares the two sides of a delta by line.
func Count(ctx context.Context, objects tree.Objects, d tree.Delta) (Stat, error) {
	from, to := leafOnly(d.Old), leafOnly(d.New)
	if sameContent(from, to) {
		return Stat{}, nil
	}
	release, err := takeMemory(ctx, from, to)
	if err != nil {
		return Stat{}, err
	}
	defer release()
	contents, _, err := readableTexts(ctx, objects, from, to)
	if contents == nil {
		return Stat{Binary: true}, err
	}
	var stat Stat
	texts := cut(contents...)
	for _, h := range newDiffer().diff(texts[0].ids, texts[1].ids) {
		stat.Added, stat.Deleted = stat.Added+h.new.len(), stat.Deleted+h.old.len()
	}
	return stat, nil
}

func leafOnly(e tree.Entry) tree.Entry {
	if !e.IsLeaf() {
		return tree.Entry{}
	}
	return e
}

func sameContent(a, b tree.Entry) bool {
	a.Mode = b.Mode
	return a.Same(b)
}

// open streams what git takes for an entry's content: a link's is its target.
func open(ctx context.Context, objects tree.Objects, e tree.Entry) (io.ReadCloser, error) {
	if e.Kind == tree.File {
		return objects.OpenBlob(ctx, e.Hash)
	}
	return io.NopCloser(strings.NewReader(e.Target)), nil
}

type patch struct {
	ctx     context.Context
	style   Style
	objects tree.Objects
	out     *bufio.Writer
	omitted []string
}

func (p *patch) file(path string, from, to tree.Entry) error {
	oldMode, newMode := gitMode(from), gitMode(to)
	if sameContent(from, to) && oldMode == newMode {
		return nil
	}
	oldName, newName := quote("a/"+path), quote("b/"+path)
	fmt.Fprintf(p.out, "diff --git %s %s\n", oldName, newName)
	switch {
	case !from.Exists():
		oldName = "/dev/null"
		fmt.Fprintf(p.out, "new file mode %s\n", newMode)
	case !to.Exists():
		newName = "/dev/null"
		fmt.Fprintf(p.out, "deleted file mode %s\n", oldMode)
	case oldMode != newMode:
		fmt.Fprintf(p.out, "old mode %s\nnew mode %s\n", oldMode, newMode)
	}
	return p.content(path, oldName, newName, from, to)
}

func (p *patch) rename(r Rename) error {
	oldName, newName := quote("a/"+r.From), quote("b/"+r.To)
	fmt.Fprintf(p.out, "diff --git %s %s\n", oldName, newName)
	if gitMode(r.Old) != gitMode(r.New) {
		fmt.Fprintf(p.out, "old mode %s\nnew mode %s\n", gitMode(r.Old), gitMode(r.New))
	}
	fmt.Fprintf(p.out, "similarity index %d%%\nrename from %s\nrename to %s\n", r.Similarity, quote(r.From), quote(r.To))
	return p.content(r.To, oldName, newName, r.Old, r.New)
}

// content writes what follows a file's header.
func (p *patch) content(path, oldName, newName string, from, to tree.Entry) error {
	if sameContent(from, to) {
		return nil
	}
	release, err := takeMemory(p.ctx, from, to)
	if err != nil {
		return err
	}
	defer release()
	if p.style == Readable {
		return p.readable(oldName, newName, from, to)
	}
	contents, err := readTexts(p.ctx, p.objects, from, to)
	if err != nil {
		return err
	}
	readable := contents != nil && isPrintable(contents[0]) && isPrintable(contents[1])
	if !readable && to.Size > maxBinaryPatch {
		p.omitted = append(p.omitted, path)
		fmt.Fprintf(p.out, "Binary files %s and %s differ\n", oldName, newName)
		return nil
	}
	if err := p.index(from, to, contents, readable); err != nil {
		return err
	}
	if !readable {
		return p.binary(to)
	}
	p.changedLines(oldName, newName, contents)
	return nil
}

func (p *patch) changedLines(oldName, newName string, contents [][]byte) {
	if !bytes.Equal(contents[0], contents[1]) {
		fmt.Fprintf(p.out, "--- %s\n+++ %s\n", endName(oldName), endName(newName))
		p.hunks(cut(contents...), contextLines)
	}
}

// readable is [patch.content] in the style [Readable].
func (p *patch) readable(oldName, newName string, from, to tree.Entry) error {
	contents, remark, err := readableTexts(p.ctx, p.objects, from, to)
	if err == nil {
		err = p.index(from, to, nil, true)
	}
	switch {
	case err != nil:
	case contents == nil:
		fmt.Fprintf(p.out, "Binary files %s and %s differ\n", oldName, newName)
	default:
		fmt.Fprint(p.out, remark)
		p.changedLines(oldName, newName, contents)
	}
	return err
}

// readableTexts is [readTexts] for a person: it also takes UTF-16 with a byte-order mark, and converts it. If that
// hides a change of encoding, remark is a line that tells it.
func readableTexts(ctx context.Context, objects tree.Objects, from, to tree.Entry) (texts [][]byte, remark string, _ error) {
	var converted []string
	texts, err := readConverted(ctx, objects, func(data []byte) []byte {
		// A script that only starts like UTF-16 must show as a shell reads it.
		if IsText(data) {
			converted = append(converted, "8-bit text")
			return data
		}
		name := "UTF-16LE"
		if bytes.HasPrefix(data, []byte("\xfe\xff")) {
			name = "UTF-16BE"
		}
		converted = append(converted, name)
		// Without a mark it stays binary. So it does if a part cannot be decoded, since a change there would not show.
		if decoded, _, _ := transform.Bytes(unicodetext.BOMOverride(transform.Nop), data); !bytes.Contains(decoded, []byte("\ufffd")) {
			return decoded
		}
		return data
	}, from, to)
	if texts != nil && from.Exists() && to.Exists() && converted[0] != converted[1] {
		remark = fmt.Sprintf("\\ Converted from %s to %s\n", converted[0], converted[1])
	}
	return texts, remark, err
}

func isPrintable(data []byte) bool { return utf8.Valid(data) && bytes.IndexByte(data, 0) < 0 }

func gitMode(e tree.Entry) string {
	switch {
	case e.Kind == tree.Link:
		return "120000"
	case !e.Exists():
		return ""
	case e.Mode&0o100 != 0:
		return "100755"
	default:
		return "100644"
	}
}

// endName adds the tab that tells patch programs where a name with spaces ends.
func endName(name string) string {
	if strings.Contains(name, " ") {
		return name + "\t"
	}
	return name
}

// quote writes a name in C style if it has anything that a header line cannot show as it is.
func quote(name string) string {
	if !strings.ContainsFunc(name, func(r rune) bool { return r == '"' || r == '\\' || r == utf8.RuneError || !unicode.IsPrint(r) }) {
		return name
	}
	quoted := []byte{'"'}
	for _, c := range []byte(name) {
		if i := strings.IndexByte("\"\\\t\n\r", c); i >= 0 {
			quoted = append(quoted, '\\', `"\tnr`[i])
		} else if c < ' ' || c > '~' {
			quoted = fmt.Appendf(quoted, `\%03o`, c)
		} else {
			quoted = append(quoted, c)
		}
	}
	return string(append(quoted, '"'))
}

// hunks writes the changes between two texts, with up to around unchanged lines on each side.
func (p *patch) hunks(texts []text, around int) {
	from, to := texts[0], texts[1]
	for hunks := newDiffer().diff(from.ids, to.ids); len(hunks) > 0; {
		n := 1
		for n < len(hunks) && hunks[n].old.from-hunks[n-1].old.to <= 2*around {
			n++
		}
		first, last := hunks[0], hunks[n-1]
		lead, trail := min(around, first.old.from), min(around, len(from.ids)-last.old.to)
		fmt.Fprintf(p.out, "@@ -%s +%s @@\n",
			lineRange(span{first.old.from - lead, last.old.to + trail}), lineRange(span{first.new.from - lead, last.new.to + trail}))
		done := first.old.from - lead
		for _, h := range hunks[:n] {
			p.lines(' ', from, span{done, h.old.from})
			p.lines('-', from, h.old)
			p.lines('+', to, h.new)
			done = h.old.to
		}
		p.lines(' ', from, span{done, done + trail})
		hunks = hunks[n:]
	}
}

func lineRange(s span) string {
	switch s.len() {
	case 0:
		return fmt.Sprintf("%d,0", s.from)
	case 1:
		return fmt.Sprint(s.to)
	default:
		return fmt.Sprintf("%d,%d", s.from+1, s.len())
	}
}

func (p *patch) lines(sign byte, t text, s span) {
	for line := range bytes.Lines(t.bytes(s)) {
		_ = p.out.WriteByte(sign) // Flush reports a failure.
		_, _ = p.out.Write(line)
		if line[len(line)-1] != '\n' {
			fmt.Fprint(p.out, "\n\\ No newline at end of file\n")
		}
	}
}

// Unified returns the changes to one text as a unified diff that shows no unchanged line.
func Unified(name, before, after string) string {
	var out strings.Builder
	p := patch{out: bufio.NewWriter(&out)}
	fmt.Fprintf(p.out, "--- %s\n+++ %[1]s\n", name)
	p.hunks(cut([]byte(before), []byte(after)), 0)
	_ = p.out.Flush() // A builder cannot fail.
	return out.String()
}

const (
	shortName = 7
	// A line of a binary patch starts with the letter whose place here is the number of its bytes.
	lengthLetters = " ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
	base85Digits  = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
)

// index writes the names of both versions. Git needs them whole to apply a binary patch.
// Contents has both versions, or is nil if they must be read.
func (p *patch) index(from, to tree.Entry, contents [][]byte, short bool) error {
	if contents == nil {
		contents = [][]byte{nil, nil}
	}
	oldName, errOld := p.objectName(from, contents[0])
	newName, errNew := p.objectName(to, contents[1])
	if err := errors.Join(errOld, errNew); err != nil {
		return err
	}
	if short {
		oldName, newName = oldName[:shortName], newName[:shortName]
	}
	mode := ""
	if gitMode(from) == gitMode(to) {
		mode = " " + gitMode(to)
	}
	fmt.Fprintf(p.out, "index %s..%s%s\n", oldName, newName, mode)
	return nil
}

func (p *patch) objectName(e tree.Entry, content []byte) (_ string, err error) {
	if !e.Exists() {
		return hex.EncodeToString(make([]byte, sha1.Size)), nil
	}
	sum := sha1.New()
	fmt.Fprintf(sum, "blob %d\x00", contentSize(e))
	if content != nil {
		sum.Write(content)
	} else {
		err = p.copy(sum, e)
	}
	return hex.EncodeToString(sum.Sum(nil)), err
}

func contentSize(e tree.Entry) int64 {
	if e.Kind == tree.File {
		return e.Size
	}
	return int64(len(e.Target))
}

func (p *patch) copy(w io.Writer, e tree.Entry) error {
	content, err := open(p.ctx, p.objects, e)
	if err != nil {
		return err
	}
	defer content.Close()
	_, err = io.Copy(w, content)
	return err
}

// binary writes the new content whole, deflated and in base 85.
func (p *patch) binary(to tree.Entry) error {
	var packed bytes.Buffer
	deflate := zlib.NewWriter(&packed)
	if err := errors.Join(p.copy(deflate, to), deflate.Close()); err != nil {
		return err
	}
	fmt.Fprintf(p.out, "GIT binary patch\nliteral %d\n", contentSize(to))
	var line []byte
	for chunk := range slices.Chunk(packed.Bytes(), len(lengthLetters)-1) {
		line = append(line[:0], lengthLetters[len(chunk)])
		for group := range slices.Chunk(chunk, 4) {
			line = appendBase85(line, group)
		}
		fmt.Fprintf(p.out, "%s\n", line)
	}
	fmt.Fprintln(p.out)
	return nil
}

func appendBase85(out, group []byte) []byte {
	var (
		padded [4]byte
		digits [5]byte
	)
	copy(padded[:], group)
	for i, value := len(digits)-1, binary.BigEndian.Uint32(padded[:]); i >= 0; i, value = i-1, value/85 {
		digits[i] = base85Digits[value%85]
	}
	return append(out, digits[:]...)
}
