package policy

import (
	"strings"
	"testing"
)

// harmlessWrappers are those that every rule sees through.
func harmlessWrappers() []string {
	return []string{
		"timeout 5", "timeout -k 1 -s KILL 5s", "timeout --signal=KILL --foreground -- 5", "timeout -sKILL --kill-after 1 5", "time", "time -p", "/usr/bin/time -v", `\time -f %e`,
		"nice", "nice -n 5", "nice -n -5", "nice -10", "nice --adjustment=5", "nohup", "stdbuf -oL -e 0", "command", "command -p", "command --", "exec", "exec -a x",
		"xargs", "xargs -0r -n 1 -P4", "xargs -I {}", "xargs -i", "xargs -d , --max-args 2", "env", "env CI=1",
	}
}

// opaqueWrappers are those that only deny and ask see through.
func opaqueWrappers() []string {
	return []string{
		"sudo", "sudo -u root -E", "sudo -nu root X=1", "sudo --user root --", "doas", "doas -u root", "watch", "watch -n 1 -d", "watch -x", "setsid", "setsid -f",
		"flock /tmp/l", "flock -w 5 -n /tmp/l", "npx", "npx -y -p pkg", "npx --new-option", "uv run", "uv -q --directory x run --with y --frozen", "uv run --new-option value",
		"pnpm exec", "pnpm -r --filter x exec", "pnpm exec --", "find . -name x -exec", "find . -execdir", "find . -exec true ';' -ok", "builtin command",
		"timeout --new-option 5", "timeout --new-option value 5", "timeout -Z 5", "nice -Z", "nohup --x", "stdbuf -Z", "command -Z", "exec -Z", "xargs -Z", "xargs --process-slot-var PATH",
		"/usr/bin/time -o f", "./timeout 5", "/opt/bin/env", "env X=1",
	}
}

func prefixed(prefixes []string, command string) []string {
	var lines []string
	for _, prefix := range prefixes {
		lines = append(lines, prefix+" "+command)
	}
	return lines
}

func TestWrappers(t *testing.T) {
	both := append(harmlessWrappers(), opaqueWrappers()...)
	check(t, commands("", "ls *", "", ""), want{
		Allow: prefixed(harmlessWrappers(), "ls -l"),
		Ask:   append(prefixed(opaqueWrappers(), "ls -l"), prefixed(both, "unlisted")...),
	})
	check(t, commands(Allow, "", "git push *", "shred x"), want{
		Deny: prefixed(both, "shred x"), Ask: prefixed(both, "git push"), Allow: prefixed(both, "ls a shred x"),
	})
	check(t, commands(Allow, "", "", "shred *"), want{
		Deny: {"flock l -c 'ls; shred x'", "watch 'ls | shred x'", "watch shred $x", "npx -c 'shred x'", "pnpm -c exec 'ls; shred x'", "find . -exec shred {} +",
			`find . -exec sh -c 'shred {}' \;`, "find . -exec ls {} + -exec shred {} +", "time X=1 shred x", "time -- shred x", "sudo nice env X=1 /x/shred y"},
		Allow: {"uv add shred", "pnpm add shred", "find . -name shred", "sudo -u shred ls", "flock shred ls", "timeout", "xargs", "watch 'ls /bin/shred'", "flock 9"},
	})
}

func TestWrapperIsMatchedAsWrittenToo(t *testing.T) {
	check(t, commands("", "sudo ls *, npx *, bash -c *, make", "nohup *", "shred *, time *"), want{
		Allow: {"sudo ls", "npx tsc", "timeout 5 npx tsc", "bash -c 'a; b'"},
		Ask:   {"sudo cat", "nohup make", "bash -c 'nohup x'", "bash -c 'a > f'", "xargs make", "xargs -I{} -n2 make"},
		Deny:  {"npx shred", "bash -c 'a; shred x'", "time make"},
	})
}

