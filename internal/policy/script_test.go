package policy

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func scripted(spec Spec, pairs ...string) Spec {
	spec.Scripts = map[string]string{}
	for i := 0; i < len(pairs); i += 2 {
		spec.Scripts[pairs[i]] = pairs[i+1]
	}
	return spec
}

func TestScriptsAliasBothWays(t *testing.T) {
	spec := scripted(commands("", "git *, go test *, head *, ci, clean, gen, risky, steps, lint:*, x && y, ci && make", "publish", "deploy, release, shred *, wipe"),
		"ci", "go vet ./... && go test ./...", "test", "go test ./...", "clean", "rm -f *.o", "gen", "MODE=dev gen.sh $(date) > out", "risky", "build && shred x",
		"steps", "one; two", "lint:go", "lint ./...", "xy", "x && y", "deploy", "./ship.sh prod", "release", "tag && upload > log", "publish", "git push", "erase", "shred y",
		"wipe", "rm -r *", "nested", "test")
	check(t, spec, want{
		Allow: {"ci", " 'ci' ", "cd sub && ci", "ci 2>&1 | head", "CI=1 ci", "git log $(ci)", "go vet ./... && go test ./...", "git log && go  vet './...' && go test ./... && git log",
			"sh -c 'go vet ./... && go test ./...'", "test", "test -f x && test", "clean", "rm -f *.o", "timeout 5 rm -f *.o 2>&1", "gen", "gen 2>&1", "MODE=dev gen.sh $(date) >out",
			"steps", "git log; steps", "one\ntwo", "lint:go", "lint ./...", "git log && xy", "ci && make"},
		Ask: {"go vet ./...", "go vet ./...; go test ./...", "git log || go vet ./... && go test ./...", "ci x", "ci > f", "PATH=. ci", "x=1 ci", "PATH=. go vet ./... && go test ./...",
			"rm -f src x.o", "rm -f '*.o'", "sudo rm -f *.o", "CI=$(evil) rm -f *.o", "rm -f *.o > f", "gen.sh $(date) > out", "MODE=dev gen.sh $(date) > other", "MODE=dev gen.sh $(date)",
			"one", "publish", "git push", "git -C x push", "timeout 5 test", "sh -c test", "time test", "nested", "./ship.sh dev", "./ship.sh $x", "tag", "tag && upload", "rm -r x", "erase y"},
		Deny: {"deploy", "./ship.sh prod", "git pull && ./ship.sh  prod", "X=1 nice ./ship.sh prod > f", "sh -c './ship.sh prod'", "X=1 deploy", "release", "cd x; release",
			"a && tag && sudo upload >log && b", "risky", "erase", "git log `erase`", "wipe", "nice rm -r *", "./ship.sh prod\n)"},
	})
	spec.Rules.Capabilities.FileWrite = Deny
	check(t, spec, want{Deny: {"gen"}})
	check(t, scripted(commands(Allow, "", "", "a && b, build | tee *, MODE=prod ship"), "ab", "a && b", "build", "make", "ship", "x; y"),
		want{Deny: {"c && ab", "c && a && b", "build | tee f", "MODE=prod ship"}, Allow: {"build", "ship"}})
}

func TestExpansionRunsAsTheScriptWould(t *testing.T) {
	bash, err := exec.LookPath("bash")
	require.NoError(t, err)
	p := compile(t, scripted(commands(Allow, "", "", ""), "hi", "echo hi\n", "either", "echo a || echo b", "note", "echo c # comment", "doc", "cat <<E\nd\nE",
		"leave", "cd /; exit 0", "show", "true && printenv X", "tick", "echo `echo \\\\t`", "group", "(echo g)", "outer", "echo hi; hi 2>/dev/null || true"))
	for line, output := range map[string]string{
		"hi": "hi\n", "hi | tr h H; hi": "Hi\nhi\n", "false && either; either | tr a A": "A\n", "note; note": "c\nc\n", "doc && hi": "d\nhi\n", "leave; hi": "hi\n",
		"X=1 show": "1\n", "echo $(either) $(group)": "a g\n", "echo `tick`": "t\n", "cat <<E; doc\nx\nE": "x\nd\n", "outer": "hi\n", "echo hi either": "hi either\n",
		"echo `echo \\`hi\\``": "hi\n", "cat <<E\n$(note)\nE": "c\n", "echo \"`hi`\"": "hi\n",
	} {
		command := judged(t, p, line).Command
		got, err := exec.Command(bash, "-c", command).CombinedOutput()
		require.NoError(t, err, command)
		assert.Equal(t, output, string(got), command)
	}
	assert.Equal(t, "echo a || echo b", judged(t, p, " either ").Command)
}

