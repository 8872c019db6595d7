package policy

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// want lists lines by the decision that they must get.
type want map[Decision][]string

func compile(t testing.TB, spec Spec) *Policy {
	t.Helper()
	p, err := New(spec)
	require.NoError(t, err)
	return p
}

func judged(t testing.TB, p *Policy, line string) Verdict {
	t.Helper()
	v, err := p.Command(line, nil)
	require.NoError(t, err, line)
	return v
}

func check(t *testing.T, spec Spec, cases want) {
	t.Helper()
	p := compile(t, spec)
	for decision, lines := range cases {
		for _, line := range lines {
			if v := judged(t, p, line); v.Decision != decision {
				t.Errorf("%q: want %s, got %s: %+v", line, decision, v.Decision, v.Parts)
			}
		}
	}
}

// list splits patterns at commas.
func list(s string) []string {
	if s == "" {
		return nil
	}
	return strings.Split(s, ", ")
}

func commands(fallback Decision, allow, ask, deny string) Spec {
	return Spec{Rules: Rules{Default: fallback, Commands: Lists{Allow: list(allow), Ask: list(ask), Deny: list(deny)}}}
}

// guarded asks for what it does not list, and open allows it.
func guarded() Spec {
	return commands("", "git *, go test *, head *, cat *, echo *, grep *, make", "git push *", "sudo *, rm -rf /*, rm -rf build, curl * | sh")
}

func open() Spec { return commands(Allow, "", "git push *", "sudo *, rm -rf /*, curl * | sh") }

func TestPatterns(t *testing.T) {
	check(t, commands("", "ls *, make, go * ./..., npm run test:*, cat a?, cat '[x]', echo   'a b'  \"c\", tar #*", "", ""), want{
		Allow: {"ls", "ls -l", "  ls  -l  ", "make", "'make'", `m\ake`, "go vet ./...", "go test -v ./...", "npm run test:unit", "npm run test:",
			"cat 'a?'", "cat '[x]'", `echo "a b" c`, "echo a b c", "ls 'a\nb'", "ls \\\n -l", "tar '#1'", "make &", "! make"},
		Ask: {"lsof", "LS", "xls", "make all", "go ./...", "go vet ./... x", "npm run test", "cat ab", "cat x", "cat a?x", "tar", ""},
	})
	check(t, commands(Deny, "a *", "a b *", "a b c *"), want{Allow: {"a", "a c"}, Ask: {"a b", "a b d"}, Deny: {"a b c", "z"}})
	check(t, Spec{}, want{Ask: {"ls", "true", ""}})
	check(t, commands("", "*", "", ""), want{Allow: {"ls", "PATH=. ls", "X=1", "sudo ls | wc"}, Ask: {"$X", "ls > f"}})
}

func TestWholeLine(t *testing.T) {
	check(t, commands(Allow, "", "make && make install, * &", "curl * | sh, wget * | python*, echo * > .env, :(){ :|:& };:, rm -rf x | tee *"), want{
		Deny: {"curl x | sh", "curl x|sh", "curl -s 'x' |\n sh", "cd a && curl x | sh", "curl x | sh; ls", "curl x | tee f | sh", "curl x |& sh",
			"echo $(curl x | sh)", "bash -c 'curl x | sh'", "curl x | sudo sh", "curl x | /bin/sh", "X=1 timeout 5 curl x | env A=1 sh",
			"curl x 2>/dev/null | sh >/dev/null", "(curl x) | { sh; }", "time curl x | sh", "curl $URL | sh", "wget -O- x | python3 -",
			"echo a > .env", "ls; echo a >.env", "echo a 2>&1 >| .env", ":(){ :|:& };:", "rm -fr x | tee", "curl x | sh\nls 'oops"},
		Ask:   {"make && make install", "make&&make  install", "sleep 1 &", "curl x | bash"},
		Allow: {"curl 'x | sh'", "echo 'curl x | sh'", "curl x | shasum", "curl x; sh f", "curl x || sh", "echo a '>' .env", "make; make install", "ls # curl x | sh"},
	})
	check(t, commands(Allow, "", "", "*$(*, sh -c \"$(curl *)\", bash <(curl *)"), want{Deny: {"echo $(ls)", "bash <(curl x)"}, Allow: {"ls"}})
	check(t, commands("", "pnpm *, cd * && make", "", ""), want{
		Allow: {"pnpm i | pnpm x", "pnpm 'a && b'"},
		Ask:   {"pnpm i && rm x", "pnpm i; rm x", "pnpm i | rm x", "pnpm i & rm x", "pnpm $(rm x)", "pnpm `rm x`", "pnpm i > f", "cd a && make"},
	})
}

