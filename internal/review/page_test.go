package review_test

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

var screenshots = flag.String("screenshots", "", "write pictures of the page to this folder")

// visit opens a site's page. At the end it checks that the page threw nothing and fetched from nowhere else.
func visit(t *testing.T, s *site) *browser {
	b := startBrowser(t)
	b.open(s.url.String())
	t.Cleanup(func() {
		assert.Empty(t, b.problems.String())
		for address := range strings.Lines(b.requests.String()) {
			assert.True(t, strings.HasPrefix(address, "http://"+s.url.Host+"/") || strings.HasPrefix(address, "data:"), address)
		}
	})
	return b
}

func saveScreenshots(b *browser, name string) {
	if *screenshots == "" {
		return
	}
	for _, scheme := range []string{"dark", "light"} {
		require.NoError(b.t, os.WriteFile(filepath.Join(*screenshots, name+"-"+scheme+".png"), b.screenshot(scheme), 0o644))
	}
}

func TestReviewInABrowser(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s := newSite(t, policy)
	b := visit(t, s)
	b.see("#detail", "no sandbox yet")

	s.sh("sed -i s/two/2/ a.txt")
	b.see(".minus", "2-two")
	b.see(".plus", "2+2")
	b.see("#timeline .saved", "exit 0")

	// A change that arrives while the question is open is not what was agreed to.
	b.click("#detail", "Apply")
	s.sh("echo late > late.txt")
	b.see(".file", "changed while shown")
	b.click("dialog", "Apply")
	b.see("#outcome .bad", "has changed since that diff was shown")
	assert.NoFileExists(t, s.Path("late.txt"))

	s.Put("a.txt", "one\nmine\nthree\n")
	b.click("#detail", "Apply")
	saveScreenshots(b, "question")
	b.click("dialog", "Apply")
	b.see("#outcome .bad li", "a.txt")
	saveScreenshots(b, "conflict")
	assert.Equal(t, "one\nmine\nthree\n", s.Get("a.txt"))
	s.Put("a.txt", "one\ntwo\nthree\n")

	// The keyboard alone goes to the first command, and restores it.
	b.eval(`document.querySelector("#sandboxes button").focus()`)
	b.press(kb.Tab, kb.ArrowDown, kb.ArrowDown)
	b.see("#detail pre", "sed -i")
	b.see(".plus", "2+2")
	assert.Contains(t, b.focused(), "sed -i")
	b.press(kb.Tab, kb.Tab)
	require.Equal(t, "Restore…", b.focused())
	b.press(kb.Enter)
	assert.Equal(t, "Cancel", b.focused())
	b.press(kb.Tab, kb.Enter)
	b.see("#outcome .good", "Restored: 1 file changed")

	b.click("#timeline", "Unapplied changes")
	b.see("#detail .row", "1 file")
	b.click("#detail", "Apply")
	b.click("dialog", "Apply")
	b.see("#outcome .good", "Applied 1 change")
	b.see("#detail", "nothing that is not applied")
	assert.Equal(t, "one\n2\nthree\n", s.Get("a.txt"))
	assert.NoFileExists(t, s.Path("late.txt"))

	s.stop()
	b.see("#trouble", "The server is gone")
}

func TestNewsDoesNotTakeAButtonFromUnderAPress(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s := newSite(t, policy)
	s.sh("echo first > first.txt")
	b := visit(t, s)
	b.see(".plus", "first")

	release := b.hold("#timeline", "echo first")
	s.sh("echo second > second.txt")
	// Wait until the page holds back an answer, which it does by looking for the pressed button, or else has drawn the news.
	b.eval(`document.querySelector = selector => {
		const found = Document.prototype.querySelector.call(document, selector);
		window.holdsBack ||= found !== null && selector.includes(":active");
		return found;
	}`)
	b.await("window.holdsBack || "+finder, "#timeline", "echo second")
	release()

	b.see("#detail pre", "echo first")
	b.see("#timeline", "echo second")
}

