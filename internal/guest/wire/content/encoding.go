// Package content reads and edits the content of files as people save it: UTF-8, UTF-16 or Latin-1, with
// any line ends and lines of any length. It opens no file, so a stored one reads as a live one does.
package content

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"unicode/utf16"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
)

// sniffSize is how much of a file decides what it is.
const sniffSize = 8 << 10

const byteOrderMark = "\ufeff"

// An encoding of text. In the first, a byte that is not UTF-8 stands for its Latin-1 character.
type encoding string

const (
	plain   encoding = ""
	latin1  encoding = "latin-1"
	utf16le encoding = "utf-16le"
	utf16be encoding = "utf-16be"
)

func (e encoding) wide() bool { return e == utf16le || e == utf16be }

// sniff judges a file by its start.
func sniff(start []byte) (e encoding, isText bool) {
	start = start[:min(len(start), sniffSize)]
	for _, e := range []encoding{utf16le, utf16be} {
		if e.fits(start) {
			return e, true
		}
	}
	odd := 0
	for _, b := range start {
		if b == 0 {
			return plain, false
		}
		if isControl(rune(b)) {
			odd++
		}
	}
	return plain, odd*20 <= len(start) || utf8.Valid(start)
}

func isControl(r rune) bool { return r < ' ' && (r < '\a' || r > '\r') && r != '\x1b' }

// fits reports whether start looks like UTF-16: it has a byte-order mark, or is mostly ASCII.
func (e encoding) fits(start []byte) bool {
	const leastUnmarked = 4
	units, ascii := len(start)/2, 0
	for i := range units {
		unit := e.unit(start[2*i:])
		if isControl(unit) {
			return false
		}
		if unit < utf8.RuneSelf {
			ascii++
		}
	}
	return (units > 0 && e.unit(start) == '\ufeff') || (units >= leastUnmarked && ascii*4 >= units*3)
}

func (e encoding) unit(data []byte) rune {
	if e == utf16be {
		return rune(binary.BigEndian.Uint16(data))
	}
	return rune(binary.LittleEndian.Uint16(data))
}

// next returns the first character of data, and its width.
func (e encoding) next(data []byte) (rune, int) {
	if !e.wide() {
		if r, width := utf8.DecodeRune(data); width > 1 {
			return r, width
		}
		return rune(data[0]), 1
	}
	if len(data) < 2 {
		return utf8.RuneError, 1
	}
	r := e.unit(data)
	if !utf16.IsSurrogate(r) {
		return r, 2
	}
	if len(data) >= 4 {
		if pair := utf16.DecodeRune(r, e.unit(data[2:])); pair != utf8.RuneError {
			return pair, 4
		}
	}
	return utf8.RuneError, 2
}

func (e encoding) decode(data []byte) string {
	if !e.wide() && utf8.Valid(data) {
		return string(data)
	}
	text := make([]byte, 0, len(data))
	for len(data) > 0 {
		r, width := e.next(data)
		text, data = utf8.AppendRune(text, r), data[width:]
	}
	return string(text)
}

// Text returns all of a file as [Read] and [Edit] see it.
func Text(data []byte) string {
	encoding, _ := sniff(data)
	return encoding.decode(data)
}

// encode reports false if the encoding lacks a character of text.
func (e encoding) encode(to []byte, text string) ([]byte, bool) {
	switch e {
	case plain:
		return append(to, text...), true
	case latin1:
		for _, r := range text {
			if r > 0xff {
				return nil, false
			}
			to = append(to, byte(r))
		}
		return to, true
	}
	var order binary.AppendByteOrder = binary.LittleEndian
	if e == utf16be {
		order = binary.BigEndian
	}
	for _, unit := range utf16.Encode([]rune(text)) {
		to = order.AppendUint16(to, unit)
	}
	return to, true
}

// isLatin1 reports whether data has bytes beyond ASCII, and none of them is UTF-8.
func isLatin1(data []byte) bool {
	beyond := false
	for i, b := range data {
		if b >= utf8.RuneSelf {
			if _, width := utf8.DecodeRune(data[i:]); width > 1 {
				return false
			}
			beyond = true
		}
	}
	return beyond
}

func peek(r *bufio.Reader) ([]byte, error) {
	start, err := r.Peek(sniffSize)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return start, err
}

// narrow turns UTF-16 into UTF-8, without its byte-order mark.
func (e encoding) narrow(r *bufio.Reader) *bufio.Reader {
	if !e.wide() {
		return r
	}
	order := unicode.LittleEndian
	if e == utf16be {
		order = unicode.BigEndian
	}
	return bufio.NewReaderSize(unicode.UTF16(order, unicode.UseBOM).NewDecoder().Reader(r), r.Size())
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
