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
		"npm exec --", "npm -w a x -y", "pnpm dlx", "yarn exec", "yarn dlx -q", "bunx --bun", "uvx --from pkg", "poetry -C x run", "pipenv run", "bundle exec",
		"busybox", "ionice -c 3", "taskset -c 0", "strace -f -o log", "xvfb-run -a", "git bisect run",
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

func TestLongFlagsAndOtherSpellings(t *testing.T) {
	deny := "git push --force *, git reset --hard *, git commit --no-verify *, git clean -f *, rm -rf /*, chmod --recursive 777 *, git tag -a *--force*"
	check(t, commands(Allow, "", "", deny), want{
		Deny: {"git push origin main --force", "git push -u origin HEAD --force", "git push -f", "git -C x push -uf origin", "git reset HEAD~1 --hard",
			"git reset -q --hard", `git commit -m "$x" --no-verify`, "git clean --force -d", "rm -Rf /", "rm --recursive --force /x", "rm /x -R --force",
			"chmod -R 777 .", "git tag --force -a v1"},
		Ask: {`rm -Rf "$x"`},
		Allow: {"git push origin", "git push --follow-tags", "git reset --soft HEAD~1", "git reset -- --hard", "git commit -m 'not --no-verify'", "git log --hard",
			"rm --recursive /x", "rm -f R /x", "rm -f -- -R /x", "chmod -r 777 ."},
	})
	check(t, commands("", "rm -rf build, git push --dry-run *", "", ""), want{Ask: {"rm -Rf build", "git push origin --dry-run"}})
}

func TestOptionsBeforeOtherSubcommands(t *testing.T) {
	deny := "npm publish *, pnpm publish *, yarn publish *, cargo publish *, docker push *, kubectl delete *, terraform destroy *, make deploy *"
	check(t, commands(Allow, "", "", deny), want{
		Deny: {"npm -w a publish", "npm --prefix=sub publish", "npm --new-option x publish", "pnpm -r --filter a publish", "yarn --cwd a publish",
			"cargo +nightly publish", "cargo -q publish", "docker --context x push a", `kubectl -n "$ns" delete pod a`, "terraform -chdir=a destroy",
			"make -C sub deploy", "make -j4 deploy", "make -j 4 deploy", "npx npm@latest publish", "npx -y npm@10.1 publish"},
		Allow: {"npm -w publish test", "npm --version", "pnpm -r run publish", `kubectl -n "$ns" get pods`, `make -C "$dir" test`, `make -j "$n" test`,
			`docker --new-option "$x" ps`, "cargo +nightly", "npx @npm/x publish"},
	})
	check(t, commands("", "npm test *, make test", "", ""), want{Ask: {"npm --script-shell x test", "make -f x test"}})
}

func TestTextThatRunsLater(t *testing.T) {
	check(t, commands(Allow, "", "", "shred *"), want{
		Deny: {"trap 'shred x' EXIT", `trap -- "ls; shred $x" INT TERM`, "su -c 'shred x'", "su root -c 'shred x'", "npm exec -c 'shred x'",
			"git submodule foreach 'ls; shred x'", "git -C a submodule foreach --recursive shred x", "git rebase main -x 'shred x'", "git rebase --exec='shred x' main"},
		Ask:   {`trap "$cleanup" EXIT`},
		Allow: {`trap "kill $pid" EXIT`, "trap - EXIT", "trap '' INT", "trap", "git submodule update shred", "git rebase shred", "git bisect start shred"},
	})
	check(t, commands("", "ls *", "", ""), want{Ask: {"trap ls EXIT", "su -c ls"}})
}