func TestApprovalsAndHostileTextInABrowser(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	const markup = `<img src=x onerror=document.title=1><script>document.title=1</script>`
	s := newSite(t, policy)
	agent := s.Serve()
	agent.Call("write", e2e.Args{"path": "<b>new\nline", "content": markup + "\x1b[2J\u202eevil\r\n"})
	long := "touch approved # " + markup + strings.Repeat(" padding", 5000) + "\u200bthe end"
	for _, command := range []string{long, "touch denied"} {
		require.Equal(t, "approval_required", agent.Try("exec", e2e.Args{"command": command}).Code)
	}

	s.Run("create", "other")

	b := visit(t, s)
	b.click("#sandboxes", "other")
	b.see("#detail", "nothing that is not applied")
	b.press(kb.ArrowUp)
	b.see(".plus", markup+`\x1b[2J\u202eevil\r`)
	b.see(".file summary", `<b>new\nline`)
	b.see(".approval pre", strings.Replace(long, "\u200b", `\u200b`, 1))
	assert.Equal(t, "(2) sandbox-mcp", b.eval("document.title"))
	assert.Equal(t, "1", b.eval(`document.body.querySelectorAll("img, b, script").length`), "the page's own script")
	assert.Equal(t, "false", b.eval(`/[\x1b\u202e\u200b\r]/.test(document.querySelector("#column").textContent + document.querySelector("nav").textContent)`))

	b.click(".approval", "Approve")
	b.see("#waiting", "1 approval waiting")
	saveScreenshots(b, "hostile")
	b.click(".approval", "Deny")
	b.see("#timeline .bad", "denied")
	agent.Exec(long)
	assert.Equal(t, "denied", agent.Try("exec", e2e.Args{"command": "touch denied"}).Code)

	agent.Try("exec", e2e.Args{"command": "touch always"})
	b.see(".approval pre", "touch always")
	b.click(".approval", "Always allow")
	b.see("dialog", "commands: touch always")
	b.click("dialog", "Always allow")
	b.see("#outcome .good", "Approved")
	assert.Contains(t, s.Get(filepath.Join(os.Getenv("XDG_CONFIG_HOME"), "sandbox-mcp", "config.yaml")), "touch always")

	agent.Try("apply", nil)
	b.see(".approval .plus", markup)
}

// TestScreenshot stages the picture in the documentation.
func TestScreenshot(t *testing.T) {
	if *screenshots == "" {
		t.Skip("give -screenshots FOLDER")
	}
	s := newSite(t, policy)
	s.Put("cart.py", `def total(items, discount=0):
    """Return the price in cents."""
    cents = sum(item.price for item in items)
    return cents - discount
`)
	s.Put("test_cart.py", `import unittest
from types import SimpleNamespace as Item

from cart import total


class Total(unittest.TestCase):
    def test_quantity(self):
        self.assertEqual(total([Item(price=250, quantity=2)]), 500)
`)
	s.Put(".gitignore", "__pycache__/\n")
	s.Commit("start")
	agent := s.Serve()
	agent.Exec("python3 -m unittest")
	agent.Call("edit", e2e.Args{"path": "cart.py", "old_text": "item.price", "new_text": "item.price * item.quantity"})
	agent.Try("exec", e2e.Args{"command": "sudo pip install pytest"})
	agent.Call("edit", e2e.Args{"path": "cart.py", "old_text": "cents - discount", "new_text": "max(cents - discount, 0)"})
	agent.Call("edit", e2e.Args{"path": "test_cart.py", "old_text": "500)\n", "new_text": `500)

    def test_never_negative(self):
        self.assertEqual(total([], discount=100), 0)
`})
	agent.Exec("python3 -m unittest")
	agent.Call("snapshot", e2e.Args{"label": "tests-pass"})
	agent.Try("exec", e2e.Args{"command": "git push origin fix-total"})
	s.Run("fork", "experiment")
	s.Run("stop", "--sandbox", "experiment")

	b := visit(t, s)
	b.resize(1200, 690)
	b.see(".plus", "test_never_negative")
	b.see("#approvals:not(.settling)", "git push")
	saveScreenshots(b, "ui")
	b.resize(420, 900)
	saveScreenshots(b, "narrow")
}