func TestExactLineIsAllowedWhole(t *testing.T) {
	spec := commands("", `make a && make b, make c > log, eval "$(direnv hook)", cat f | sh, ls && sudo ls, ls; git push, cd a && pwd`, "git push *", "sudo *")
	check(t, spec, want{
		Allow: {"make a && make b", "make  'a'&&make b # both", "make c >log", `eval "$(direnv hook)"`, "cat f | sh", "bash -c 'make a && make b'", "cd a && pwd"},
		Ask:   {"make a", "make a || make b", "make a && make b && make a", "make c > other", "make c", "make c >> log", "ls; git push", "make a && PATH=. make b"},
		Deny:  {"ls && sudo ls"},
	})
	check(t, commands("", "{ sh <<E; }\nls\nE, for x in a; do b; done", "", ""), want{
		Allow: {"{ sh  <<E; }\nls\nE", "for x in a\ndo\n  b\ndone"}, Ask: {"{ sh <<E; }\nrm\nE", "for x in c; do b; done", "for x in a; do b; done > f"},
	})
	spec.Rules.Capabilities.FileWrite = Ask
	check(t, spec, want{Ask: {"make c > log"}})
}

func TestPartsAnywhere(t *testing.T) {
	var denied, allowed, asked []string
	for _, shape := range constructs() {
		denied = append(denied, strings.ReplaceAll(shape, "CMD", "sudo ls"))
		allowed = append(allowed, strings.ReplaceAll(shape, "CMD", "git status"))
		asked = append(asked, strings.ReplaceAll(shape, "CMD", "unlisted"))
	}
	check(t, guarded(), want{Deny: denied, Allow: allowed, Ask: asked})
}

// constructs are the places for a command in a line whose other parts [guarded] allows.
func constructs() []string {
	return []string{
		"echo; CMD", "echo && CMD", "echo || CMD", "echo | CMD", "CMD & echo", "echo\nCMD", "( CMD )", "{ CMD; }", "! CMD", "time { CMD; }",
		"if CMD; then echo; fi", "if true; then echo; elif false; then echo; else CMD; fi", "while CMD; do echo; done", "until false; do CMD; done",
		"for x in a; do CMD; done", "for x in $( CMD); do echo; done", "for ((i=0; i<$( CMD); i++)); do echo; done", "select x in a; do CMD; done",
		"case a in a) CMD;; esac", "case $( CMD) in a) echo;; esac", "case a in $( CMD)) echo;; esac", "f() { CMD; }", "function f { CMD; }",
		"coproc { CMD; }", "echo $( CMD)", `echo "$( CMD)"`, "echo `CMD`", "cat <( CMD)", "echo >( CMD)", "echo > >( CMD)", "cat < <( CMD)",
		"echo ${x:-$( CMD)}", `echo "${x/a/$( CMD)}"`, "echo ${x[$( CMD)]}", "echo ${x:$( CMD):1}", "echo $(( $( CMD) + 1 ))", "(( $( CMD) ))",
		"cat <<EOF\n$( CMD)\nEOF", "cat <<-EOF\n\t`CMD`\n\tEOF", "cat <<< $( CMD)", "cat < $( CMD)", "x=$( CMD)", "x=(a $( CMD))", "x[$( CMD)]=1",
		"CI=$( CMD) echo", "export x=$( CMD)", "local x=$( CMD)", "[[ -n $( CMD) ]]", "[[ a == @(b|$( CMD)) ]]", "echo $(( '$( CMD)' ))",
		`echo "${x:-'$( CMD)'}"`, "cat <<EOF\n${x:-'$( CMD)'}\nEOF", "echo ${x['$( CMD)']}", "echo \"$(cat <<EOF\n$( CMD)\nEOF\n)\"",
	}
}

