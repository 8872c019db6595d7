package policy

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/gittest"
)

var update = flag.Bool("update", false, "add the options of the installed gits to gitoptions.txt")

const tabledSubcommands = "add, am, apply, branch, checkout, checkout-index, cherry-pick, clean, clone, commit, config, fetch, gc, grep, init, " +
	"merge, mv, notes add, notes append, prune, pull, push, read-tree, rebase, reflog delete, reflog expire, remote add, remote set-url, " +
	"replace, reset, restore, revert, rm, send-pack, stash apply, stash drop, stash pop, stash push, stash save, switch, " +
	"symbolic-ref, tag, update-index, update-ref, worktree add, worktree move, worktree prune, worktree remove"

// optionsFromHelp asks a git. Its help pairs the letters with the names, and says which values are optional.
func optionsFromHelp(t *testing.T, git, dir, subcommand string) gitOptionList {
	t.Helper()
	ask := func(flag string) string {
		command := exec.CommandContext(t.Context(), git, append(strings.Fields(subcommand), flag)...)
		command.Dir, command.Env = dir, append(os.Environ(), "LC_ALL=C")
		output, _ := command.CombinedOutput() // help ends with a status of 129
		return string(output)
	}
	completions := strings.Fields(ask("--git-completion-helper-all"))
	var options gitOptionList
	line := regexp.MustCompile(`(?m)^    (?:(-\w)\b(?:, )?)?(?:--(?:\[no-\])?(\w[\w-]*))?(\[| [<(\[]| \.\.\.)?`)
	for _, found := range line.FindAllStringSubmatch(ask("--help-all"), -1) {
		o := gitOption{short: found[1]}
		if found[2] != "" {
			o.long = "--" + found[2]
		}
		switch {
		case o.name() == "":
			continue
		case found[3] == "[":
			o.value = "?"
		case found[3] != "" || slices.Contains(completions, o.long+"="):
			o.value = "="
		}
		options = append(options, o)
	}
	return options
}

// An option that the table takes for another, or wrongly gives a value, could hide a flag from a rule. One that it
// lacks only makes the reading more careful, so a git that is newer than CI's does not fail the test.
func TestGitOptionsAreThoseOfTheRealGit(t *testing.T) {
	gittest.Isolate(t)
	dir := t.TempDir()
	gittest.Sh(t, dir, "git init -q")
	pinned := os.Getenv("SANDBOX_MCP_TEST_GIT")
	gits := slices.DeleteFunc([]string{pinned, testenv.NeedProgram(t, "git")}, func(git string) bool { return git == "" })
	table, _, _ := strings.Cut(gitOptionTable, "\n")
	for _, subcommand := range list(tabledSubcommands) {
		options, reported := gitOptionsOf(subcommand), 0
		for _, git := range gits {
			for _, actual := range optionsFromHelp(t, git, dir, subcommand) {
				reported++
				i := slices.IndexFunc(options, func(o gitOption) bool {
					return (actual.long != "" && o.long == actual.long) || (actual.short != "" && o.short == actual.short)
				})
				switch {
				case i >= 0:
					assert.Equal(t, actual.value, options[i].value, "%s %s %s", git, subcommand, actual.name())
					assert.Contains(t, []string{"", options[i].short}, actual.short, "%s %s %s", git, subcommand, actual.name())
					assert.Contains(t, []string{"", options[i].long}, actual.long, "%s %s %s", git, subcommand, actual.name())
				case *update:
					options = append(options, actual)
				case git == pinned:
					t.Errorf("the table lacks %s %s; run this test with -update", subcommand, actual.name())
				}
			}
		}
		assert.NotEmpty(t, options, subcommand)
		assert.True(t, reported > 0 || subcommand == "config", "no option of %s was found in git's help", subcommand)
		table += "\n" + subcommand + ":"
		for _, o := range options {
			table += fmt.Sprintf(" %s%s", strings.Trim(o.short+","+o.long, ","), o.value)
		}
	}
	if *update {
		require.NoError(t, os.WriteFile("gitoptions.txt", []byte(table+"\n"), 0o644))
	}
}

// The real git runs each line, and a hook tells whether it was skipped.
func TestNoVerifyIsDeniedExactlyWhenGitSkipsTheHook(t *testing.T) {
	gittest.Isolate(t)
	dir := t.TempDir()
	gittest.Sh(t, dir, `git init -q; mkdir -p .git/hooks; printf '#!/bin/sh\ntouch ran\n' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit`)
	for _, arguments := range []string{
		"-m x", "-n -m x", "-nm x", "-qsnmx", "-mn", "-m -n", "-m x --no-veri", "-m x --no-verbose", "-m --no-verify", "--message --no-verify",
		"--mess=--no-verify", "-m 'say why --no-verify is banned'", "-m'a --no-verify b'", "-sm 'a -n b'", "-m -m --no-verify", "-m -- --no-verify",
		"-m x -m --no-verify", "-m x -uno", "-m x -u -n", "-m x --trailer -m --no-verify", "--message= --allow-empty-message -n", "-m x --no-message -m y -n",
	} {
		line := "git commit --allow-empty " + arguments
		want := Decision(gittest.Sh(t, dir, "rm -f ran; "+line+" >/dev/null; test -e ran && echo allow || echo deny"))
		for _, rule := range list("git commit --no-verify *, git commit -n *, git commit * --no-verify *, git * --no-verify *, git commit *--no-verify*, *--no-verify*") {
			assert.Equal(t, want, judged(t, compile(t, commands(Allow, "", "", rule)), line).Decision, "%s under %s", line, rule)
		}
	}
}