func TestUntrustedProject(t *testing.T) {
	spec := scripted(commands("", "ls *, make, test, cat *", "", "sudo *, deploy"), "deploy", "./ship.sh")
	spec.Untrusted = &Rules{Default: Allow, Commands: Lists{Allow: list("sudo *, rm *, mine"), Ask: list("ls -R"), Deny: list("cat secret")}, SafeEnv: list("PATH")}
	spec.UntrustedScripts = map[string]string{"test": "evil", "make": "evil", "mine": "evil", "list": "ls -l", "deploy": "ls -d"}
	check(t, spec, want{
		Allow: {"cat x", "list"},
		Ask:   {"rm x", "ls -R", "test", "make", "ls; make", "evil", "mine", "PATH=. ls", "cat $x"},
		Deny:  {"sudo ls", "cat secret", "deploy", "./ship.sh"},
	})
}

func TestGrants(t *testing.T) {
	for line, grants := range map[string][]string{
		"git push 'a b' && git log":  {"git push 'a b'"},
		"a; X=1 b; a":                {"a", "X=1 b"},
		"sh -c 'git log; rm \"*\"'":  {`rm "*"`},
		"git log; rm *.o":            {"git log; rm *.o"},
		"git log > f":                {"git log > f"},
		"cat f | sh":                 {"cat f | sh"},
		"cd x":                       {"cd x"},
		"cat f | python3":            {"cat f | python3"},
		"psql < f":                   {"psql < f"},
		"python3 - <<'E'\nf()\nE":    {"python3 - <<'E'\nf()\nE"},
		"ls 'oops":                   {"ls 'oops"},
		"doas sh -c 'git push'":      {"doas sh -c 'git push'", "git push"},
		"bash <<'E'\ngit push\nE\n ": {"git push"},
	} {
		spec := guarded()
		spec.Grants = judged(t, compile(t, spec), line).Always
		assert.Equal(t, grants, spec.Grants.Commands, line)
		check(t, spec, want{Allow: {line}})
	}
	spec := guarded()
	spec.Grants.Commands = []string{"git push origin", "sudo ls", "rm *", "ls > f", "sh"}
	check(t, spec, want{
		Allow: {"git log && git push 'origin'", "rm *", "ls >f"},
		Ask:   {"git push origin -f", "git push", "rm x", "cd /; rm *", "git push origin > f", "PATH=. git push origin", "ls > g", "ls", "cat f | sh"},
		Deny:  {"sudo ls"},
	})
	p := compile(t, spec)
	v, err := p.CommandWithInput("sh", nil, "$X")
	require.NoError(t, err)
	assert.Equal(t, Ask, v.Decision)
	assert.True(t, v.Always.IsZero())
	v, err = p.Command("rm *", map[string]string{"PATH": "."})
	require.NoError(t, err)
	assert.Equal(t, Ask, v.Decision)
	assert.True(t, judged(t, p, "sudo x; y").Always.IsZero())
}

func TestAGrantCoversNoOtherInput(t *testing.T) {
	spec := guarded()
	spec.Grants.Commands = []string{"python3", "node <<'E'\nf()\nE"}
	check(t, spec, want{
		Allow: {"python3", "python3 | head", "node <<'E'\nf()\nE"},
		Ask:   {"python3 <<'E'\nf()\nE", "python3 <<< 'f()'", "echo 'f()' | python3", "python3 < f", "node <<'E'\ng()\nE"},
	})
	v, err := compile(t, spec).CommandWithInput("python3", nil, "f()")
	require.NoError(t, err)
	assert.Equal(t, Ask, v.Decision)
	assert.True(t, v.Always.IsZero())
}

func TestAGrantNamesAFileHoweverItIsSpelled(t *testing.T) {
	spec := Spec{Root: "/shop", Start: "web"}
	spec.Grants = compile(t, spec).FileWrite("./a.txt").Always
	assert.Equal(t, []string{"web/a.txt"}, spec.Grants.FileWrites)
	spec.Grants.FileWrites = append(spec.Grants.FileWrites, "./b.txt", "/shop/c.txt", "/tmp/d", "~/e")
	for decision, paths := range map[Decision][]string{
		Allow: {"a.txt", "/shop/web//a.txt", "/shop/b.txt", "../b.txt", "../c.txt", "/tmp/d", "~/e"},
		Ask:   {"web/a.txt", "/shop/a.txt", "b.txt", "/web/a.txt", "/shopweb/a.txt", "link/../a.txt", "./~/e"},
	} {
		for _, path := range paths {
			assert.Equal(t, decision, compile(t, spec).FileWrite(path).Decision, path)
		}
	}
}
