package review_test

import (
	"net/http"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/test/e2e"
)

const stale = "has changed since that diff was shown"

func TestApplyWritesOnlyWhatWasShown(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy+"lifecycle: {snapshot: none}\n")
	s.Put(".gitignore", "*.log\n")
	s.Commit("start")
	s.sh("echo shown > a.txt")
	s.do("capture", nil)
	shown, chosen, before := s.review(""), s.chosen("a.txt"), s.Fingerprint(".")

	s.sh("echo unseen > a.txt") // in no checkpoint
	assert.Contains(t, s.refused("apply", e2e.Args{"plan": shown.Plan}), stale)
	assert.Contains(t, s.refused("apply", e2e.Args{"chosen": chosen}), stale)
	assert.Contains(t, s.refused("discard", e2e.Args{"chosen": chosen}), stale)
	assert.Equal(t, before, s.Fingerprint("."))

	shown = s.review("")
	assert.Equal(t, "unseen\n", s.file("a.txt").After.FirstPage)
	s.sh("date > noise.log")
	s.do("apply", e2e.Args{"plan": shown.Plan})
	assert.Equal(t, "unseen\n", s.Get("a.txt"))
	assert.Empty(t, s.review("").Files)
}

func TestAChangedIgnoreFileAddsNothingToAnApply(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	s.sh("echo shown > a.txt; echo hidden > b.log")
	s.Put(".gitignore", "*.log\n")
	shown := s.review("")
	require.Len(t, shown.Files, 1)

	s.Put(".gitignore", "")
	assert.Contains(t, s.refused("apply", e2e.Args{"plan": shown.Plan}), stale)
	assert.NoFileExists(t, s.Path("b.log"))
}

func TestAFolderChangesOnlyIfThatWasShown(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy+"  capabilities: {apply: ask}\n")
	s.Put("docs/applied", "old\n")
	s.Put("docs/discarded", "old\n")
	require.NoError(t, os.Chmod(s.Path("docs"), 0o755))
	require.NoError(t, os.Mkdir(s.Path("gone"), 0o755))
	mode := func() os.FileMode {
		info, err := os.Stat(s.Path("docs"))
		require.NoError(t, err)
		return info.Mode().Perm()
	}
	agent := s.Serve()
	agent.Sh("echo new | tee docs/*; chmod 777 docs; rmdir gone; mkdir -m 755 empty; mkdir -m 777 open")
	folders := []string{"docs (mode 0755 to 0777)", "empty (new and empty)", "gone (empty, removed)", "open (new, with mode 0777)"}

	s.do("apply", e2e.Args{"chosen": s.chosen("docs/applied")})
	s.do("discard", e2e.Args{"chosen": s.chosen("docs/discarded")})
	assert.Equal(t, os.FileMode(0o755), mode())
	shown := s.review("")
	assert.Equal(t, folders, shown.Folders)
	assert.Contains(t, agent.Call("apply", e2e.Args{"dry_run": true}).Notices[0], folders[0])
	agent.Try("apply", nil)
	assert.Contains(t, call[[]gate.Approval](s, http.StatusOK, "approvals", nil)[0].Detail, folders[0])

	applied := s.do("apply", e2e.Args{"plan": shown.Plan})
	assert.Equal(t, os.FileMode(0o777), mode())
	assert.Equal(t, folders, s.review(applied).Folders)
}

func TestChosenFilesAreAppliedAndTheApplyUndone(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	s.Put("old", "a file that moves\n")
	s.Put("moved-by-user", "one\ntwo\nthree\nfour\nfive\nsix\n")
	s.Commit("start")
	s.sh("echo four >> a.txt; mkdir -p new/deep; mv old new/deep/moved; echo x > new/other; echo seven >> moved-by-user")
	require.NoError(t, os.Rename(s.Path("moved-by-user"), s.Path("renamed")))

	first := s.do("apply", e2e.Args{"chosen": s.chosen("new/deep/moved", "renamed")})
	assert.Equal(t, "a file that moves\n", s.Get("new/deep/moved"))
	assert.Contains(t, s.Get("renamed"), "seven")
	assert.NoFileExists(t, s.Path("old"))
	assert.NoFileExists(t, s.Path("new/other"))
	assert.Equal(t, "one\ntwo\nthree\n", s.Get("a.txt"))
	applied := s.review(first).Files
	require.Len(t, applied, 2)
	assert.Equal(t, service.Change{Path: "new/deep/moved", Operation: "modified", From: "old"}, applied[0].Change)

	second := s.do("apply", e2e.Args{"chosen": s.chosen("a.txt")})
	assert.Contains(t, s.refused("undo-apply", e2e.Args{"checkpoint": first}), "undone in turn")
	s.do("undo-apply", e2e.Args{"checkpoint": second})
	assert.Equal(t, "one\ntwo\nthree\n", s.Get("a.txt"))
	moments := s.timeline(nil).Moments
	assert.Equal(t, second, moments[0].Undoes)
	assert.Equal(t, []bool{true, false, true}, []bool{moments[1].Undone, moments[1].CanUndo, moments[2].CanUndo})
}

