package content

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	bufferSize = 64 << 10
	maxPage    = 4 << 20
	maxSkip    = 2 << 30 // bytes to pass over in looking for a line
	entryCost  = 24      // of an entry in a listing, beside its name
)

func pageSize(request wire.ReadRequest) (int, error) {
	if request.Offset < 0 || request.Limit < 0 {
		return 0, errs.InvalidArgument.Errorf("offset and limit cannot be negative")
	}
	return min(max(cmp.Or(request.MaxBytes, wire.DefaultRead), utf8.UTFMax), maxPage), nil
}

// Read renders a page of the regular file that r reads from its start. It seeks if r can.
func Read(r io.Reader, info wire.FileInfo, request wire.ReadRequest) (wire.ReadResult, error) {
	result := wire.ReadResult{Kind: wire.KindFile, Size: info.Size, Mode: info.Mode}
	budget, err := pageSize(request)
	if err != nil {
		return result, err
	}
	if request.Base64 {
		err = readBytes(r, request, budget, &result)
		return result, err
	}
	charset, err := LookupCharset(request.Charset)
	if err != nil {
		return result, err
	}
	buffered := bufio.NewReaderSize(r, bufferSize)
	start, err := peek(buffered)
	if err != nil {
		return result, err
	}
	mediaType := mediaType(start)
	if strings.HasPrefix(mediaType, "image/") && (!isText(start) || !utf8.Valid(start)) {
		result.Kind, result.MediaType = wire.KindImage, mediaType
		if !request.NoImage {
			err = readImage(buffered, &result)
		}
		return result, err
	}
	charset = charset.of(start)
	lines := charset.reader(buffered)
	if start, err = peek(lines); err != nil {
		return result, err
	}
	if !isText(start) {
		result.Kind, result.MediaType = wire.KindBinary, mediaType
		return result, nil
	}
	if charset.name != utf8Name || charset.mark != "" {
		result.Charset, result.Marked = charset.name, charset.mark != ""
	}
	// The sample may end in the middle of a character.
	sample := text.Head(string(start), sniffSize-utf8.UTFMax)
	err = readLines(lines, request, budget, &result)
	result.Invalid = !utf8.ValidString(sample) || !utf8.ValidString(result.Content) ||
		charset.name != utf8Name && strings.Contains(result.Content, undecodable)
	return result, err
}

// mediaType knows the images that models take, and a few common kinds besides.
func mediaType(start []byte) string {
	for _, kind := range [...]struct{ magic, name string }{
		{"\x89PNG\r\n\x1a\n", "image/png"},
		{"\xff\xd8\xff", "image/jpeg"},
		{"GIF87a", "image/gif"},
		{"GIF89a", "image/gif"},
		{"%PDF-", "application/pdf"},
		{"PK\x03\x04", "application/zip"},
		{"\x1f\x8b", "application/gzip"},
		{"\x7fELF", "application/x-elf"},
		{"\x00asm", "application/wasm"},
		{"SQLite format 3\x00", "application/vnd.sqlite3"},
	} {
		if bytes.HasPrefix(start, []byte(kind.magic)) {
			return kind.name
		}
	}
	if len(start) >= 12 && string(start[:4]) == "RIFF" && string(start[8:12]) == "WEBP" {
		return "image/webp"
	}
	return "application/octet-stream"
}

func readImage(r io.Reader, result *wire.ReadResult) error {
	image, err := io.ReadAll(io.LimitReader(r, wire.MaxImage+1))
	if len(image) > wire.MaxImage {
		result.Kind = wire.KindBinary
		result.Note = "The image is over " + text.Size(wire.MaxImage) + "; make a smaller copy to look at it."
		return nil
	}
	result.Image = image
	return err
}

