package review_test

import (
	"io"
	"net/http"
	"path/filepath"
	"testing"

	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func TestApplyingFromTheKeyboard(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s := newSite(t, policy)
	s.Commit("start")
	s.sh("for i in 1 2 3 4 5 6 7; do echo $i > done$i; " + commitAll + `"step $i"; done; echo more >> done7; echo 4 >> a.txt; echo x > b.log; echo x > junk; mkdir empty`)
	s.Run("fork", "other")
	s.Run("exec", "--sandbox", "other", "echo of the other > a.txt")
	s.Put(".gitignore", "*.log\n")
	b := visit(t, s)

	// The branch and its commits. A file is listed again only if the commits have another version than the working tree.
	b.see("#toolbar", "main9 files")
	b.see(".commits h3", "7 commits on the branch main")
	assert.Equal(t, "a.txt|done1|done2|done3|done4|done5|done6|done7|junk|commits for main|done7", b.texts(".tree-row .name"))
	b.see("#summary .folders", "empty (new and empty)")
	b.gone(".commits li", "step 1")
	b.tabTo("3 older commits")
	b.press(kb.Enter)
	b.see(".commits li", "step 1")
	saveScreenshots(b, "commits")

	// From the summary, marking the first file as viewed goes on to the second.
	b.press("v")
	b.see(".file.current .path", "done1")
	b.press("kv")
	b.see("#tree-head", "0 of 10 viewed")

	// What changes while the question is open was not agreed to.
	b.press("a")
	s.Put(".gitignore", "")
	b.see("#toolbar", "10 files")
	b.see("dialog .folders", "empty (new and empty)")
	saveScreenshots(b, "question")
	b.agree("Apply 9 files and 7 commits")
	b.told("bad", stale)
	assert.NoFileExists(t, s.Path("b.log"))
	assert.NoFileExists(t, s.Path("done1"))

	// Chosen files
	b.press("f", kb.Home, "x", "a")
	b.agree("Apply 1 file from default")
	b.told("good", "default: Applied 1 file")
	assert.Equal(t, " M a.txt\n?? .gitignore\n", s.Git("status", "--porcelain"))
	b.gone(".tree-row", "a.txt")
	b.press("u", kb.Enter)
	b.told("good", "The apply is undone")
	assert.Equal(t, "one\ntwo\nthree\n", s.Get("a.txt"))
	b.see(".tree-row", "a.txt")

	// In the tree a key acts on the row, whichever file is on the screen. A question waits for an action that still runs.
	b.press("f", kb.End, kb.ArrowUp, kb.ArrowUp, "d")
	b.see("dialog .path", "junk")
	b.eval(`document.body.classList.add("busy")`)
	b.agree("Discard the changes to 1 file")
	assert.Equal(t, 1, b.count("dialog[open]"))
	b.eval(`document.body.classList.remove("busy")`)
	b.press(kb.Escape)
	b.filterFor("junk")
	b.press("d")
	b.agree("Discard the changes to 1 file")
	b.told("good", "Discarded the changes to junk")
	b.see("#summary", "No file matches")
	b.press(kb.Escape)
	b.gone(".toast", "")
	b.tabTo("Show all files")
	b.press(kb.Enter)

	// Two sandboxes
	b.press("b", kb.ArrowDown)
	b.see("#toolbar", "default compared with other")
	b.see(".minus", "of the other")
	b.see(".plus", "three")
	b.press(kb.ArrowUp, kb.Escape)
	b.see("#toolbar", "Unapplied changesmain9 files")

	// All of it. The message names its sandbox above another's diff.
	b.press("a")
	b.agree("Apply 9 files and 7 commits")
	b.see("#summary", "Nothing to apply")
	assert.Equal(t, "step 7\n", s.Git("log", "-1", "--format=%s"))
	assert.NoFileExists(t, s.Path("junk"))
	b.press("]")
	b.see(".tab[aria-current]", "other")
	b.told("good", "default: Applied 9 files and 7 commits")

	// The apply's entry shows what it wrote, and can undo it.
	b.press("[")
	b.see("#summary", "Nothing to apply")
	b.press("t", kb.ArrowDown)
	b.see("#toolbar", "What this apply wrote")
	b.see(card("a.txt")+" .plus", "4")
	b.see(".commits", "The branch main moved")
	saveScreenshots(b, "applied")
	b.press("b")
	b.tabTo("Undo…")
	b.press(kb.Enter)
	b.agree("Undo this apply")
	b.told("good", "the branch main is back")
	assert.Equal(t, "start\n", s.Git("log", "--format=%s"))
	assert.NoFileExists(t, s.Path("done1"))
}

func TestSettlingConflictsFromTheKeyboard(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s := conflicted(t)
	b := visit(t, s)
	b.see(".obstacles", "4 conflicts with the project")
	b.see("#toolbar button:disabled", "Apply")
	b.see(card("binary")+" .note", "5 bytes → 6 bytes")
	b.see(card("deleted")+" .side.sandbox", "has no such file")
	b.see(card("edited")+" .side.project", "has no such file")
	b.see(card("text")+" .minus", "user")
	b.see(card("text")+" .plus", "agent")
	saveScreenshots(b, "conflicts")

	for _, one := range []struct{ path, side, left string }{{"binary", "sandbox", "3"}, {"deleted", "sandbox", "2"}, {"edited", "project", "1"}} {
		b.press("c")
		b.see(".file.current .path", one.path)
		b.tabTo("Keep the " + one.side + "'s")
		b.press(kb.Enter)
		b.told("good", "Kept the "+one.side+"'s side of "+one.path)
		b.see(".obstacles h3", one.left+" conflict")
		b.press(kb.Home)
		b.onScreen(".obstacles h3", "")
	}
	b.tabTo("Keep the sandbox's in all")
	b.press(kb.Enter)
	b.agree("settle 1 conflict")
	b.gone(".obstacles", "")

	s.Put("mine", "the user's new file\n")
	b.see("#toolbar button:has(.dot)", "Pull")
	b.press("b")
	b.tabTo("Pull")
	b.press(kb.Enter)
	b.told("good", "Pulled from the project: 1 file changed")
	b.gone("#toolbar button:has(.dot)", "Pull")
	b.press("a")
	b.agree("Apply 4 files")
	b.told("good", "Applied 4 files")
	assert.Equal(t, "\x00agent", s.Get("binary"))
	assert.Equal(t, "agent\ntwo\nthree\n4\nfive\nsix\n7\n", s.Get("text"))
	assert.NoFileExists(t, s.Path("deleted"))
	assert.NoFileExists(t, s.Path("edited"))

	// A conflict between commits
	s.Commit("applied")
	s.sh("echo agent > mine && " + commitAll + "agent")
	s.Put("mine", "user\n")
	s.Commit("user")
	b.see(card("mine")+" .side", "in all")
	b.press("c")
	b.tabTo("Keep the sandbox's in all")
	b.press(kb.Enter)
	b.agree("settle 1 conflict")
	b.see(".commits", "1 commit on the branch main")
	b.see("#toolbar button:enabled", "Apply")
}

func TestApprovalsInABrowser(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	testenv.NeedProgram(t, "curl")
	server := testenv.Origin(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") }))
	s := newSite(t, policy+"  capabilities: {apply: ask}\n  hosts: {ask: ['"+server.Listener.Addr().String()+"']}\n")
	agent := s.Serve()
	agent.Sh("echo first > a.txt")
	agent.Try("apply", nil)
	b := visit(t, s)

	// An apply's card says whether it is the diff on the screen, and a newer one takes its place.
	b.see(".approval", "This is exactly the diff above")
	agent.Sh("echo second > a.txt")
	b.see(".approval", "This is not the diff above")
	b.see(".approval pre", "+first")
	saveScreenshots(b, "outdated")
	agent.Try("apply", nil)
	b.see(".approval", "This is exactly the diff above")
	assert.Equal(t, 1, b.count(".approval"))
	assert.Equal(t, "(1) sandbox-mcp", b.eval("document.title"))
	b.press("ww")
	b.gone(".approval", "")
	b.press("w")
	b.see("#approvals:not(.settling)", "")
	b.press(kb.Tab)
	require.Equal(t, "Approve", b.focused())
	b.press(kb.Enter)
	b.told("good", "Nothing is written until the agent asks again")
	agent.Call("apply", nil)
	assert.Equal(t, "second\n", s.Get("a.txt"))

	// A connection waits for the page's answer.
	curl := `curl -fsS --noproxy "" -x "$HTTP_PROXY" ` + server.URL
	held := agent.Call("exec", e2e.Args{"command": curl, "background": true})
	b.see(".approval", "For the command "+curl)
	b.see(".approval", "holds for this sandbox and its later forks, until they are removed")
	saveScreenshots(b, "connection")
	b.click(".approval", "Approve")
	b.gone(".approval", "")
	assert.Equal(t, "hello", agent.Call("process", e2e.Args{"action": "wait", "process": held.Process}).Stdout)

	agent.Try("exec", e2e.Args{"command": "touch denied"})
	b.see(".approval", `Matches the ask rule "touch *".`)
	b.click(".approval", "Deny")
	b.see("#timeline .bad", "denied")
	assert.Equal(t, "denied", agent.Try("exec", e2e.Args{"command": "touch denied"}).Code)

	agent.Try("exec", e2e.Args{"command": "touch always"})
	b.see(".approval pre", "touch always")
	b.click(".approval", "Always allow")
	b.see("dialog", "commands: touch always")
	b.agree("Allow this from now on?")
	b.told("good", "It runs when it is tried again")
	assert.Contains(t, s.Get(filepath.Join(s.Home, ".config", "sandbox-mcp", "config.yaml")), "touch always")
}