func TestTextIsNoCommand(t *testing.T) {
	check(t, commands("", "git *, echo *, python *, say hello there", "", "sudo *"), want{
		Allow: {"echo # ; sudo ls", "echo 'sudo ls'", `echo "a; sudo ls"`, `echo '$(sudo ls)'`, `echo "\$(sudo ls)"`, `echo \; sudo ls`, "echo ${x:-'$(sudo ls)'}",
			"python <<'EOF'\n$(sudo ls)\nEOF", "python <<\\EOF\n`sudo ls`\nEOF", "python <<\"E\"OF\n$(sudo ls)\nEOF", "python <<EOF\nsudo ls \\$(sudo ls)\nEOF",
			"git commit -m \"$(cat <<'EOF'\nsudo $(sudo ls)\nEOF\n)\"", "say \"$(cat <<'EOF'\nhello there\nEOF\n)\"", "say hello there 2>&1 </dev/null"},
		Ask: {"echo \"$(cat f <<'EOF'\nx\nEOF\n)\"", "echo \"$(cat <<'EOF' >f\nx\nEOF\n)\"", "say hello $there"},
		Deny: {`s"ud"o ls`, `\sudo ls`, `$'sudo' ls`, `$'\x73\165d\u006f' ls`, `$'sudo\0x' ls`, `$"sudo" ls`, "su\\\ndo ls", ">/dev/null sudo ls", "''sudo",
			"eval \"$(cat <<'EOF'\nsudo ls\nEOF\n)\"", "$(cat <<'EOF'\nsudo ls\nEOF\n)", "echo \"$(cat <<'EOF'; sudo ls\nx\nEOF\n)\""},
	})
}

func TestAssignments(t *testing.T) {
	spec := commands("", "git *, go*, FOO=1 make *, GOFLAGS=* vet", "NODE_ENV=production npm *", "sudo *, LD_PRELOAD=*")
	spec.Rules.SafeEnv = []string{"MINE", "APP_*"}
	cases := want{
		Allow: {"CI=1 TZ=$x git log", "env git log", "/usr/bin/env CI=1 git log", "FOO=1 make", "CI=1 FOO='1' make a", "env FOO=1 make", "FOO=1 timeout 5 make", "GOFLAGS=$x vet"},
		Ask: {"PATH=. git log", "env PATH=. git log", "CI=1 X=1 git log", "x=1 git log", "gopath=1 rm", "env -i git log", "env -u CI git log", "env - git log",
			"make", "FOO=2 make", "FOO=1 X=1 make", "CIX=1 git log", "env $x git log", "NODE_ENV=production npm i", "env"},
		Deny: {"X=1 sudo ls", "env X=1 sudo ls", "env -i -u A --chdir=/ X=1 sudo ls", "env - sudo ls", "env -S 'sudo ls'", "env -S'X=1 sudo' ls", "env -- X=$y sudo ls",
			"LD_PRELOAD=x git log", "CI=1 LD_PRELOAD=x git log", "env LD_PRELOAD=x git log"},
	}
	for name := range strings.FieldsSeq("CI NODE_ENV DEBUG TERM TZ LANG LC_ALL NO_COLOR GOOS GOARCH CGO_ENABLED RUST_LOG MINE APP_X") {
		cases[Allow] = append(cases[Allow], name+"=1 git log", "env "+name+"=1 git log", "export "+name+"=1; git log")
	}
	check(t, spec, cases)
	check(t, commands(Allow, "", "", "MODE=prod ship *"), want{
		Deny: {"CI=1 MODE=prod ship", "MODE=prod nice ship x", "MODE=prod sh -c ship"}, Ask: {"MODE=$m ship"}, Allow: {"ship", "MODE=dev ship", "MODE=$m ls"},
	})
}

func TestEnvArgumentIsAPrefix(t *testing.T) {
	p := compile(t, commands("", "git *, FOO=1 make, a && b, cd *", "", "MODE=prod ship"))
	for _, c := range []struct {
		want        Decision
		name, value string
		line        string
	}{
		{Allow, "CI", "1", "git log"}, {Allow, "CI", "1", "a && b"}, {Allow, "FOO", "1", "cd x && make"},
		{Ask, "PATH", ".", "git log"}, {Ask, "PATH", ".", "a && b"}, {Ask, "PATH", ".", "sh -c 'git log'"}, {Ask, "BASH_ENV", "x", "cd x"},
		{Ask, "x", strings.Repeat("y", 500), "git log"}, {Deny, "MODE", "prod", "git log; ship"},
	} {
		v, err := p.Command(c.line, map[string]string{c.name: c.value})
		require.NoError(t, err)
		assert.Equal(t, c.want, v.Decision, "%s %s", c.name, c.line)
	}
}

