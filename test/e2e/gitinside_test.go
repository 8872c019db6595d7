package e2e_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

func putProgram(t *testing.T, w *e2e.World, path, script string) {
	t.Helper()
	require.NoError(t, os.Chmod(w.Put(path, "#!/bin/sh\n"+script+"\n"), 0o755))
}

func TestTheUsersFiltersAndHooksRun(t *testing.T) {
	w := repository(t)
	putProgram(t, w, w.Home+"/tools/strip", "sed /^output/d")
	putProgram(t, w, w.Home+"/hooks/commit-msg", `. "${0%/*}/lib/sign.sh"; ! grep 'password=' "$1"`)
	putProgram(t, w, w.Home+"/hooks/post-commit", "API_TOKEN=HUSH1234")
	w.Put(w.Home+"/hooks/lib/sign.sh", `echo Hooked >> "$1"`)
	w.Put(w.Home+"/hooks/notes.txt", "HUSH")
	w.Put(w.Home+"/.gitconfig", `[user]
name = U
email = u@example.com
[core]
hooksPath = ~/hooks
[filter "strip"]
clean = ~/tools/strip
[filter "crypt"]
clean = openssl enc -aes-256-cbc -k HUSH
required = true
`)
	w.Put(".gitattributes", "*.nb filter=strip\n*.key filter=crypt\n")

	c := w.Serve()
	first := c.Exec(`printf 'code\noutput\n' > a.nb; git add a.nb; git commit -qm Work; git log -1 --format=%B; git show HEAD:a.nb`)
	assert.Equal(t, "Work\nHooked\n\ncode\n", first.Stdout)
	assert.Contains(t, first.Stderr, "post-commit does not run in the sandbox")
	assert.Contains(t, first.Text, "filter crypt does not run in the sandbox")
	assert.Contains(t, c.Sh("echo plain > a.key; ! git add a.key 2>&1"), "filter crypt does not run in the sandbox")
	assert.Empty(t, c.Sh("grep -r HUSH ~/.gitconfig ~/.config/git || :"))

	require.NoError(t, os.Remove(w.Home+"/hooks/commit-msg"))
	assert.Equal(t, "Plain\n\n", c.Sh("git commit -q --allow-empty -m Plain; git log -1 --format=%B"))
}

func TestOnlyACommandChoosesItsEditor(t *testing.T) {
	w := repository(t)
	w.Configure(e2e.OpenPolicy + "\nworkspace: {env: {GIT_EDITOR: 'false', VISUAL: 'false', GIT_SEQUENCE_EDITOR: 'false'}}\n")
	w.Commit("Second")
	for key, value := range map[string]string{"core.editor": "false", "sequence.editor": "false", "core.pager": "false", "user.name": "U", "user.email": "u@example.com"} {
		w.Git("config", key, value)
	}
	c := w.Serve()
	const subject = " && git -p log -1 --format=%s"
	assert.Equal(t, "Second\n", c.Sh("git commit -q --amend --allow-empty && git rebase -q -i HEAD~"+subject))
	for _, git := range []string{`GIT_EDITOR="$e" git`, `VISUAL="$e" git`, `EDITOR="$e" git`, `git -c core.editor="$e"`} {
		assert.Equal(t, "a b\n", c.Sh(`git commit -q --amend --allow-empty -m x; e="sed -i '1s/.*/a b/'"; `+git+" commit -q --amend --allow-empty"+subject), git)
	}
	for _, git := range []string{`GIT_SEQUENCE_EDITOR="$e" git`, `git -c sequence.editor="$e"`, `GIT_EDITOR="$e" git`, `EDITOR="$e" git`, `git -c core.editor="$e"`} {
		assert.Equal(t, "a b\n", c.Sh(`git commit -q --allow-empty -m x; e="sed -i 's/^pick /drop /'"; `+git+" rebase -q -i HEAD~"+subject), git)
	}
}