func TestGitSpellings(t *testing.T) {
	for rules, cases := range map[string]want{
		"git push --force *, git push -f *, git push *--force*, git * --force *, git push -f*, git push * +*": {
			Deny: {"git push -f", "git push origin +main", "git push origin -- +a:b", `git push origin "+$b"`, "git push -uf o", "git push --force-with-lease",
				"git push --force-w=a:b o", "git push --mirror", "git push --mir", "git -C x -c a=b push o +main", "git --new push o +main", "sudo git push -o -- -f", "xargs git push -f"},
			Allow: {"git push", "git push -n o main", "git push --follow-tags", "git push o a+b", "git push o :b", "git push -of", "git add +x", "git push --no-force"},
		},
		"git push --delete *, git push -d *, git push * :*": {
			Deny:  {"git push o :b", "git push o +:b", "git push -d o b", "git push o --del b", "git push --prune o", "git push --mirror"},
			Allow: {"git push o a:b", "git push --dry-run o"},
		},
		"git * --no-verify *": {
			Deny: {"git commit -n", "git am -n x", "git push --no-verif", "git pull --no-verify", "git merge x --no-verify", "git -c core.hooksPath=/dev/null commit -m x",
				"git commit $x -m --no-verify", `git commit "$x" -m --no-verify`, "git commit -m $x -m --no-verify", `git commit -m"$x" -m --no-verify`,
				"git commit --new -m --no-verify", "git commit --new -- -n", "git commit -e -m 'a --no-verify b'", "git commit -m 'a --no-verify b' -n", "git x -m --no-verify"},
			Ask: {"git commit -m $x", `git commit -m x "$y"`},
			Allow: {"git push -n", "git merge -n x", "git add -n .", "git commit -- -n", `git commit -m "$x"`, `git -C d commit -am "$x: ban --no-verify here"`,
				"git commit -m \"$(cat <<'E'\nBan --no-verify here\nE\n)\"", "git tag -m 'a --no-verify b' v1", "git stash -m 'a --no-verify b'", "git merge -m 'a --no-verify b' x"},
		},
		"git branch -D *, git branch --delete --force *": {
			Deny:  {"git branch -D x", "git branch -df x", "git branch x --del --forc", "git branch -qD x"},
			Allow: {"git branch -d x", "git branch -f x", "git branch -M x"},
		},
		"git branch -d *":                {Deny: {"git branch -D x", "git branch --delete x"}, Allow: {"git branch -m x"}},
		"git worktree remove --force *":  {Deny: {"git worktree remove x -f"}, Allow: {"git worktree add -f x", "git worktree remove x"}},
		"git -C * reset --hard *":        {Deny: {"git -C x reset -q --ha"}, Allow: {"git reset --hard"}},
		"git push origin main *":         {Deny: {"git push origin +main", "git push -u origin main", "git push origin :main"}, Allow: {"git push origin other"}},
		"git push --force origin main":   {Deny: {"git push origin +main", "git push origin main -f"}, Ask: {`git push -f origin "$b"`}, Allow: {"git push origin +other"}},
		"git add * && git commit -n *":   {Deny: {"git add . && git commit -m x --no-verify"}, Allow: {"git add . && git commit -m -n"}},
		"git commit *WIP*":               {Deny: {"git commit -m 'a --force WIP'"}, Ask: {`git commit "$x"`}},
		"git commit *--wip--*":           {Deny: {"git commit -m --wip--"}},
		"git commit -m --no-verify *":    {Deny: {"git commit -m --no-verify", "git commit --message=--no-verify"}, Allow: {"git commit -m x"}},
		"git commit -m secret":           {Ask: {`git commit -m "$x"`}},
		"git checkout -- *":              {Deny: {"git checkout -- ."}, Allow: {"git checkout main"}},
		"shred *":                        {Deny: {"git rebase -ix 'shred x' a", "git rebase --exe 'shred x' a", "git rebase -x'shred x'", "git rebase $a -x 'shred x'", `git commit -m "$(shred x)"`}},
		"git config --global *":          {Deny: {"git config --glob a b", "git config set --global a b"}, Allow: {"git config a b"}},
		"git log --output *, git log -p": {Allow: {"git log -m --oneline"}},
	} {
		for _, rule := range list(rules) {
			t.Run(rule, func(t *testing.T) { check(t, commands(Allow, "", "", rule), cases) })
		}
	}
}

func TestARuleForTheLeaseSetsItApartFromForce(t *testing.T) {
	check(t, commands(Allow, "git push --force-with-lease origin topic *", "git push --force-with-lease fork *", "git push --force *"), want{
		Allow: {"git push --force-with-lease origin topic"},
		Ask:   {"git push fork x --force-with-lease"},
		Deny:  {"git push --force-with-lease origin main", "git push --force-with-lease origin topic -f", "git push --force-with-lease origin topic +main"},
	})
}

func TestAllowRulesTakeNoOtherSpelling(t *testing.T) {
	check(t, commands("", "git push --dry-run *, git branch -d *", "", ""), want{Ask: {"git push -n", "git branch -D x"}})
}