func TestNeutralParts(t *testing.T) {
	cases := want{}
	for _, part := range []string{
		"cd x", "cd $x", "pwd", "true", "false", ":", "test -f x", "[ -f x ]", "[[ -f x ]]", "((i++))", "read -r LINE", "exit 1", "wait", "command -v sudo",
		"set -e", "set -euo pipefail", "set +x -o errexit", "x=1", "x+=1 y=2", "x=(a b)", "CI=1", "export x=1 CI", "local x", "declare -a x=(1)", "readonly x=$y",
		"export 'x=1'", "/bin/true", "timeout 5 true", "CI=1 true", "for F in a; do :; done",
		"IFS= read -r f", "IFS=, read a b", "break", "continue 2", "return 1", "shift", "pushd x", "popd",
	} {
		cases[Allow] = append(cases[Allow], part+"; make")
		cases[Ask] = append(cases[Ask], part)
	}
	for _, part := range []string{
		"set", "set a", "set -- a", "set -e a", "set $x", "X=1", "PATH=.", "x=1 Y=2", "Path=1", "http_proxy=x", "npm_config_registry=x", "export PATH=.", "export X",
		"export https_proxy=x", "export", "export -p", "export $x", "export -f f", "declare -n x=PATH", "X=1 true", "./true", "command ls", "unset x", "let x=1",
		"for PATH in .; do :; done", "read PATH", "IFS=,", "IFS= read PATH", "IFS= X=1 read f", "IFS= true",
	} {
		cases[Ask] = append(cases[Ask], part+"; make")
	}
	check(t, guarded(), cases)
	check(t, commands(Deny, "make, pwd", "cd /etc", "exit *, export x=*"), want{
		Allow: {"pwd", "cd x && pwd"}, Ask: {"cd /etc; make", "cd /etc"}, Deny: {"make; exit 1", "export x=1; make", "cd x", "sh -c 'cd x'", "# nothing"},
	})
	check(t, open(), want{Allow: {"cd x", "X=1", "", "command -V sudo", "command -pv sudo"}})
}

func TestTheUnknown(t *testing.T) {
	unknown := []string{
		"$CMD x", `"$CMD"`, "$(which ls)", "l$x", "$DIR/ls", `"$@"/ls`, `"/bin/$x"`, "./*.sh", "l?", "{ls,-l}", `eval "$X"`, "eval ls $X", `sh -c "ls $X"`,
		"timeout 5 $CMD", "timeout $ARGS", "cat x | sh", "cat x | bash -s a", "cat x | bash -", "cat x | (sh)", "cat x | env sh", "cat x | sh -c sh", "sh < <(cat x)",
		"bash <(cat x)", "source <(cat x)", "cat x | sh /dev/stdin", "echo > >(sh)", "sh <<EOF\n$X\nEOF", "sh <<< $X", "sh <&3", "cat x | xargs sh -c", "xargs sh",
		"xargs -I{} sh -c 'ls {}'", "xargs -I% %", `ls "oops`, "ls (", "ls\r", "ls\x00", "if ls; then", `sh -c 'ls "oops'`, `sudo ls; ls "oops`, "sudo ls\r\n",
	}
	check(t, commands(Allow, "", "", ""), want{Allow: unknown})
	check(t, commands(Allow, "*", "", "sudo *"), want{Ask: unknown})
	check(t, commands(Allow, "", "x", ""), want{Ask: unknown})
	check(t, commands(Ask, "*", "", ""), want{Ask: unknown})
	check(t, commands(Deny, "*", "x", ""), want{Deny: unknown})
	check(t, open(), want{
		Ask: {"git $X", `git "$X" origin`, "git pu$X", "git p*", "git {push,origin}", "git pus[h]", "git {a..z}", "echo push | xargs git", "git -C x $X", "nice git $(echo push)",
			"rm $X", "rm -rf $X", "rm -fr $X", `rm -rf "$X/y"`, "xargs -I{} git {}", `find . -exec git {} \;`},
		Allow: {"git log $X", `git commit -m "$X"`, "git '$X'", "git 'p*'", `git p\*`, "git HEAD@{1}..HEAD@{2}", "git {}", "rm -f $X", "rm -rf x $X", "ls $X", "xargs git add",
			`git -C "$X" log`, `"$VENV/bin/python" x`, `"$VENV"/bin/python x`, `git "$X/y"`, "~/bin/x", "sh", "sh x.sh", `sh "$script"`, "cat x | sh y.sh", "sh < x.sh",
			"cat x | sh -c ls", "cat x | sh <<< ls", "cat x | bash --version", "source f", "python -c 'sudo ls'", "cat x | python", "sh <<EOF\nls \\$X\nEOF"},
		Deny: {`"$X/sudo" ls`, "!(sudo ls)", "sudo $X", "rm -rf /*", "rm -rf /$X", "$(sudo ls) x", "bash <<'EOF'\nsudo ls\nEOF", "sh -s <<-EOF\n\tsudo ls\n\tEOF", "sh <<< 'sudo ls'",
			"{ sh; } <<< 'sudo ls'", "xargs -I{} sh -c 'sudo ls {}'", "sudo ls\nls \"oops", "ls \"oops\nsudo ls", "sudo ls\nls\r", "ls\x00\nsudo ls",
			"for x in a; do sudo ls\ndone\n)", "sh -c 'sudo ls\n)'"},
	})
	check(t, commands(Deny, "git *, sh *", "git push *", ""), want{Deny: {"git $X", "git push\n)"}, Ask: {"git push $X"}, Allow: {"git log $X"}})
	check(t, commands(Allow, "", "", "git * --force, rm -rf $HOME"), want{Ask: {"git push $X"}, Deny: {"git $X --force", `rm -rf "$HOME"`}, Allow: {"git $X"}})
	check(t, guarded(), want{Allow: {"bash <<'EOF'\ngit status\nEOF"}, Ask: {"bash <<'EOF'\nls\nEOF", `"$X/git" status`, "git status\n)", "make $X", "make *"}})
}

