package review_test

import (
	"bytes"
	"fmt"
	"image"
	"image/png"
	"net/http"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// numbered returns lines that each hold their number.
func numbered(format string, n int) string {
	var lines strings.Builder
	for i := range n {
		fmt.Fprintf(&lines, format+"\n", i+1)
	}
	return lines.String()
}

func picture(t *testing.T, width, height int) string {
	var file bytes.Buffer
	require.NoError(t, png.Encode(&file, image.NewGray(image.Rect(0, 0, width, height))))
	return file.String()
}

// filterFor goes to a file by way of the filter, and leaves the filter on.
func (b *browser) filterFor(path string) {
	b.t.Helper()
	b.press("/")
	b.eval("document.activeElement.select()")
	b.press(path, kb.Enter)
}

func TestReadingADiffInABrowser(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s := newSite(t, policy)
	s.Put("src/code.go", numbered(`var name%d = "old text"`, 300))
	s.Put("src/dos.txt", "one\r\ntwo\r\nthree\r\n")
	s.Put("src/mixed.txt", "one\ntwo\nthree\n")
	s.Put("src/old.txt", numbered("line %d", 20))
	s.Put("z.png", picture(t, 30, 20))
	s.Put("next.png", picture(t, 50, 40))
	b := visit(t, s)
	b.see("#summary", "no sandbox yet")
	s.sh(`rm a.txt; cp next.png z.png; cd src; sed -i '50s/old/new/; 150s/old/new/; 250s/old/new/' code.go
		sed -i s/two/2/ dos.txt; sed -i 's/two/2\r/' mixed.txt; mv old.txt new.txt; echo more >> new.txt`)
	code := card("src/code.go")

	// The tree and the totals
	b.see("#toolbar", "6 files+6−8")
	assert.Equal(t, "a.txt−3|src4|code.go+3−3|dos.txt+1−1|mixed.txt+1−1|new.txt+1|z.pngbinary", b.texts(".tree-row"))

	// Colours, changed words, and keys for files and hunks
	b.see(code+" .plus .hljs-keyword", "var")
	assert.Equal(t, "old|new|old|new|old|new", b.texts(code+" .word-changed"))
	b.resize(1200, 300)
	b.press("j")
	b.see(".file.current .path", "src/code.go")
	b.press("nn")
	b.onScreen(".plus", "name250")
	b.press("p")
	b.onScreen(".plus", "name150")
	b.press("jjk")
	b.onScreen(".file.current .path", "src/dos.txt")
	b.resize(1200, 760)

	// Line ends, renames and images
	b.see(card("src/dos.txt")+" .plus", "2")
	assert.Zero(t, b.count(card("src/dos.txt")+" :is([data-end], .escape)"), "CRLF is usual in this file")
	b.see(card("src/mixed.txt")+` .plus [data-end="CRLF"]`, "2")
	b.see(card("src/new.txt")+" .path", "src/old.txt → src/new.txt")
	b.see("figure.before", "30 × 20")
	b.see("figure.after", "50 × 40")
	saveScreenshots(b, "kinds")

	// The filter, more context, and two columns
	b.filterFor("code")
	b.see("#tree-head", "0 of 6 viewed, 1 shown")
	assert.Equal(t, 1, b.count(".file"))
	b.gone(".line", "name27 ")
	b.tabTo("46 unchanged lines")
	run(b, chromedp.KeyEvent(kb.Tab, chromedp.KeyModifiers(chromedp.ModifierShift)))
	b.press(kb.Enter)
	b.see(".line", "name27 ")
	b.see(".gap", "26 unchanged lines")
	b.press("s")
	b.see(".pair", `var name50 = "old text"var name50 = "new text"`)
	saveScreenshots(b, "split")
	b.press("e")
	b.gone(".gap", "")
	b.click("#toolbar", "Remove the filter")

	// A viewed mark folds the file, outlasts a reload, and goes when the file changes.
	b.press("f", kb.Home, kb.ArrowDown, kb.ArrowDown, kb.Enter, "v")
	b.see("#tree-head", "1 of 6 viewed")
	b.see(".file.current .path", "src/dos.txt")
	s.Await("the mark is saved", func() bool { return len(call[[]string](s, http.StatusOK, "viewed", nil)) == 1 })
	run(b, chromedp.Reload())
	b.see(".tree-row.viewed", "code.go")
	b.see(code+":not(.open)", "")
	s.sh("echo // more >> src/code.go")
	b.see(code+".open", "changed while shown")
	b.see("#tree-head", "0 of 6 viewed")

	// A narrow pane has one column, and the panels open over the diff.
	b.resize(380, 700)
	b.gone("#files, #steps, .pair", "")
	b.filterFor("mixed")
	b.onScreen(".plus", "2")
	b.onScreen("#toolbar button", "Apply")
	b.press("t")
	b.onScreen(".moment", "echo // more")
	b.press(kb.Escape)
	b.gone("#steps", "")
	assert.Equal(t, "false", b.eval(`["html", "#top", "#toolbar", "#changes"].map(s => document.querySelector(s)).some(e => e.scrollWidth > e.clientWidth)`))

	// The address
	b.eval(`location.hash = "mistyped"`)
	b.see("#summary", "There is no sandbox “mistyped”")
	b.eval(`location.hash = "default/step/mistyped"`)
	b.see("#summary", "There is no step “mistyped”")
	b.eval(`location.hash = "default"`)
	b.see("#toolbar", "6 files")
	b.press("?")
	b.see("dialog", "Next hunk")
	for _, library := range []string{"highlight.js", "jsdiff"} {
		assert.Contains(t, b.eval(`fetch(`+finder+`.href).then(r => r.text())`, "dialog a", library), "BSD 3-Clause License")
	}
}

func TestTheTimelineInABrowser(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s := newSite(t, policy+"workspace: {max_files: 20}\n")
	s.Try("exec", "--", "sudo before any checkpoint")
	s.Try("exec", "--", "echo first > first.txt; echo its output; exit 3")
	b := visit(t, s)
	b.see(".moment", "sudo before any checkpoint")

	// News does not take a button from under a press. The page holds it back by looking for the pressed button.
	release := b.hold("#timeline", "echo first")
	s.sh("echo second > second.txt")
	b.eval(`document.querySelector = selector => {
		const found = Document.prototype.querySelector.call(document, selector);
		window.holdsBack ||= found !== null && selector.includes(":active");
		return found;
	}`)
	b.await("window.holdsBack || "+finder, "#timeline", "echo second")
	release()
	b.see(".step .output", "its output")
	b.see("#toolbar", "exit 3")
	b.see(".plus", "first")
	b.see("#timeline", "echo second")

	// Each id in a message is one that the timeline shows.
	b.press("b")
	b.tabTo("Restore…")
	b.press(kb.Enter)
	b.agree("Restore default to " + b.texts("#toolbar .id"))
	b.told("good", "1 file changed")
	_, before, _ := strings.Cut(b.texts(".toast-text"), "The state before is ")
	b.see("#timeline .id", strings.TrimSuffix(before, "."))
	b.press("t", kb.Home)
	b.see("#toolbar", "Unapplied changes1 file")

	// A command in the foreground that has not ended
	agent := s.Serve()
	agent.Call("exec", e2e.Args{"command": e2e.UniqueSleep(), "wait_seconds": 0})
	b.see(".tab", "1 process")
	b.see(".moment", "left running")
	assert.NotContains(t, b.texts("#top, #timeline"), "background")

	s.sh("mkdir many && cd many && seq 30 | xargs -n1 cp ../a.txt")
	b.see("#link", "out of date")
	b.onScreen(".banner", "more than 20 files")
	assert.NotRegexp(t, "the user|with exec", b.texts(".banner"), "those words are for a model")
	saveScreenshots(b, "limit")
	b.click(".banner", "Restore")
	b.agree("Restore default")
	b.see("#link", "live")

	s.stop()
	b.see("#trouble", "The server is gone")
	b.see("#link", "not updating")
}

func TestHostileTextStaysTextInABrowser(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	const (
		markup = `<img src=/x onerror=document.title=1><script>document.title=1</script>`
		name   = "<b>new\nline\u202e.html"
		svg    = `<svg xmlns="http://www.w3.org/2000/svg" width="70" height="60" onload="top.document.title=1">
<script>top.document.title=1</script><image href="/x"/><style>@import "/x";</style></svg>`
	)
	s := newSite(t, policy)
	s.Commit("start")
	agent := s.Serve()
	agent.Call("write", e2e.Args{"path": name, "content": markup + "&amp;\x1b[2J\u202eevil\n"})
	agent.Call("write", e2e.Args{"path": "__proto__/a.svg", "content": svg})
	agent.Call("write", e2e.Args{"path": "constructor", "content": strings.Repeat("long ", 1000) + "its end\n"})
	agent.Sh("git switch -qc '<b>branch' && " + commitAll + "'" + markup + "' && printf '%s\u202e' '" + markup + "'")
	long := "touch approved # " + markup + strings.Repeat(" padding", 5000) + "\u200bthe end"
	require.Equal(t, "approval_required", agent.Try("exec", e2e.Args{"command": long}).Code)

	b := visit(t, s)
	b.resize(1200, 1400)
	isText := func() {
		t.Helper()
		assert.Zero(t, b.count("body :is(b, script, style, image, img:not([src^='data:']))"))
		assert.Equal(t, "false", b.eval(`/[\x1b\u202e\u200b]|<b>new\n/.test(document.body.textContent)`))
		assert.Equal(t, "(1) sandbox-mcp", b.eval("document.title"))
	}
	b.see(".plus:has(.hljs-name)", markup+`&amp;\x1b[2J\u202eevil`)
	b.see(".file .path", `<b>new\nline\u202e.html`)
	b.see(".tree-row", `<b>new\nline\u202e.html`)
	b.see(".commits", markup)
	b.see("#toolbar", "<b>branch")
	b.see("figure.after", "70 × 60")
	b.see(".approval pre", strings.Replace(long, "\u200b", `\u200b`, 1))
	saveScreenshots(b, "hostile")
	b.click(card("constructor"), "more characters")
	b.see(".plus", "its end")
	b.press("a")
	b.see("dialog .path", `<b>new\nline`)
	isText()

	b.press(kb.Escape)
	b.click("#timeline", "git switch")
	b.see(".output", markup+`\u202e`)
	isText()
	assert.NotContains(t, b.requests.String(), s.url.Host+"/x")
}
