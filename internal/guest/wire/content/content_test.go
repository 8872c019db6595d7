package content

import (
	"bytes"
	"encoding/base64"
	"io"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv/property"
)

func saved(e encoding, text string) string {
	data, _ := e.encode(nil, text)
	return string(data)
}

func read(t require.TestingT, data string, request wire.ReadRequest) wire.ReadResult {
	result, err := Read(struct{ io.Reader }{strings.NewReader(data)}, wire.FileInfo{Size: int64(len(data))}, request)
	require.NoError(t, err)
	return result
}

func TestReadText(t *testing.T) {
	type request = wire.ReadRequest
	long := strings.Repeat("語", 100_000)
	for name, c := range map[string]struct {
		data     string
		request  request
		content  string
		next     int64
		encoding encoding
		note     string
	}{
		"empty":           {},
		"exact":           {data: "\ufeffa\r\n\x1b[0mb", content: "\ufeffa\r\n\x1b[0mb"},
		"page":            {data: "a\nb\nc\n", request: request{Offset: 2, Limit: 1}, content: "b\n", next: 3},
		"last page":       {data: "a\nb\n", request: request{Offset: 2, Limit: 1}, content: "b\n"},
		"budget":          {data: "aaa\nbbb\n", request: request{MaxBytes: 7}, content: "aaa\n", next: 2},
		"past the end":    {data: "a\nb", request: request{Offset: 9}, note: "only 2 lines"},
		"long line":       {data: "a\n" + long + "\nb", request: request{Offset: 2, MaxBytes: 7}, content: "語語", next: 3, note: "from offset 2"},
		"long last line":  {data: long + "\n", request: request{MaxBytes: 7}, content: "語語", note: "Line 1"},
		"after long line": {data: long + "\nb", request: request{Offset: 2}, content: "b"},
		"latin-1":         {data: "caf\xe9\n", content: "café\n", encoding: latin1},
		"utf-16le":        {data: saved(utf16le, "\ufeffa\r\n語😀"), request: request{Offset: 2}, content: "語😀", encoding: utf16le},
		"utf-16be":        {data: saved(utf16be, "\ufeffé\n"), content: "é\n", encoding: utf16be},
		"unmarked utf-16": {data: saved(utf16le, "plain\n"), content: "plain\n", encoding: utf16le},
		"almost an image": {data: "GIF89a is a format\n", content: "GIF89a is a format\n"},
	} {
		got := read(t, c.data, c.request)
		assert.Equal(t, []any{wire.KindFile, c.content, c.next, string(c.encoding)}, []any{got.Kind, got.Content, got.NextOffset, got.Encoding}, name)
		assert.Contains(t, got.Note, c.note, name)
	}
}

func TestReadOtherKinds(t *testing.T) {
	const png = "\x89PNG\r\n\x1a\n\x00\x00"
	assert.Equal(t, wire.ReadResult{Kind: wire.KindImage, MediaType: "image/png", Image: []byte(png), Size: 10}, read(t, png, wire.ReadRequest{}))
	assert.Equal(t, "image/webp", read(t, "RIFF\x00\x00\x00\x00WEBPVP8", wire.ReadRequest{}).MediaType)
	for _, data := range []string{"a\x00b", "\x00", "\x00\x00\x00\x00\x00\x00\x00\x00", "\xff\xfe\x00\x00\x01\x02", "\x01\x02\x83\x04", png + strings.Repeat("x", wire.MaxImage)} {
		got := read(t, data, wire.ReadRequest{})
		assert.Equal(t, wire.KindBinary, got.Kind, "%.20q", data)
		assert.Empty(t, got.Content)
	}
	_, err := Read(nil, wire.FileInfo{}, wire.ReadRequest{Offset: -1})
	require.ErrorIs(t, err, errs.InvalidArgument)
	assert.Empty(t, read(t, "abc", wire.ReadRequest{Base64: true, Offset: 9}).Content)
}

