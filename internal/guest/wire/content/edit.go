package content

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// Edit replaces text as [Read] shows it, and leaves every other byte alone. LF in the request matches
// CRLF, and new lines end as those around them do. A request whose old text has a CR matches exactly.
func Edit(data []byte, request wire.EditRequest) ([]byte, wire.EditResult, error) {
	name := request.Path.Name
	if request.Old == "" {
		return nil, wire.EditResult{}, errs.InvalidArgument.Errorf("old_text is empty; give the text to replace, or use write")
	}
	if !utf8.ValidString(request.Old) || !utf8.ValidString(request.New) {
		return nil, wire.EditResult{}, errs.InvalidArgument.Errorf("old_text and new_text must be UTF-8, whatever the file's encoding")
	}
	encoding, isText := sniff(data)
	if isText && encoding == plain && isLatin1(data) {
		encoding = latin1
	}
	e := editor{data: data, encoding: encoding, joinCRLF: !strings.Contains(request.Old, "\r")}
	view := encoding.decode(data)
	if e.joinCRLF {
		view = strings.ReplaceAll(view, "\r\n", "\n")
	}
	first, err := locate(view, request)
	if err != nil {
		return nil, wire.EditResult{}, err
	}
	result := wire.EditResult{Replacements: strings.Count(view, request.Old), Line: lineAt(view, first)}
	if growth := len(request.New) - len(request.Old); len(data)+result.Replacements*growth > 2*wire.MaxEdit {
		return nil, result, errs.LimitExceeded.Errorf("the edit would make %s larger than %s; use a command", name, text.Size(2*wire.MaxEdit))
	}
	edited, ok := e.replace(view, request.Old, request.New)
	if !ok {
		return nil, result, errs.InvalidArgument.Errorf("%s is Latin-1, which lacks a character of new_text; convert the file to UTF-8 first", name)
	}
	return edited, result, nil
}

// locate finds the first match, and refuses an edit that has none or is ambiguous.
func locate(view string, request wire.EditRequest) (int, error) {
	const maxListed = 5
	name, old := request.Path.Name, request.Old
	first := strings.Index(view, old)
	if first < 0 {
		hint := "read the file, and copy the text exactly"
		if squeezed := squeeze(old); squeezed != "" && strings.Contains(squeeze(view), squeezed) {
			hint = "it is there with other spaces, tabs or line ends; " + hint
		}
		return 0, errs.NotFound.Errorf("old_text is not in %s; %s", name, hint)
	}
	if request.ReplaceAll || !strings.Contains(view[first+1:], old) {
		return first, nil
	}
	var lines []string
	for at := 0; len(lines) < maxListed; at++ {
		next := strings.Index(view[at:], old)
		if next < 0 {
			break
		}
		at += next
		lines = append(lines, fmt.Sprint(lineAt(view, at)))
	}
	return 0, errs.Conflict.Errorf("old_text is in %s %d times, first on lines %s; give more of the text around it, or set replace_all",
		name, max(strings.Count(view, old), len(lines)), strings.Join(lines, ", "))
}

func squeeze(s string) string {
	return strings.NewReplacer(" ", "", "\t", "", "\r", "", "\n", "").Replace(s)
}

func lineAt(view string, offset int) int { return strings.Count(view[:offset], "\n") + 1 }

// An editor walks a file's bytes and its view, the text that is matched, in step.
type editor struct {
	data     []byte
	encoding encoding
	joinCRLF bool

	at, viewAt int
	lineEnd    string // the last one passed
	ahead      int    // where lineEndAhead last stopped
}

func (e *editor) replace(view, old, replacement string) ([]byte, bool) {
	// Taking the CRs out is then the edit's very purpose.
	literal := !e.joinCRLF && !strings.Contains(replacement, "\r")
	// Context that stays the same keeps its bytes, even in a file of mixed encodings or line ends.
	prefix, suffix := commonEnds(old, replacement)
	middle := replacement[prefix : len(replacement)-suffix]
	afterCR := strings.HasSuffix(replacement[:prefix], "\r")

	edited := make([]byte, 0, len(e.data)+len(middle))
	copied := 0
	for from := 0; ; {
		next := strings.Index(view[from:], old)
		if next < 0 {
			return append(edited, e.data[copied:]...), true
		}
		from += next + len(old)
		e.advance(from - len(old) + prefix)
		insert := middle
		if !literal && strings.Contains(middle, "\n") && e.lineEndAhead() == "\r\n" {
			insert = withCRLF(middle, afterCR)
		}
		var ok bool
		if edited, ok = e.encoding.encode(append(edited, e.data[copied:e.at]...), insert); !ok {
			return nil, false
		}
		e.advance(from - suffix)
		copied = e.at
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

// crlfAt returns the width of a CRLF at this offset, or zero.
func (e *editor) crlfAt(at int) int {
	if r, width := e.encoding.next(e.data[at:]); r == '\r' && at+width < len(e.data) {
		if next, more := e.encoding.next(e.data[at+width:]); next == '\n' {
			return width + more
		}
	}
	return 0
}

func (e *editor) advance(viewAt int) {
	for e.viewAt < viewAt {
		r, width := e.encoding.next(e.data[e.at:])
		if r == '\n' {
			e.lineEnd = "\n"
		} else if r == '\r' && e.joinCRLF && e.crlfAt(e.at) > 0 {
			e.lineEnd, width = "\r\n", e.crlfAt(e.at)
		}
		e.at, e.viewAt = e.at+width, e.viewAt+utf8.RuneLen(r)
	}
}

// lineEndAhead returns how the present line ends, or for the last line, the one before.
func (e *editor) lineEndAhead() string {
	if !e.joinCRLF {
		return "\r\n"
	}
	for e.ahead = max(e.ahead, e.at); e.ahead < len(e.data); {
		r, width := e.encoding.next(e.data[e.ahead:])
		if r == '\n' {
			return "\n"
		} else if e.crlfAt(e.ahead) > 0 {
			return "\r\n"
		}
		e.ahead += width
	}
	return e.lineEnd
}
