// Package content reads, searches, edits and replaces the content of files as people save it, with any line
// ends and lines of any length. It opens no file, so a stored one reads as a live one does.
//
// A byte-order mark decides a file's encoding; else the charset that the caller names; else it is UTF-8.
// Nothing is guessed, and no change leaves a file in two encodings. Text from a UTF-8 file keeps its invalid
// bytes, so that the host can mask a secret that has some.
package content

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"io"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/htmlindex"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"sandbox-mcp/internal/support/errs"
)

const (
	// sniffSize is how much of a file decides whether it is binary.
	sniffSize = 8 << 10

	utf8Name      = "utf-8"
	byteOrderMark = "\ufeff"
	undecodable   = "\ufffd"
	nameCharset   = "name its encoding in charset, such as windows-1252, shift_jis or gbk"
)

// A Charset is the way in which a file's text is saved.
type Charset struct {
	name     string
	encoding encoding.Encoding
	mark     string // the bytes of the file's byte-order mark
}

// LookupCharset finds a charset by its name in the WHATWG Encoding Standard. The empty name is UTF-8.
func LookupCharset(name string) (Charset, error) {
	found, err := htmlindex.Get(cmp.Or(name, utf8Name))
	if err != nil || found == encoding.Replacement {
		return Charset{}, errs.InvalidArgument.Errorf("charset %.40q is not known; the usual ones are utf-8, utf-16le, utf-16be, "+
			"windows-1252 (Latin-1), windows-1250, windows-1251, shift_jis (cp932), euc-jp, gbk (cp936), gb18030, big5 and euc-kr (cp949)", name)
	}
	name, err = htmlindex.Name(found)
	if name == utf8Name {
		found = encoding.Nop
	}
	return Charset{name: name, encoding: found}, err
}

// of returns the charset of a file that starts with these bytes.
func (c Charset) of(start []byte) Charset {
	for _, marked := range [...]struct{ mark, name string }{{byteOrderMark, utf8Name}, {"\xff\xfe", "utf-16le"}, {"\xfe\xff", "utf-16be"}} {
		if bytes.HasPrefix(start, []byte(marked.mark)) {
			c, _ = LookupCharset(marked.name)
			c.mark = marked.mark
		}
	}
	return c
}

func (c Charset) decoder() transform.Transformer { return unicode.BOMOverride(c.encoding.NewDecoder()) }

// Decode returns the text that these bytes stand for.
func (c Charset) Decode(data string) string {
	text, _, _ := transform.String(c.decoder(), data) // A decoder replaces what it cannot read.
	return text
}

// reader returns the text of r, which is at the start of a file in this charset.
func (c Charset) reader(r *bufio.Reader) *bufio.Reader {
	if c.name == utf8Name && c.mark == "" {
		return r
	}
	return bufio.NewReaderSize(transform.NewReader(r, c.decoder()), r.Size())
}

// A File is the whole content of a file.
type File struct {
	Text string // without the byte-order mark

	name    string
	data    string
	charset Charset
	invalid bool // some bytes are no text in the charset
}

// Decode returns the file that holds data. Errors call it by name.
func Decode(name string, data []byte, charset Charset) File {
	f := File{name: name, data: string(data), charset: charset.of(data)}
	if f.charset.name == utf8Name {
		f.Text = f.data[len(f.charset.mark):]
		f.invalid = !utf8.ValidString(f.Text)
	} else if f.Text = f.charset.Decode(f.data); strings.Contains(f.Text, undecodable) {
		again, err := f.encode(f.Text)
		f.invalid = err != nil || f.charset.mark+again != f.data
	}
	return f
}

// Bytes returns the file as it is saved.
func (f File) Bytes() []byte { return []byte(f.data) }

// encode returns the bytes for a piece of text, or an error that names a character which the charset lacks.
func (f File) encode(text string) (string, error) {
	encoded, done, err := transform.String(f.charset.encoding.NewEncoder(), text)
	if err != nil {
		lacking, _ := utf8.DecodeRuneInString(text[done:])
		return "", errs.InvalidArgument.Errorf("the charset %s has no %q (%[2]U), so %s was not changed; use another character, or convert the file to UTF-8 first",
			f.charset.name, lacking, f.name)
	}
	return encoded, nil
}

// isText judges a file by its start.
func isText(start []byte) bool {
	odd := 0
	for _, b := range start {
		if b == 0 {
			return false
		}
		if b < ' ' && (b < '\a' || b > '\r') && b != '\x1b' {
			odd++
		}
	}
	return odd*20 <= len(start) || utf8.Valid(start)
}

func isASCII(s string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool { return r >= utf8.RuneSelf })
}

func peek(r *bufio.Reader) ([]byte, error) {
	start, err := r.Peek(sniffSize)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return start, err
}

// readLine appends to buffer up to a line's end, or until it holds at least limit bytes.
// It gives io.EOF only when nothing was left.
func readLine(r *bufio.Reader, buffer []byte, limit int) ([]byte, error) {
	for {
		part, err := r.ReadSlice('\n')
		buffer = append(buffer, part...)
		full := errors.Is(err, bufio.ErrBufferFull)
		if full && len(buffer) < limit {
			continue
		}
		if full || (errors.Is(err, io.EOF) && len(buffer) > 0) {
			err = nil
		}
		return buffer, err
	}
}

func endsLine(data []byte) bool { return bytes.HasSuffix(data, []byte{'\n'}) }