func readBytes(r io.Reader, request wire.ReadRequest, budget int, result *wire.ReadResult) error {
	var err error
	if seeker, ok := r.(io.Seeker); ok {
		_, err = seeker.Seek(request.Offset, io.SeekStart)
	} else {
		_, err = io.CopyN(io.Discard, r, request.Offset)
	}
	if err != nil && request.Offset < result.Size {
		return err
	} else if err != nil {
		r = strings.NewReader("")
	}
	limit := int64(base64.StdEncoding.DecodedLen(budget))
	limit = min(cmp.Or(request.Limit, limit), limit)
	data, err := io.ReadAll(io.LimitReader(r, limit+1))
	if int64(len(data)) > limit {
		data, result.Truncated, result.NextOffset = data[:limit], true, request.Offset+limit
	}
	result.Content = base64.StdEncoding.EncodeToString(data)
	return err
}

func readLines(r *bufio.Reader, request wire.ReadRequest, budget int, result *wire.ReadResult) error {
	first := max(request.Offset, 1)
	lines, offset, err := skipLines(r, first-1)
	if err != nil {
		return err
	}
	var page strings.Builder
	var raw []byte
	for count := int64(0); ; count++ {
		if raw, err = readLine(r, raw[:0], budget+utf8.UTFMax); errors.Is(err, io.EOF) {
			if count == 0 && first > 1 {
				result.Note = fmt.Sprintf("The file has only %s.", text.Count(int(lines), "line"))
			}
			break
		} else if err != nil {
			return err
		}
		line := string(raw)
		if request.Numbered {
			budget = max(budget-len(fmt.Sprint(first+count, "\t")), utf8.UTFMax)
		}
		if count > 0 && (count == request.Limit || page.Len()+len(line) > budget) {
			result.Truncated, result.NextOffset = true, first+count
			break
		}
		shown := text.Head(line, budget)
		page.WriteString(shown)
		if len(shown) < len(line) {
			cutLine(r, first, offset, endsLine(raw), result)
			break
		}
	}
	result.Content = page.String()
	return nil
}

// cutLine notes that the page's only line did not fit.
func cutLine(r *bufio.Reader, number, offset int64, consumed bool, result *wire.ReadResult) {
	result.Truncated = true
	result.Note = fmt.Sprintf("Line %d is too long, and only its start is shown. Search it, or read it with encoding base64", number)
	if result.Charset == "" {
		result.Note += fmt.Sprintf(" from offset %d", offset)
	}
	result.Note += "."
	if !consumed {
		if _, _, err := skipLines(r, 1); err != nil {
			return
		}
	}
	if _, err := r.Peek(1); err == nil {
		result.NextOffset = number + 1
	}
}

// skipLines passes over n lines, or all if there are fewer.
func skipLines(r *bufio.Reader, n int64) (lines, size int64, err error) {
	for midLine := false; lines < n; {
		part, err := r.ReadSlice('\n')
		size += int64(len(part))
		switch {
		case size > maxSkip:
			return 0, 0, errs.LimitExceeded.Errorf("that line lies beyond the first %s; use encoding base64, whose offset counts bytes", text.Size(maxSkip))
		case err == nil:
			lines, midLine = lines+1, false
		case errors.Is(err, bufio.ErrBufferFull):
			midLine = true
		case !errors.Is(err, io.EOF):
			return 0, 0, err
		case midLine || len(part) > 0:
			return lines + 1, size, nil
		default:
			return lines, size, nil
		}
	}
	return lines, size, nil
}

// List renders a page of the folder info, whose entries are sorted by name.
func List(entries []wire.FileInfo, info wire.FileInfo, request wire.ReadRequest) (wire.ReadResult, error) {
	result := wire.ReadResult{Kind: wire.KindDirectory, Size: info.Size, Mode: info.Mode}
	budget, err := pageSize(request)
	if err != nil {
		return result, err
	}
	first := max(request.Offset, 1)
	for i, entry := range entries[min(first-1, int64(len(entries))):] {
		budget -= len(entry.Name) + len(entry.Target) + entryCost
		if i > 0 && (int64(i) == request.Limit || budget < 0 || i == wire.MaxElements) {
			result.Truncated, result.NextOffset = true, first+int64(i)
			break
		}
		result.Entries = append(result.Entries, entry)
	}
	return result, nil
}
