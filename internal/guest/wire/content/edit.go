package content

import (
	"fmt"
	"iter"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// A change puts new text in place of a part of a file's text.
type change struct {
	from, to int
	text     string
}

// Edit makes the replacements in order, and leaves every other byte alone. LF in a replacement matches CRLF,
// and new lines end as those around them do. An old text that has a CR matches exactly.
func (f File) Edit(replacements []wire.Replacement) (File, wire.EditResult, error) {
	var result wire.EditResult
	for i, r := range replacements {
		view := f.Text
		if !strings.Contains(r.Old, "\r") {
			view = strings.ReplaceAll(view, "\r\n", "\n")
		}
		first, err := f.locate(view, r)
		if err == nil {
			f, err = f.change(changesOf(f.Text, view, r))
		}
		if err != nil && len(replacements) > 1 {
			err = fmt.Errorf("edit %d of %d (edits[%d]) failed, so none was made: %w", i+1, len(replacements), i, err)
		}
		if err != nil {
			return File{}, wire.EditResult{}, err
		}
		result.Replacements += strings.Count(view, r.Old)
		if line := lineAt(view, first); i == 0 || line < result.Line {
			result.Line = line
		}
	}
	return f, result, nil
}

// Swap replaces the file's whole text, which must still be old. What the two share at each end keeps its bytes.
func (f File) Swap(old, text string) (File, error) {
	if f.Text != old {
		return File{}, errs.Conflict.Errorf("%s changed while it was edited; try again", f.name)
	}
	prefix, suffix := commonEnds(old, text)
	return f.change(slices.Values([]change{{prefix, len(old) - suffix, text[prefix : len(text)-suffix]}}))
}

// Showing returns a stand-in for the file, which has another text but refuses the same edits. Only its Text is of use.
func (f File) Showing(text string) File {
	f.Text, f.charset.name, f.charset.encoding = text, utf8Name, encoding.Nop
	return f
}

// change makes changes, which are in order, to the file's text and to its bytes.
func (f File) change(changes iter.Seq[change]) (File, error) {
	var edited strings.Builder
	edited.Grow(len(f.Text))
	edited.WriteString(f.charset.mark)
	copied := 0
	for c := range changes {
		edited.WriteString(f.Text[copied:c.from])
		edited.WriteString(c.text)
		copied = c.to
	}
	edited.WriteString(f.Text[copied:])
	want := edited.String()[len(f.charset.mark):]
	if f.charset.name == utf8Name {
		f.Text, f.data = want, edited.String()
		return f, nil
	}

	// Encoding the whole text again could alter other bytes, since some charsets have two codes for one character.
	// A decoder with room for only a part of the text tells which bytes that part came from.
	decoder, rest, room := f.charset.decoder(), f.Bytes(), make([]byte, len(f.Text))
	take := func(length int) (taken []byte) {
		_, size, _ := decoder.Transform(room[:length], rest, true)
		taken, rest = rest[:size], rest[size:]
		return taken
	}
	var data []byte
	copied = 0
	for c := range changes {
		encoded, err := f.encode(c.text)
		if err != nil {
			return File{}, err
		}
		data = append(append(data, take(c.from-copied)...), encoded...)
		take(c.to - c.from)
		copied = c.to
	}
	f.Text, f.data = want, string(append(data, rest...))
	if f.charset.Decode(f.data) != want { // ISO-2022-JP has escapes that decide what the following bytes mean.
		return File{}, errs.InvalidArgument.Errorf("in the charset %s this edit would garble the text beside it, so %s was not changed; use write", f.charset.name, f.name)
	}
	return f, nil
}

// locate finds the first match, and refuses an edit that has none, is ambiguous, or could damage the file.
func (f File) locate(view string, r wire.Replacement) (int, error) {
	const maxListed = 5
	switch {
	case r.Old == "":
		return 0, errs.InvalidArgument.Errorf("old_text is empty; give the text to replace, or use write")
	case !utf8.ValidString(r.Old) || !utf8.ValidString(r.New):
		return 0, errs.InvalidArgument.Errorf("old_text and new_text must be UTF-8, whatever the file's encoding")
	case f.invalid && f.charset.mark == "":
		if err := f.checkPlainASCII(view, r); err != nil {
			return 0, err
		}
	}
	first := strings.Index(view, r.Old)
	if first < 0 {
		return 0, errs.NotFound.Errorf("old_text is not in %s; %s", f.name, missHint(view, r.Old))
	}
	if r.All || !strings.Contains(view[first+1:], r.Old) {
		if len(f.Text)+strings.Count(view, r.Old)*(len(r.New)-len(r.Old)) > 2*wire.MaxEdit {
			return 0, errs.LimitExceeded.Errorf("the edit would make %s larger than %s; use a command", f.name, text.Size(2*wire.MaxEdit))
		}
		return first, nil
	}
	var lines []string
	for at := range occurrences(view, r.Old) {
		lines = append(lines, fmt.Sprint(lineAt(view, at)))
		if len(lines) == maxListed {
			break
		}
	}
	return 0, errs.Conflict.Errorf("old_text is in %s %d times, first on lines %s; give more of the text around it, or set replace_all",
		f.name, max(strings.Count(view, r.Old), len(lines)), strings.Join(lines, ", "))
}

// checkPlainASCII is for a file whose encoding is unknown. ASCII is the same in all that it is likely to have, except
// that in Shift-JIS, GBK and Big5 a character's second byte may look like it.
func (f File) checkPlainASCII(view string, r wire.Replacement) error {
	const leastSecondByte = 0x40
	if !isASCII(r.Old) || !isASCII(r.New) {
		return errs.InvalidArgument.Errorf("%s is not valid %s, so only plain ASCII can be changed in it; %s", f.name, strings.ToUpper(f.charset.name), nameCharset)
	}
	for at := range occurrences(view, r.Old) {
		if at > 0 && view[at-1] >= utf8.RuneSelf && view[at] >= leastSecondByte {
			return errs.InvalidArgument.Errorf("%s is not valid %s, and the match on line %d could start in the middle of a character; %s",
				f.name, strings.ToUpper(f.charset.name), lineAt(view, at), nameCharset)
		}
	}
	return nil
}

// occurrences yields each offset of part in s, including those that overlap.
func occurrences(s, part string) iter.Seq[int] {
	return func(yield func(int) bool) {
		for at := 0; ; at++ {
			next := strings.Index(s[at:], part)
			if next < 0 || !yield(at+next) {
				return
			}
			at += next
		}
	}
}

// missHint says why an old text may not have matched.
func missHint(view, old string) string {
	const remedy = "read the file, and copy the text exactly"
	if squeezed := squeeze(old); squeezed != "" && strings.Contains(squeeze(view), squeezed) {
		return "it is there with other spaces, tabs or line ends; " + remedy
	}
	if afterDigits := strings.TrimLeft(old, "0123456789"); afterDigits != old && strings.HasPrefix(afterDigits, "\t") {
		return "leave out the line numbers that read puts before the text"
	}
	firstLine, _, _ := strings.Cut(strings.TrimSpace(old), "\n")
	if strings.Count(view, firstLine) == 1 {
		return fmt.Sprintf("its first line is on line %d, but what follows differs; %s", lineAt(view, strings.Index(view, firstLine)), remedy)
	}
	return remedy
}

func squeeze(s string) string {
	return strings.NewReplacer(" ", "", "\t", "", "\r", "", "\n", "").Replace(s)
}

func lineAt(view string, offset int) int { return strings.Count(view[:offset], "\n") + 1 }

// changesOf yields a change to text for each match in its view, which is the text as it is matched.
func changesOf(text, view string, r wire.Replacement) iter.Seq[change] {
	joinCRLF := !strings.Contains(r.Old, "\r")
	// Taking the CRs out is then the edit's very purpose.
	literal := !joinCRLF && !strings.Contains(r.New, "\r")
	// Context that stays the same keeps its bytes, even in a file of mixed line ends.
	prefix, suffix := commonEnds(r.Old, r.New)
	middle := r.New[prefix : len(r.New)-suffix]
	middleCRLF := withCRLF(middle, strings.HasSuffix(r.New[:prefix], "\r"))

	return func(yield func(change) bool) {
		at := cursor{text: text, joinCRLF: joinCRLF}
		for end := 0; ; {
			next := strings.Index(view[end:], r.Old)
			if next < 0 {
				return
			}
			end += next + len(r.Old)
			c := change{from: at.advance(end - len(r.Old) + prefix), text: middle}
			if !literal && middle != middleCRLF && (!joinCRLF || at.inCRLFLine()) {
				c.text = middleCRLF
			}
			c.to = at.advance(end - suffix)
			if !yield(c) {
				return
			}
		}
	}
}

func withCRLF(s string, afterCR bool) string {
	converted := strings.ReplaceAll(strings.ReplaceAll(s, "\r\n", "\n"), "\n", "\r\n")
	if afterCR && strings.HasPrefix(s, "\n") {
		return converted[1:]
	}
	return converted
}

// commonEnds measures what two strings share at each end, without splitting a character or a CRLF.
func commonEnds(a, b string) (prefix, suffix int) {
	for prefix < min(len(a), len(b)) && a[prefix] == b[prefix] {
		prefix++
	}
	for prefix > 0 && prefix < len(a) && !utf8.RuneStart(a[prefix]) {
		prefix--
	}
	for suffix < min(len(a), len(b))-prefix && a[len(a)-1-suffix] == b[len(b)-1-suffix] {
		suffix++
	}
	for suffix > 0 && (!utf8.RuneStart(a[len(a)-suffix]) || strings.HasPrefix(b[max(len(b)-suffix-1, 0):], "\r\n")) {
		suffix--
	}
	return prefix, suffix
}

// A cursor walks a text and its view in step.
type cursor struct {
	text     string
	joinCRLF bool // the view has LF for each CRLF

	at, viewAt int
	lineEnd    int // the offset of the LF that inCRLFLine last found
	inLastLine bool
}

// advance moves to an offset in the view, and returns that in the text.
func (c *cursor) advance(viewAt int) int {
	for ; c.viewAt < viewAt; c.viewAt++ {
		if c.joinCRLF && strings.HasPrefix(c.text[c.at:], "\r\n") {
			c.at++
		}
		c.at++
	}
	return c.at
}

// inCRLFLine reports how the present line ends, or for the last line, the one before.
func (c *cursor) inCRLFLine() bool {
	if c.lineEnd <= c.at && !c.inLastLine {
		next := strings.IndexByte(c.text[c.at:], '\n')
		c.lineEnd, c.inLastLine = c.at+next, next < 0
		if c.inLastLine {
			c.lineEnd = strings.LastIndexByte(c.text, '\n')
		}
	}
	return c.lineEnd > 0 && c.text[c.lineEnd-1] == '\r'
}
