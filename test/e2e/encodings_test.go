package e2e_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/htmlindex"

	"sandbox-mcp/test/e2e"
)

func savedAs(t *testing.T, charset, text string) string {
	t.Helper()
	encoding, err := htmlindex.Get(charset)
	require.NoError(t, err)
	saved, err := encoding.NewEncoder().String(text)
	require.NoError(t, err)
	return saved
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	forms := map[string]struct{ charset, mark, word string }{
		"utf-8": {"utf-8", "", "café"}, "marked": {"utf-8", "\ufeff", "café"}, "latin-1": {"windows-1252", "", "“café”"},
		"utf-16le": {"utf-16le", "\ufeff", "😀"}, "utf-16be": {"utf-16be", "\ufeff", "😀"}, "unmarked": {"utf-16le", "", "café"},
		"japanese": {"shift_jis", "", "表示"}, "chinese": {"gbk", "", "设置"},
	}
	w := world(t)
	w.Configure(e2e.OpenPolicy)
	for name, form := range forms {
		w.Put(name, savedAs(t, form.charset, form.mark+"first\r\n"+form.word+"\r\nlast"))
	}
	c := w.Serve()
	for name, form := range forms {
		var charset any
		if form.mark == "" {
			charset = form.charset
		}
		text := c.Call("read", args{"path": name, "charset": charset}).Content
		assert.Equal(t, "first\r\n"+form.word+"\r\nlast", text, name)
		assert.Equal(t, []e2e.Match{{Path: name, Line: 2, Text: form.word}}, c.Call("search", args{"pattern": form.word, "glob": name, "charset": charset}).Matches)
		c.Call("write", args{"path": name, "charset": charset, "content": "new\n" + strings.ReplaceAll(text, "\r", "")})
		c.Call("edit", args{"path": name, "charset": charset, "old_text": "last", "new_text": form.word + "\n"})
		assert.Equal(t, form.word+"\r\n", c.Call("read", args{"path": name, "charset": charset, "checkpoint": "base", "offset": 2, "limit": 1}).Content, name)
	}
	assert.Contains(t, c.Call("read", args{"path": "japanese"}).Text, "charset")
	assert.Contains(t, c.Call("search", args{"pattern": "表示"}).Text, "charset")
	c.Try("write", args{"path": "japanese", "content": "x"}).Refused(t, "invalid_argument")
	c.Try("write", args{"path": "japanese", "content": "😀", "charset": "shift_jis"}).Refused(t, "invalid_argument")
	c.Try("edit", args{"path": "japanese", "old_text": `\`, "new_text": "/", "replace_all": true}).Refused(t, "invalid_argument")
	readable := w.Run("diff", "--charset", "shift_jis", "japanese", "utf-16be")
	assert.Contains(t, readable, "+表示")
	assert.Contains(t, readable, "+😀")
	assert.Contains(t, w.Run("diff", "--color=always", "latin-1"), `+\x93caf\xe9\x94`)
	assert.Contains(t, w.Run("diff", "latin-1"), "GIT binary patch")
	c.Call("apply", nil)
	for name, form := range forms {
		assert.Equal(t, savedAs(t, form.charset, form.mark+"new\r\nfirst\r\n"+form.word+"\r\n"+form.word+"\r\n"), w.Get(name), name)
	}
}

func TestSecretsInAFileThatIsNotUTF8(t *testing.T) {
	const file = "# 設定\r\nPORT=1\r\nDB_PASSWORD=表示hunter42\r\n"
	w := repository(t)
	w.Put(".gitignore", ".env\n")
	w.Put(".env", savedAs(t, "shift_jis", file))
	c := w.Serve()
	for _, charset := range []string{"", "shift_jis", "windows-1252"} {
		for _, checkpoint := range []string{"", "base"} {
			assert.Contains(t, c.Call("read", args{"path": ".env", "charset": charset, "checkpoint": checkpoint}).Content, "DB_PASSWORD=***\r\n", charset)
		}
		assert.Contains(t, c.Call("search", args{"path": ".env", "charset": charset, "pattern": "PORT", "context": 1}).Text, ".env-3-DB_PASSWORD=***", charset)
	}
	c.Call("edit", args{"path": ".env", "old_text": "1\nDB_PASSWORD=***", "new_text": "2\nDB_PASSWORD=***"})
	c.Try("edit", args{"path": ".env", "old_text": "=***", "new_text": "=*** # 注"}).Refused(t, "invalid_argument")
	c.Call("edit", args{"path": ".env", "charset": "shift_jis", "old_text": "=***", "new_text": "=*** # 注"})
	shown := c.Call("read", args{"path": ".env", "charset": "shift_jis"}).Content
	c.Call("write", args{"path": ".env", "charset": "shift_jis", "content": shown + "名=1\n"})
	c.Call("apply", args{"paths": []string{".env"}})
	assert.Equal(t, savedAs(t, "shift_jis", "# 設定\r\nPORT=2\r\nDB_PASSWORD=表示hunter42 # 注\r\n名=1\r\n"), w.Get(".env"))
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