func TestPaths(t *testing.T) {
	check(t, commands("", "ls *, ./run.sh *", "", "sudo *"), want{
		Allow: {"/bin/ls", "/usr/bin/ls -l", "./run.sh", "'/bin/'ls"},
		Ask:   {"./ls", "/usr/local/bin/ls", "/bin/../tmp/ls", "/usr/bin/x/ls", "bin/ls", "~/bin/ls", "run.sh", "sudo/", "sudo/x"},
		Deny:  {"/usr/bin/sudo ls", "./sudo", "../x/sudo ls", "~/bin/sudo ls"},
	})
}

func TestShellsWithFixedText(t *testing.T) {
	fill := func(text string, shapes ...string) (lines []string) {
		for _, shape := range shapes {
			lines = append(lines, strings.ReplaceAll(shape, "TEXT", text))
		}
		return lines
	}
	harmless := []string{"sh -c 'TEXT'", `bash -lc "TEXT"`, "bash -euo pipefail -c 'TEXT' name $x", "/bin/sh -c -- 'TEXT'", "bash --login -c -e 'TEXT'", "eval 'TEXT'",
		"eval -- 'TEXT'", "CI=1 timeout 5 sh -c 'TEXT'", `sh -c "eval 'TEXT'"`, "xargs sh -c 'TEXT'", "bash <<< 'TEXT'"}
	opaque := []string{"PATH=. sh -c 'TEXT'", "./sh -c 'TEXT'", "doas sh -c 'TEXT'", "bash --rcfile x -ic 'TEXT'", "zsh -c 'TEXT'", "bash -O extglob -c 'TEXT'"}
	check(t, guarded(), want{
		Allow: append(fill("cd x && git log | head", harmless...), "eval git log"),
		Ask:   append(fill("git log; unlisted", harmless...), fill("git log", opaque...)...),
		Deny:  append(fill("git log; sudo ls", append(harmless, opaque...)...), "eval sudo ls", "eval echo ';' sudo ls"),
	})
}

func TestGitOptions(t *testing.T) {
	harmless := []string{"git -C sub", "git --no-pager", "git -C a -C b --no-pager", `git -C "$dir"`, "/usr/bin/git -C push"}
	opaque := []string{"git -c a=b", "git --git-dir=x", "git --git-dir x --work-tree y", "git -p", "git --bare", "git -C a -c a=b", "git --exec-path=x", "git --new-option"}
	check(t, commands("", "git log *", "", "git push *"), want{
		Allow: prefixed(harmless, "log"), Ask: prefixed(opaque, "log"), Deny: prefixed(append(harmless, opaque...), "push origin"),
	})
	check(t, commands(Allow, "", "", "git push *"), want{Allow: {"git -C push log", "git log push", "git --version", "git -c push log"}})
}

func TestShortFlags(t *testing.T) {
	deny := "rm -rf build, rm -r -f /*, cp -af *, mv -fn a b, chmod -Rf 777 *, chown -hR *, git clean -fdx *, git push -f *, tar -xf *"
	check(t, commands(Allow, "", "", deny), want{
		Deny: {"rm -fr build", "rm -r -f build", "rm -f -r build", "rm build -rf", "rm -rf -- build", "rm -rf /x", "rm -vfr /x", "sudo /bin/rm -fr build", "xargs rm -fr build",
			"cp -fa a b", "cp -f -v -a a b", "mv -n -f a b", "chmod -fR 777 x", "chown -R -h u x", "git clean -xdf", "git -C x clean -d -f -x .", "git push origin -f", "git push -uf origin"},
		Allow: {"rm -r build", "rm -f build", "rm -fr other", "rm -- -rf build", "rm -fr build x", "git clean -fd", "git push origin", "git log -f push", "tar -fx a", "cp -a a b"},
	})
	check(t, commands(Allow, "", "", "git -c *, git log -p"), want{Deny: {"git -c a=b log"}, Allow: {"git switch -c new", "git -p log"}})
	check(t, commands("", "rm -rf build, git clean -fd", "", ""), want{Allow: {"rm -rf build"}, Ask: {"rm -fr build", "rm -r -f build", "git clean -df"}})
}
