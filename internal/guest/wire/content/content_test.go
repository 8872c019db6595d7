package content

import (
	"bytes"
	"encoding/base64"
	"io"
	"slices"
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

const utf16le, utf16be, shiftJIS = "utf-16le", "utf-16be", "shift_jis"

func charsetNamed(name string) Charset {
	charset, _ := LookupCharset(name)
	return charset
}

func saved(charset, text string) string {
	data, _ := charsetNamed(charset).encoding.NewEncoder().String(text)
	return data
}

func edit(data, charset string, edits ...wire.Replacement) (string, wire.EditResult, error) {
	edited, result, err := Decode("file", []byte(data), charsetNamed(charset)).Edit(edits)
	return string(edited.Bytes()), result, err
}

func write(old, charset, text string) (string, error) {
	data, _, err := Write([]byte(old), wire.WriteRequest{Content: []byte(text), Charset: charset})
	return string(data), err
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
		data    string
		request request
		content string
		next    int64
		charset string
		invalid bool
		note    string
	}{
		"empty":             {},
		"exact":             {data: "\ufeffa\r\n\x1b[0mb", content: "a\r\n\x1b[0mb", charset: "utf-8"},
		"page":              {data: "a\nb\nc\n", request: request{Offset: 2, Limit: 1}, content: "b\n", next: 3},
		"last page":         {data: "a\nb\n", request: request{Offset: 2, Limit: 1}, content: "b\n"},
		"budget":            {data: "aaa\nbbb\n", request: request{MaxBytes: 7}, content: "aaa\n", next: 2},
		"past the end":      {data: "a\nb", request: request{Offset: 9}, note: "only 2 lines"},
		"long line":         {data: "a\n" + long + "\nb", request: request{Offset: 2, MaxBytes: 7}, content: "語語", next: 3, note: "from offset 2"},
		"long last line":    {data: long + "\n", request: request{MaxBytes: 7}, content: "語語", note: "Line 1"},
		"after long line":   {data: long + "\nb", request: request{Offset: 2}, content: "b"},
		"not utf-8":         {data: "caf\xe9\n", content: "caf\xe9\n", invalid: true},
		"not utf-8 later":   {data: "a\ncaf\xe9\n", request: request{Limit: 1}, content: "a\n", next: 2, invalid: true},
		"latin-1":           {data: "caf\xe9\n", request: request{Charset: "Latin1"}, content: "café\n", charset: "windows-1252"},
		"wrong charset":     {data: "caf\xe9\n", request: request{Charset: shiftJIS}, content: "caf\ufffd\n", charset: shiftJIS, invalid: true},
		"late page":         {data: saved(shiftJIS, long+"\n表\n示"), request: request{Charset: shiftJIS, Offset: 2, Limit: 1}, content: "表\n", next: 3, charset: shiftJIS},
		"mark over charset": {data: "\ufeffé", request: request{Charset: "gbk"}, content: "é", charset: "utf-8"},
		"room for numbers":  {data: "a\nb\nc\n", request: request{Numbered: true, MaxBytes: 9}, content: "a\nb\n", next: 3},
		"utf-16le":          {data: saved(utf16le, "\ufeffa\r\n語😀"), request: request{Offset: 2}, content: "語😀", charset: utf16le},
		"utf-16be":          {data: saved(utf16be, "\ufeffé\n"), content: "é\n", charset: utf16be},
		"unmarked utf-16":   {data: saved(utf16le, "plain\n"), request: request{Charset: utf16le}, content: "plain\n", charset: utf16le},
		"almost an image":   {data: "GIF89a is a format\n", content: "GIF89a is a format\n"},
	} {
		got := read(t, c.data, c.request)
		assert.Equal(t, []any{wire.KindFile, c.content, c.next, c.charset, c.invalid}, []any{got.Kind, got.Content, got.NextOffset, got.Charset, got.Invalid}, name)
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
		"ascii in unknown text":  {"\x95\x5c=1\ncr\xe8me", "=1", "=2", "\x95\x5c=2\ncr\xe8me"},
		"shared lead byte":       {"é", "é", "è", "è"},
		"ascii becomes utf-8":    {"a", "a", "é", "é"},
		"binary":                 {"\xff\x00ab", "a", "cc", "\xff\x00ccb"},
		"utf-16":                 {saved(utf16be, "\ufeff😀a\r\nb") + "\xd8\x00!", "a\nb", "語\nc\nb", saved(utf16be, "\ufeff😀語\r\nc\r\nb") + "\xd8\x00!"},
	} {
		got, result, err := edit(c.data, "", wire.Replacement{Old: c.old, New: c.new})
		require.NoError(t, err, name)
		assert.Equal(t, c.want, got, name)
		assert.Equal(t, 1, result.Replacements, name)
	}
}