func TestPagesAddUpToTheFile(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		data := strings.Join(rapid.SliceOf(rapid.StringMatching(`[a語\r ]{0,8}`)).Draw(t, "lines"), "\n")
		request := wire.ReadRequest{Base64: rapid.Bool().Draw(t, "base64"), Limit: rapid.Int64Range(0, 9).Draw(t, "limit"), MaxBytes: 30}
		var whole bytes.Buffer
		for more := true; more; {
			page := read(t, data, request)
			require.LessOrEqual(t, len(page.Content), request.MaxBytes)
			if decoded, _ := base64.StdEncoding.DecodeString(page.Content); request.Base64 {
				page.Content = string(decoded)
			}
			whole.WriteString(page.Content)
			more, request.Offset = page.Truncated, page.NextOffset
		}
		require.Equal(t, data, whole.String())
	})
}

func TestEdit(t *testing.T) {
	for name, c := range map[string]struct{ data, old, new, want string }{
		"mark, CRLF, stray byte": {"\ufeffone\r\ntwo\r\ncaf\xe9\r\n", "one\ntwo", "one\n1.5\n2", "\ufeffone\r\n1.5\r\n2\r\ncaf\xe9\r\n"},
		"new line in one line":   {"a\r\nb\r\n", "a", "a\nx", "a\r\nx\r\nb\r\n"},
		"last line":              {"a\r\nb", "b", "b\nc", "a\r\nb\r\nc"},
		"whole line":             {"a\r\nb\r\nc", "b\n", "", "a\r\nc"},
		"leading newline":        {"a\r\nb", "\nb", "", "a"},
		"mixed ends":             {"a\nb\r\nc\nd", "a\nb\nc\n", "a\nB\nc\n", "a\nB\r\nc\nd"},
		"CRLF given":             {"a\r\nb\r\n", "a\r\nb", "x\r\ny\nz", "x\r\ny\r\nz\r\n"},
		"CRLF in new alone":      {"a\r\nb\r\n", "a\nb", "x\r\nb", "x\r\nb\r\n"},
		"CR taken out":           {"a\r\nb\r\n", "a\r\n", "a\n", "a\nb\r\n"},
		"CR put in":              {"a\nb\n", "a\n", "a\r\n", "a\r\nb\n"},
		"latin-1":                {"caf\xe9 cr\xe8me", "café", "thé", "th\xe9 cr\xe8me"},
		"shared lead byte":       {"é", "é", "è", "è"},
		"ascii becomes utf-8":    {"a", "a", "é", "é"},
		"binary":                 {"\x00\xffab", "a", "cc", "\x00\xffccb"},
		"utf-16":                 {saved(utf16be, "\ufeff😀a\r\nb") + "\xd8\x00!", "a\nb", "語\nc\nb", saved(utf16be, "\ufeff😀語\r\nc\r\nb") + "\xd8\x00!"},
	} {
		got, result, err := Edit([]byte(c.data), wire.EditRequest{Old: c.old, New: c.new})
		require.NoError(t, err, name)
		assert.Equal(t, c.want, string(got), name)
		assert.Equal(t, 1, result.Replacements, name)
	}
}

func TestEditRefusals(t *testing.T) {
	for _, c := range []struct {
		data    string
		request wire.EditRequest
		class   errs.Class
		says    string
	}{
		{"a", wire.EditRequest{}, errs.InvalidArgument, "empty"},
		{"a", wire.EditRequest{Old: "b"}, errs.NotFound, "exactly"},
		{"\tif a", wire.EditRequest{Old: "  if a"}, errs.NotFound, "other spaces"},
		{"x\ny\nx", wire.EditRequest{Old: "x"}, errs.Conflict, "2 times, first on lines 1, 3"},
		{"aaa", wire.EditRequest{Old: "aa"}, errs.Conflict, "2 times"},
		{"caf\xe9", wire.EditRequest{Old: "caf", New: "語"}, errs.InvalidArgument, "Latin-1"},
		{"é", wire.EditRequest{Old: "\xc3"}, errs.InvalidArgument, "UTF-8"},
		{strings.Repeat("x", 1<<16), wire.EditRequest{Old: "x", New: strings.Repeat("y", 1<<16), ReplaceAll: true}, errs.LimitExceeded, "larger"},
	} {
		_, _, err := Edit([]byte(c.data), c.request)
		require.ErrorIs(t, err, c.class)
		require.ErrorContains(t, err, c.says)
	}
}