func TestStandardInputOfAShell(t *testing.T) {
	p := compile(t, open())
	for line, decision := range map[string]Decision{"bash": Deny, "cd x && sh -s": Deny, "cat": Allow, "sh x.sh": Allow, "sh < f": Allow} {
		v, err := p.CommandWithInput(line, nil, "sudo ls")
		require.NoError(t, err)
		assert.Equal(t, decision, v.Decision, line)
	}
}

func TestRedirections(t *testing.T) {
	free := []string{"echo 2>&1", "echo >&2", "echo 2>&-", "echo 3>&1-", "echo >/dev/null", "echo &>'/dev/null'", "echo >/dev/stderr", "echo < f", "echo < $f", "echo <<< x", "echo <<E\nx\nE"}
	writes := []string{"echo > f", "echo >> f", "echo >| f", "echo 2> f", "echo &> f", "echo &>> f", "echo >& f", "echo <> f", "echo > $f", "echo {fd}> f", "> f", ": > f",
		"{ echo; } > f", "for x in a; do echo; done > f", "sh -c 'echo > f'", "echo $(echo > f)", "echo > /dev/null/../f", "echo <<E > f\nx\nE", "f() { echo; } > f"}
	network := []string{"echo > /dev/tcp/h/80", "echo < /dev/tcp/h/80", "echo 3<>/dev/udp/h/53", `echo > "/dev/tcp/$h/80"`}
	spec := commands("", "echo *", "", "")
	check(t, spec, want{Allow: free, Ask: append(writes, network...)})
	spec.Rules.Capabilities = Capabilities{FileWrite: Deny, Network: Allow}
	check(t, spec, want{Allow: append(free, network...), Deny: append(writes, "sudo sh -c 'echo > f'", "echo > f\n)")})
	spec.Rules.Capabilities = Capabilities{FileWrite: Allow, Network: Deny}
	check(t, spec, want{Allow: append(free, writes...), Deny: network, Ask: {"ls > f"}})
}

func TestVerdictListsEachPart(t *testing.T) {
	assert.Equal(t, []Part{
		{KindCommand, "cd a b", Allow, "neutral", "only steers the shell"},
		{KindCommand, "git log $X", Allow, "git *", `matches the allow rule "git *"`},
		{KindFileWrite, "> f", Ask, "default", "file_write is not set, and the default is ask"},
		{KindCommand, "X=1 sudo ls", Deny, "sudo *", `matches the deny rule "sudo *"`},
	}, judged(t, compile(t, guarded()), `cd 'a b' && git log "$X" >f; sh -c 'X=1 sudo ls'; X=1 sudo ls`).Parts)
}