func TestADiscardTakesOnlyTheChosenFilesAndCanBeUndone(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	s.Put("old", "a file that moves\n")
	s.Put("gone/file", "deleted\n")
	s.Commit("start")
	s.Put("a.txt", "the user's uncommitted work\n")
	s.sh("echo more >> a.txt; mkdir -p new/deep; mv old new/deep/moved; rm -r gone; echo x > kept")
	project, work := s.Fingerprint("."), s.files()

	discard := s.do("discard", e2e.Args{"chosen": s.chosen("a.txt", "new/deep/moved", "gone/file")})
	assert.Equal(t, "a.txt\ngone\nkept\nold\nthe user's uncommitted work\ndeleted\n", s.sh("ls; cat a.txt gone/file"))
	assert.Len(t, s.files(), 1)
	assert.Equal(t, project, s.Fingerprint("."))

	s.sh("echo later > later; echo again >> a.txt")
	assert.Contains(t, s.refused("undo-step", e2e.Args{"checkpoint": discard}), "a.txt: they changed in the sandbox since")
	s.sh("sed -i /again/d a.txt")
	s.do("undo-step", e2e.Args{"checkpoint": discard})
	files := s.files()
	assert.Contains(t, files, "later")
	delete(files, "later")
	assert.Equal(t, work, files)
}

func TestADiscardLeavesIgnoredFilesInItsWay(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	s.Put(".gitignore", "*.log\n")
	s.Commit("start")
	s.sh("mkdir new; echo x > new/shown; echo 1 > new/unseen.log; rm a.txt; mkdir a.txt; echo 2 > a.txt/unseen.log")
	s.do("discard", e2e.Args{"chosen": s.chosen("new/shown")})
	assert.Contains(t, s.refused("discard", e2e.Args{"chosen": s.chosen("a.txt")}), "cannot be separated")
	assert.Equal(t, "1\n2\n", s.sh("cat new/* a.txt/*"))
}

// conflicted makes a sandbox that conflicts with the project in each way.
func conflicted(t *testing.T) *site {
	s := newSite(t, policy)
	s.Put("text", "one\ntwo\nthree\nfour\nfive\nsix\nseven\n")
	s.Put("binary", "\x00base")
	s.Put("deleted", "base\n")
	s.Put("edited", "base\n")
	s.Commit("start")
	s.sh(`sed -i 's/one/agent/; s/seven/7/' text; printf '\0agent' > binary; rm deleted; echo agent > edited; echo four >> a.txt`)
	s.Put("text", "user\ntwo\nthree\n4\nfive\nsix\nseven\n")
	s.Put("binary", "\x00user")
	s.Put("deleted", "user\n")
	require.NoError(t, os.Remove(s.Path("edited")))
	s.Put("a.txt", "1\ntwo\nthree\n")
	return s
}

func TestConflictsAreShownAndSettledOneByOne(t *testing.T) {
	t.Parallel()
	for side, want := range map[string]map[string]string{
		"sandbox": {"text": "agent\ntwo\nthree\n4\nfive\nsix\n7\n", "binary": "\x00agent", "edited": "agent\n"},
		"project": {"text": "user\ntwo\nthree\n4\nfive\nsix\n7\n", "binary": "\x00user", "deleted": "user\n"},
	} {
		s := conflicted(t)
		shown := s.files()
		text := s.file("text")
		assert.Equal(t, "user\ntwo\nthree\n4\nfive\nsix\n7\n", text.Before.FirstPage)
		assert.Equal(t, "agent\ntwo\nthree\n4\nfive\nsix\n7\n", text.After.FirstPage)
		call[service.Failure](s, http.StatusBadRequest, "discard", e2e.Args{"chosen": s.chosen("text")})

		for _, path := range []string{"text", "binary", "deleted", "edited"} {
			require.Equal(t, "files", shown[path].Conflict, path)
			s.do("undo-step", e2e.Args{"checkpoint": s.do("pull", e2e.Args{"on_conflict": side, "chosen": s.chosen(path)})})
			require.Equal(t, shown[path], s.files()[path], "the undo brings the conflict back")
			s.do("pull", e2e.Args{"on_conflict": side, "chosen": s.chosen(path)})
		}
		s.do("apply", e2e.Args{"plan": s.review("").Plan})
		for _, path := range []string{"text", "binary", "deleted", "edited"} {
			content, _ := os.ReadFile(s.Path(path))
			assert.Equal(t, want[path], string(content), "%s of the %s", path, side)
		}
	}
}

