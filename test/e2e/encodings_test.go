package e2e_test

import (
	"encoding/binary"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"

	"sandbox-mcp/test/e2e"
)

func inUTF16(order binary.AppendByteOrder, mark string) func(string) string {
	return func(text string) string {
		var encoded []byte
		for _, unit := range utf16.Encode([]rune(mark + text)) {
			encoded = order.AppendUint16(encoded, unit)
		}
		return string(encoded)
	}
}

func inLatin1(text string) string {
	var encoded []byte
	for _, r := range text {
		encoded = append(encoded, byte(r))
	}
	return string(encoded)
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	const before, after = "first line\nun café noir\nno last newline", "first line\nun thé vert\nno last newline"
	forms := map[string]func(string) string{
		"utf-8":          func(text string) string { return text },
		"utf-16le":       inUTF16(binary.LittleEndian, "\ufeff"),
		"utf-16be":       inUTF16(binary.BigEndian, "\ufeff"),
		"utf-16-no-mark": inUTF16(binary.LittleEndian, ""),
		"latin-1":        inLatin1,
	}
	w := world(t)
	w.Configure(e2e.OpenPolicy)
	for name, save := range forms {
		w.Put(name, save(before))
	}
	c := w.Serve()
	for name := range forms {
		assert.Equal(t, before, c.Call("read", args{"path": name}).Content, name)
		assert.Equal(t, []e2e.Match{{Path: name, Line: 2, Text: "un café noir"}}, c.Call("search", args{"pattern": "café", "glob": name}).Matches)
		c.Call("edit", args{"path": name, "old_text": "café noir", "new_text": "thé vert"})
	}
	c.Call("apply", nil)
	for name, save := range forms {
		assert.Equal(t, save(after), w.Get(name), name)
	}
}

func TestAVeryLongLine(t *testing.T) {
	w := world(t)
	w.Configure(e2e.OpenPolicy)
	half := strings.Repeat("x", 3<<20)
	w.Put("bundle.js", half+"needle"+half)
	c := w.Serve()
	assert.True(t, c.Call("read", args{"path": "bundle.js"}).Truncated)
	if matches := c.Call("search", args{"pattern": "needle"}).Matches; assert.Len(t, matches, 1) {
		assert.Contains(t, matches[0].Text, "needle")
	}
	c.Call("edit", args{"path": "bundle.js", "old_text": "needle", "new_text": "thread"})
	assert.Equal(t, 1, c.Call("diff", nil).ChangedCount)
	c.Call("apply", nil)
	assert.Equal(t, "thread", strings.Trim(w.Get("bundle.js"), "x"))
}