func TestEditGivesTheSameTextHoweverTheFileIsSaved(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		old, replacement := rapid.StringMatching(`[abéè\n]{1,4}`).Draw(t, "old"), rapid.StringMatching(`[abéè\n]{0,5}`).Draw(t, "new")
		text := "ü-\n-" + rapid.StringMatching(`[abéè\n]{0,20}`).Draw(t, "text") + old
		e := rapid.SampledFrom([]encoding{plain, latin1, utf16le, utf16be}).Draw(t, "encoding")
		lineEnd := rapid.SampledFrom([]string{"\n", "\r\n"}).Draw(t, "line end")
		save := func(text string) string {
			if e.wide() {
				text = byteOrderMark + text
			}
			return saved(e, strings.ReplaceAll(text, "\n", lineEnd))
		}
		got, result, err := Edit([]byte(save(text)), wire.EditRequest{Old: old, New: replacement, ReplaceAll: true})
		require.NoError(t, err)
		require.Equal(t, save(strings.ReplaceAll(text, old, replacement)), string(got))
		require.Equal(t, strings.Count(text, old), result.Replacements)
	})
}

func grep(t require.TestingT, data, pattern string, ignoreCase bool) (matches []wire.Match) {
	g, err := NewGrep(pattern, ignoreCase)
	require.NoError(t, err)
	require.NoError(t, g.Find(strings.NewReader(data), false, func(match wire.Match) bool {
		matches = append(matches, match)
		return true
	}))
	return matches
}

func TestGrep(t *testing.T) {
	const text = "Café\r\nother\r\ncafé"
	for _, data := range []string{text, byteOrderMark + text, saved(latin1, text), saved(utf16le, byteOrderMark+text)} {
		assert.Equal(t, []wire.Match{{Line: 1, Text: "Café"}, {Line: 3, Text: "café"}}, grep(t, data, "^CAFÉ$", true))
	}
	assert.Empty(t, grep(t, "a\x00", "a", false))
	assert.Len(t, grep(t, "x KEY\nx \u212aey\nx ke\n", `\w (key)+`, true), 2)
	assert.Len(t, grep(t, "a\nb\n", `a|b|(zz)*q`, false), 2)

	filler := strings.Repeat("語", maxGrepPiece/2)
	matches := grep(t, filler+"needle"+filler+"needle\nneedle", "needle", false)
	require.Len(t, matches, 2)
	assert.Regexp(t, "^….+needle.+…$", matches[0].Text)
	assert.Less(t, len(matches[0].Text), 2*maxMatchText)
	assert.Equal(t, 2, matches[1].Line)

	_, err := NewGrep("(", false)
	require.ErrorIs(t, err, errs.InvalidArgument)
}

func FuzzContent(f *testing.F) {
	f.Add("\xff\xfea\x00\r\x00\n\x00\x00\xd8", "a\n", "\r\n")
	f.Add("a\r\r\n\xe9", "\r\n", "é\n")
	f.Fuzz(func(t *testing.T, data, old, replacement string) {
		require.True(t, utf8.ValidString(read(t, data, wire.ReadRequest{MaxBytes: 9}).Content))
		_, _, _ = Edit([]byte(data), wire.EditRequest{Old: old, New: replacement, ReplaceAll: true})
		if same, _, err := Edit([]byte(data), wire.EditRequest{Old: old, New: old, ReplaceAll: true}); err == nil {
			require.Equal(t, data, string(same))
		}
	})
}
