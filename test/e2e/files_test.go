package e2e_test

import (
	"bytes"
	"encoding/base64"
	"image"
	"image/png"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

func TestWriteAndRead(t *testing.T) {
	w := shortWorld(t)
	w.Put("a.txt", "host\n")
	c := w.Serve()

	written := c.Call("write", args{"path": "a/b/c.sh", "content": "one\ntwo\nthree", "mode": "0750"})
	assert.Equal(t, "added", written.Operation)
	assert.Contains(t, written.Text, written.Checkpoint)
	page := c.Call("read", args{"path": "a/b/c.sh", "offset": 2, "limit": 1})
	assert.Equal(t, []any{"file", "two\n", "0750", 3}, []any{page.Kind, page.Content, page.Mode, page.NextOffset})
	assert.Contains(t, page.Text, "offset=3")
	assert.Contains(t, c.Call("read", args{"path": "a/b/c.sh", "offset": 9}).Text, "nothing at this offset")

	assert.Equal(t, "modified", c.Call("write", args{"path": "a/b/c.sh", "content": ""}).Operation)
	empty := c.Call("read", args{"path": "a/b/c.sh"})
	assert.Equal(t, "0750", empty.Mode)
	assert.Contains(t, empty.Text, "empty")

	c.Sh("ln -s a.txt link; mkfifo pipe")
	c.Call("write", args{"path": "link", "content": "sandbox\n"})
	for _, path := range []string{"a.txt", "./a.txt", "a/../a.txt", "/workspace/a.txt", w.Path("a.txt")} {
		assert.Equal(t, "sandbox\n", c.Call("read", args{"path": path}).Content)
		assert.Equal(t, "host\n", c.Call("read", args{"path": path, "checkpoint": "project"}).Content)
	}
	assert.Equal(t, "a/\na.txt\nlink -> a.txt\npipe", c.Call("read", args{"path": "."}).Text)
	c.Try("read", args{"path": "pipe"}).Refused(t, "invalid_argument")

	outside := c.Call("write", args{"path": "/tmp/scratch", "content": "x"})
	assert.Empty(t, outside.Checkpoint)
	assert.Contains(t, outside.Text, "outside the workspace")
}

func TestPagesAddUpToTheFile(t *testing.T) {
	w := world(t)
	content := strings.Repeat("a line of 語 in a long file\n", 4000)
	w.Put("long.txt", content)
	c := w.Serve()
	var read strings.Builder
	for offset := 1; offset > 0; {
		page := c.Call("read", args{"path": "long.txt", "offset": offset})
		require.Contains(t, page.Text, page.Content)
		read.WriteString(page.Content)
		offset = page.NextOffset
	}
	assert.Equal(t, content, read.String())
}

func TestBinaryFilesAndImages(t *testing.T) {
	c := world(t).Serve()
	encoded := base64.StdEncoding.EncodeToString(bytes.Repeat([]byte{0, 1, 0xfe, 0xff}, 100))
	c.Call("write", args{"path": "blob", "content": encoded, "encoding": "base64"})
	assert.Equal(t, encoded, c.Call("read", args{"path": "blob", "encoding": "base64"}).Content)
	described := c.Call("read", args{"path": "blob"})
	assert.Equal(t, []any{"binary", "", int64(400)}, []any{described.Kind, described.Content, described.Size})

	var picture bytes.Buffer
	require.NoError(t, png.Encode(&picture, image.NewGray(image.Rect(0, 0, 2, 2))))
	encoded = base64.StdEncoding.EncodeToString(picture.Bytes())
	saved := c.Call("write", args{"path": "dot.png", "content": encoded, "encoding": "base64"}).Checkpoint
	for _, checkpoint := range []any{nil, saved} {
		shown := c.Call("read", args{"path": "dot.png", "checkpoint": checkpoint})
		assert.Equal(t, "image", shown.Kind)
		assert.Equal(t, mcp.NewImageContent(encoded, "image/png"), shown.Raw.Content[1])
	}
}

func TestEdit(t *testing.T) {
	w := shortWorld(t)
	require.NoError(t, os.Chmod(w.Put("run.sh", "\xef\xbb\xbfone\r\ntwo\r\ncaf\xe9 x x\r\n"), 0o755))
	c := w.Serve()
	assert.NotEmpty(t, c.Call("edit", args{"path": "run.sh", "old_text": "one\ntwo", "new_text": "1\n1.5\n2"}).Checkpoint)
	c.Try("edit", args{"path": "run.sh", "old_text": "x", "new_text": "y"}).Refused(t, "conflict")
	c.Try("edit", args{"path": "run.sh", "old_text": "z", "new_text": "y"}).Refused(t, "not_found")
	assert.Equal(t, 2, c.Call("edit", args{"path": "run.sh", "old_text": " x", "new_text": "", "replace_all": true}).Replacements)

	read := c.Call("read", args{"path": "run.sh", "encoding": "base64"})
	assert.Equal(t, base64.StdEncoding.EncodeToString([]byte("\xef\xbb\xbf1\r\n1.5\r\n2\r\ncaf\xe9\r\n")), read.Content)
	assert.Equal(t, "0755", read.Mode)
}

func TestSeveralEditsAreOneStep(t *testing.T) {
	c := shortWorld(t).Serve()
	written := c.Call("write", args{"path": "list", "content": "a\nb\n"}).Checkpoint
	first, second := args{"old_text": "a", "new_text": "c"}, args{"old_text": "c\nb", "new_text": "d"}
	failed := c.Try("edit", args{"path": "list", "edits": []args{first, first}})
	failed.Refused(t, "not_found")
	assert.Contains(t, failed.Text, "edit 2 of 2")
	c.Try("edit", args{"path": "list", "old_text": "a"}).Refused(t, "invalid_argument")
	c.Try("edit", args{"path": "list", "old_text": "a", "new_text": "", "edits": []args{first}}).Refused(t, "invalid_argument")

	assert.Equal(t, 2, c.Call("edit", args{"path": "list", "edits": []args{first, second}}).Replacements)
	assert.Equal(t, "d\n", c.Sh("cat list"))
	assert.Equal(t, c.Call("read", args{"path": "list", "checkpoint": written}).Content, c.Call("read", args{"path": "list", "checkpoint": "previous"}).Content)
}

func TestNumberedPagesAreNeverCut(t *testing.T) {
	c := shortWorld(t).Serve()
	c.Sh("yes x | head -n 50000 > short")
	page := c.Call("read", args{"path": "short", "offset": 10000, "line_numbers": true})
	assert.True(t, strings.HasPrefix(page.Text, "10000\tx\n10001\tx\n"))
	assert.True(t, strings.HasPrefix(page.Content, "x\nx\n"))
	assert.Equal(t, strings.Count(page.Content, "\n"), strings.Count(page.Text, "\tx\n"))
}

func TestSearch(t *testing.T) {
	c := repository(t).Serve()
	c.Sh(`mkdir build src; echo needle > build/x.go; printf 'a\nNeedle\n' > src/y.go; printf 'needle\0' > bin; seq 100000 > many`)
	found := c.Call("search", args{"pattern": "needle", "ignore_case": true})
	assert.Equal(t, []e2e.Match{{Path: "src/y.go", Line: 2, Text: "Needle"}}, found.Matches)
	assert.Equal(t, "src/y.go:2:Needle", found.Text)
	assert.Equal(t, []string{"src/y.go"}, c.Call("search", args{"glob": "**/*.go"}).Paths)
	assert.Len(t, c.Call("search", args{"pattern": "needle", "path": "build"}).Matches, 1)
	absent := c.Call("search", args{"pattern": "absent", "glob": "*.go"})
	assert.Equal(t, []e2e.Match{}, absent.Matches)
	assert.Regexp(t, `^\[no matches in /.*: searched 1 file\b.*\n.*ignored, such as build;`, absent.Text)
	assert.Equal(t, "many:1:1\nmany-2-2\nmany:3:3\nmany-4-4\n--\nmany-8-8\nmany:9:9\nmany-10-10", c.Call("search", args{"pattern": "^[139]$", "context": 1}).Text)

	flood := c.Call("search", args{"pattern": "[0-9]"})
	assert.True(t, flood.Truncated)
	assert.NotContains(t, flood.Text, "cut to fit")
}

func TestPathsStartWhereCommandsDo(t *testing.T) {
	w := repository(t)
	w.Put("app/main.txt", "main\n")
	w.Dir = w.Path("app")
	c := w.Serve()
	want := map[string]string{"main.txt": "modified", "../old.txt": "deleted"}
	assert.Equal(t, want, c.Exec("echo more >> main.txt; rm ../old.txt").Changes())
	assert.Equal(t, "main\n", c.Call("read", args{"path": "main.txt", "checkpoint": "base"}).Content)
	assert.Equal(t, "main.txt", c.Call("search", args{"pattern": "more"}).Matches[0].Path)
	assert.Equal(t, w.Project+"\n", c.Call("exec", args{"command": "pwd", "cwd": ".."}).Stdout)

	diff := c.Call("diff", nil)
	assert.Equal(t, want, diff.Changes())
	assert.Contains(t, diff.Patch, "a/app/main.txt")
	assert.Equal(t, want, c.Call("diff", args{"paths": []string{".."}}).Changes())
	assert.Equal(t, map[string]string{"main.txt": "modified"}, c.Call("apply", args{"paths": []string{"."}}).Changes())
	assert.FileExists(t, w.Path("old.txt"))

	w.Put("old.txt", "edited\n")
	assert.Equal(t, []string{"../old.txt"}, c.Try("apply", nil).Refused(t, "conflict").Conflicts)
}

func TestCopy(t *testing.T) {
	w := world(t)
	w.Put(w.Root+"/in/sub/a.txt", "a\n")
	require.NoError(t, os.Chmod(w.Put(w.Root+"/in/run.sh", "#!/bin/sh\n"), 0o755))
	require.NoError(t, os.Symlink("sub/a.txt", w.Root+"/in/link"))
	w.Run("cp", w.Root+"/in", ":.")
	c := w.Serve()
	assert.Equal(t, "a\n755\n", c.Sh("cat in/link; stat -c %a in/run.sh; chmod 4755 in/run.sh; mkfifo in/pipe"))

	w.Run("cp", ":in", w.Root+"/out")
	assert.Equal(t, "a\n", w.Get(w.Root+"/out/link"))
	assert.Equal(t, "-rwxr-xr-x #!/bin/sh\n", w.Fingerprint(w.Root + "/out")[w.Root+"/out/run.sh"])

	// A link that one copy brought out must not lead the next elsewhere.
	victim := w.Put(w.Root+"/victim/file", "untouched")
	c.Sh("mkdir d; ln -s " + victim + " d/file; ln -s " + w.Root + "/victim d/folder")
	w.Run("cp", ":d", w.Root+"/out")
	c.Sh("rm d/*; echo x > d/file; mkdir d/folder; echo x > d/folder/file")
	assert.Contains(t, w.Try("cp", ":d", w.Root+"/out").Stderr, "in the way")
	assert.Equal(t, "untouched", w.Get(victim))
	assert.Contains(t, w.Try("cp", w.Root+"/absent", ":x").Stderr, "absent")
}

func TestCopyKeepsHoles(t *testing.T) {
	w := world(t)
	w.Run("exec", "--", "sh", "-c", "truncate -s 16M sparse; echo end >> sparse")
	copied := w.Root + "/sparse"
	w.Run("cp", ":sparse", copied)
	w.Run("cp", copied, ":back")
	assert.Equal(t, "1\n", w.Run("exec", "--", "sh", "-c", "cmp sparse back && du -m back | cut -f 1"))
	var st syscall.Stat_t
	require.NoError(t, syscall.Stat(copied, &st))
	assert.Less(t, st.Blocks*512, st.Size/8)
}