func TestOtherFilesCanBeAppliedBesideAConflict(t *testing.T) {
	t.Parallel()
	s := conflicted(t)
	s.do("apply", e2e.Args{"chosen": s.chosen("a.txt")})
	assert.Equal(t, "1\ntwo\nthree\nfour\n", s.Get("a.txt"))

	chosen := s.chosen("text")
	s.refused("apply", e2e.Args{"chosen": chosen})
	assert.Contains(t, s.refused("pull", e2e.Args{"on_conflict": "sandbox", "chosen": chosen, "everything": true}), stale, "there are more conflicts")
	s.Put("text", "an edit that nobody has seen on the page\n")
	assert.Contains(t, s.refused("pull", e2e.Args{"on_conflict": "sandbox", "chosen": chosen}), stale)
}

func TestTheAdviceForAConflictSettlesIt(t *testing.T) {
	t.Parallel()
	s := conflicted(t)
	assert.Contains(t, s.Try("apply").Stderr, "to choose a side for binary, deleted, edited, run `sandbox-mcp pull --on-conflict project|sandbox PATH`; for the others")
	s.Run("pull", "--on-conflict", "sandbox", "binary", "deleted", "edited")
	assert.NotContains(t, s.Try("apply").Stderr, "choose a side")
	s.Run("pull", "--on-conflict", "markers")
	assert.Equal(t, "held", s.files()["text"].Conflict)
	s.sh("echo settled > text")
	s.Run("apply")
	assert.Equal(t, "\x00agent", s.Get("binary"))
}

func TestAConflictBetweenCommitsIsSettledByAPullThatCanBeUndone(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	s.Commit("start")
	head := s.sh("sed -i s/two/agent/ a.txt && " + commitAll + "agent && git rev-parse HEAD")
	s.Put("a.txt", "one\nuser\nthree\n")
	s.Commit("user")
	require.Equal(t, "commits", s.files()["a.txt"].Conflict)

	settle := e2e.Args{"on_conflict": "sandbox", "chosen": s.chosen("a.txt"), "everything": true}
	pull := s.do("pull", settle)
	s.sh("git status")
	s.do("undo-step", e2e.Args{"checkpoint": pull})
	assert.Equal(t, head, s.sh("git status --porcelain; git fsck --no-dangling; git rev-parse HEAD"))

	s.do("pull", settle)
	review := s.review("")
	assert.Equal(t, "agent", review.Branches[0].Commits[0].Subject)
	s.do("apply", e2e.Args{"plan": review.Plan})
	assert.Equal(t, "agent\nuser\nstart\n", s.Git("log", "--format=%s"))
	assert.Equal(t, "one\nagent\nthree\n", s.Get("a.txt"))
}

func TestANewApprovalForAnApplyReplacesTheOld(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy+"  capabilities: {apply: ask}\n")
	s.Put("old", "a file that moves\n")
	agent := s.Serve()
	agent.Exec("echo first > a.txt")
	old := agent.Try("apply", nil).Approval
	agent.Exec("echo second > a.txt; mv old moved")
	newer := agent.Try("apply", nil).Approval

	waiting := call[[]gate.Approval](s, http.StatusOK, "approvals", nil)
	require.Len(t, waiting, 1)
	assert.Equal(t, newer, waiting[0].ID)
	assert.Equal(t, "2 files: a.txt, moved (was old)", waiting[0].Subject, "a rename is one file, as on the page")
	assert.Contains(t, s.Try("approve", old).Stderr, "no approval")
}

func TestAWorkspacePastItsLimitIsReportedUntilItIsBack(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy+"workspace: {max_files: 20}\n")
	s.sh("mkdir many && cd many && seq 30 | xargs -n1 cp ../a.txt")
	reason := s.timeline(nil).Unsaved
	assert.Contains(t, reason, "more than 20 files")
	assert.NotContains(t, reason+call[service.Failure](s, http.StatusBadRequest, "capture", nil).Message, "Only the user")
	s.sh("rm -r many")
	assert.Empty(t, s.timeline(nil).Unsaved)
}