func TestEditRefusals(t *testing.T) {
	for _, c := range []struct {
		data    string
		request wire.Replacement
		class   errs.Class
		says    string
	}{
		{"a", wire.Replacement{}, errs.InvalidArgument, "empty"},
		{"a", wire.Replacement{Old: "b"}, errs.NotFound, "exactly"},
		{"\tif a", wire.Replacement{Old: "  if a"}, errs.NotFound, "other spaces"},
		{"x\ny\nx", wire.Replacement{Old: "x"}, errs.Conflict, "2 times, first on lines 1, 3"},
		{"aaa", wire.Replacement{Old: "aa"}, errs.Conflict, "2 times"},
		{"caf\xe9", wire.Replacement{Old: "caf", New: "語"}, errs.InvalidArgument, "charset"},
		{"caf\xe9", wire.Replacement{Old: "café"}, errs.InvalidArgument, "charset"},
		{"a\\b\n\x95\\", wire.Replacement{Old: `\`, New: "/", All: true}, errs.InvalidArgument, "line 2 could start in the middle of a character; name its encoding in charset"},
		{"a\nb", wire.Replacement{Old: "2\tb"}, errs.NotFound, "line numbers"},
		{"a\nb\nc", wire.Replacement{Old: "b\nd"}, errs.NotFound, "first line is on line 2"},
		{"é", wire.Replacement{Old: "\xc3"}, errs.InvalidArgument, "UTF-8"},
		{strings.Repeat("x", 1<<16), wire.Replacement{Old: "x", New: strings.Repeat("y", 1<<16), All: true}, errs.LimitExceeded, "larger"},
	} {
		_, _, err := edit(c.data, "", c.request)
		require.ErrorIs(t, err, c.class)
		require.ErrorContains(t, err, c.says)
	}
}

func TestEditAndWriteGiveTheSameTextHoweverTheFileIsSaved(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		old, replacement := rapid.StringMatching(`[abéè\n]{1,4}`).Draw(t, "old"), rapid.StringMatching(`[abéè\n]{0,5}`).Draw(t, "new")
		text := "ü-\n-" + rapid.StringMatching(`[abéè\n]{0,20}`).Draw(t, "text") + old
		e := rapid.SampledFrom([]string{"", "latin1", "gbk", "gb18030", "euc-jp", utf16le, utf16be}).Draw(t, "encoding")
		lineEnd := rapid.SampledFrom([]string{"\n", "\r\n"}).Draw(t, "line end")
		save := func(text string) string {
			if e == utf16le {
				text = byteOrderMark + text
			}
			return saved(e, strings.ReplaceAll(text, "\n", lineEnd))
		}
		got, result, err := edit(save(text), e, wire.Replacement{Old: old, New: replacement, All: true})
		require.NoError(t, err)
		require.Equal(t, save(strings.ReplaceAll(text, old, replacement)), got)
		written, err := write(save(text), e, strings.ReplaceAll(text, old, replacement))
		require.NoError(t, err)
		require.Equal(t, got, written)
		require.Equal(t, strings.Count(text, old), result.Replacements)
	})
}

func TestEditInACharset(t *testing.T) {
	const twoCodes = "\xee\xe0\xfb\xfc" // 髙, in both of its codes
	got, _, err := edit("a\\"+twoCodes+"\x95\\\\", shiftJIS, wire.Replacement{Old: `\`, New: "円", All: true})
	require.NoError(t, err)
	assert.Equal(t, "a\x89\x7e"+twoCodes+"\x95\\\x89\x7e", got)

	_, _, err = edit("a", shiftJIS, wire.Replacement{Old: "a", New: "円😀"})
	require.ErrorIs(t, err, errs.InvalidArgument)
	require.ErrorContains(t, err, "shift_jis has no '😀' (U+1F600)")
	for _, wrong := range []string{"utf-8", "euc-jp"} {
		_, _, err = edit("a \x95\\", wrong, wire.Replacement{Old: "a", New: "円"})
		require.ErrorContains(t, err, "only plain ASCII")
	}
	_, _, err = edit(saved("iso-2022-jp", "日本語"), "iso-2022-jp", wire.Replacement{Old: "本", New: "a"})
	require.ErrorContains(t, err, "would garble")
	for _, name := range []string{"klingon", "iso-2022-kr"} {
		_, err = LookupCharset(name)
		require.ErrorIs(t, err, errs.InvalidArgument)
	}
}

func TestSeveralEdits(t *testing.T) {
	edits := []wire.Replacement{{Old: "c", New: "b"}, {Old: "b", New: "x\ny", All: true}}
	got, result, err := edit("a\r\nb\r\nc", "", edits...)
	require.NoError(t, err)
	assert.Equal(t, "a\r\nx\r\ny\r\nx\r\ny", got)
	assert.Equal(t, wire.EditResult{Replacements: 3, Line: 2}, result)

	_, _, err = edit("c", "", append(edits, wire.Replacement{Old: "c"})...)
	require.ErrorIs(t, err, errs.NotFound)
	require.ErrorContains(t, err, "edit 3 of 3")
}

func TestWrite(t *testing.T) {
	for name, c := range map[string]struct{ old, charset, text, want string }{
		"new":               {"", "", "\ufeffa\r\nb\n", "\ufeffa\r\nb\n"},
		"new in a charset":  {"", "gbk", "中\n", "\xd6\xd0\n"},
		"new utf-16":        {"", "UTF-16", "a", "\xff\xfea\x00"},
		"mark and CRLF":     {"\ufeffa\r\n", "gbk", "é\r\nb\n", "\ufeffé\r\nb\r\n"},
		"mark given":        {"\ufeffa", "", "\ufeffb", "\ufeffb"},
		"CR put in":         {"a\n", "", "a\r\n", "a\r\n"},
		"mixed, as read":    {"a\r\nb\nc\r\n", "", "a\r\nx\n", "a\r\nx\n"},
		"mixed, without CR": {"a\r\n\n\r\nb\nc\r\n", "", "x\na\n\n\nb\n", "x\r\na\r\n\n\r\nb\n"},
		"two codes":         {"\xee\xe0\na", shiftJIS, "髙\nb", "\xee\xe0\nb"},
		"converted":         {"caf\xe9", "utf-8", "café", "café"},
		"a true U+FFFD":     {saved(utf16be, "\ufeff\ufffd"), "", "\ufffda", saved(utf16be, "\ufeff\ufffda")},
	} {
		got, err := write(c.old, c.charset, c.text)
		require.NoError(t, err, name)
		assert.Equal(t, c.want, got, name)
	}
	for _, c := range []struct{ old, charset, text string }{{"caf\xe9", "", "tea"}, {"caf\xe9", "utf-8", "caf\ufffd"}, {"", "latin1", "語"}} {
		_, err := write(c.old, c.charset, c.text)
		require.ErrorIs(t, err, errs.InvalidArgument)
		require.ErrorContains(t, err, "charset")
	}
}

func search(t require.TestingT, data string, request wire.SearchRequest) (matches []wire.Match, unreadable bool) {
	g, err := NewGrep(request)
	require.NoError(t, err)
	unreadable, err = g.Find(strings.NewReader(data), false, func(match wire.Match) bool {
		matches = append(matches, match)
		return true
	})
	require.NoError(t, err)
	return matches, unreadable
}

func grep(t require.TestingT, data, pattern string, ignoreCase bool) []wire.Match {
	matches, _ := search(t, data, wire.SearchRequest{Pattern: pattern, IgnoreCase: ignoreCase})
	return matches
}

func TestGrepGivesEachNearLineOnce(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		lines, near := rapid.SliceOf(rapid.SampledFrom([]string{"a", "b", "c", "hit"})).Draw(t, "lines"), rapid.IntRange(0, 3).Draw(t, "context")
		var want []wire.Match
		for i, line := range lines {
			if slices.Contains(lines[max(i-near, 0):min(i+near+1, len(lines))], "hit") {
				want = append(want, wire.Match{Line: i + 1, Text: line, Context: line != "hit"})
			}
		}
		got, _ := search(t, strings.Join(lines, "\r\n"), wire.SearchRequest{Pattern: "hit", Context: near})
		require.Equal(t, want, got)
	})
}

func TestGrep(t *testing.T) {
	const text = "Café\r\nother\r\ncafé"
	for _, data := range []string{text, byteOrderMark + text, saved(utf16le, byteOrderMark+text)} {
		assert.Equal(t, []wire.Match{{Line: 1, Text: "Café"}, {Line: 3, Text: "café"}}, grep(t, data, "^CAFÉ$", true))
	}
	for charset, want := range map[string]int{"": 0, "latin1": 1} {
		matches, unreadable := search(t, saved("latin1", text), wire.SearchRequest{Pattern: "café", Charset: charset})
		assert.Len(t, matches, want)
		assert.Equal(t, want == 0, unreadable)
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

	_, err := NewGrep(wire.SearchRequest{Pattern: "("})
	require.ErrorIs(t, err, errs.InvalidArgument)
}

func FuzzContent(f *testing.F) {
	f.Add("\xff\xfea\x00\r\x00\n\x00\x00\xd8", "a\n", "\r\n")
	f.Add("a\r\r\n\xe9", "\r\n", "é\n")
	f.Fuzz(func(t *testing.T, data, old, replacement string) {
		for _, charset := range []string{"", shiftJIS, "big5"} {
			page := read(t, data, wire.ReadRequest{MaxBytes: 9, Charset: charset})
			require.True(t, page.Invalid || utf8.ValidString(page.Content))
			_, _ = write(data, charset, replacement)
			_, _, _ = edit(data, charset, wire.Replacement{Old: old, New: replacement, All: true})
			if same, _, err := edit(data, charset, wire.Replacement{Old: old, New: old, All: true}); err == nil {
				require.Equal(t, data, same)
			}
		}
	})
}
