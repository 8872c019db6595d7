package policy

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv/property"
)

func TestWrappingNeverLoosens(t *testing.T) {
	policies := []*Policy{
		compile(t, commands(Allow, "", "git push *", "shred *, rm -rf build")),
		compile(t, commands(Ask, "*", "git push *", "shred *, rm -rf build")),
	}
	// find and watch read some of the words after them, so not every command survives them unchanged.
	prefixes := slices.DeleteFunc(append(harmlessWrappers(), opaqueWrappers()...), func(s string) bool {
		return strings.HasPrefix(s, "find") || strings.HasPrefix(s, "watch") || strings.HasPrefix(s, "xargs -I") || s == "xargs -i"
	})
	shapes := slices.DeleteFunc(constructs(), func(s string) bool { return strings.ContainsAny(s, "`\n'@") })
	property.Check(t, func(t *rapid.T) {
		p := rapid.SampledFrom(policies).Draw(t, "policy")
		line := rapid.SampledFrom([]string{"shred x", "/x/shred", "rm -fr build", "git -c a=b push", "$X"}).Draw(t, "command")
		before, err := p.Command(line, nil)
		require.NoError(t, err)
		simple := true
		for range rapid.IntRange(1, 5).Draw(t, "layers") {
			switch kind := rapid.IntRange(0, 2).Draw(t, "kind"); {
			case kind == 0 && simple:
				line = rapid.SampledFrom(prefixes).Draw(t, "wrapper") + " " + line
			case kind == 1:
				line, simple = rapid.SampledFrom([]string{"sh -c ", "bash -lc ", "eval ", "watch ", "flock l -c "}).Draw(t, "shell")+quote(line), true
			default:
				line, simple = strings.ReplaceAll(rapid.SampledFrom(shapes).Draw(t, "construct"), "CMD", "{ "+line+"; }"), false
			}
			after, err := p.Command(line, nil)
			require.NoError(t, err)
			require.GreaterOrEqual(t, after.Decision.rank(), before.Decision.rank(), line)
		}
	})
}

func TestBothMatchersAgree(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		g := newGlob(rapid.StringOfN(rapid.SampledFrom([]rune("ab *")), 0, 6, -1).Draw(t, "glob"))
		s := rapid.StringOfN(rapid.SampledFrom([]rune("ab ")), 0, 6, -1).Draw(t, "text")
		require.Equal(t, g.matches(s), g.accepts(g.feed(g.start(), s)))
	})
}

func TestLimits(t *testing.T) {
	p := compile(t, scripted(guarded(), "big", "echo "+strings.Repeat("x", 1000)))
	nest := func(before, after string, n int) string {
		return strings.Repeat(before, n) + "echo" + strings.Repeat(after, n)
	}
	for name, line := range map[string]string{
		"long": "echo " + strings.Repeat("x", MaxCommand), "substitutions": nest("echo $(", ")", MaxDepth+1), "very deep": nest("$(", ")", 50_000),
		"unclosed": nest("echo $(", "", 50_000), "subshells": nest("( ", " )", 100), "ifs": nest("if true; then ", "; fi", 100), "parameters": nest("${x:-", "}", 100),
		"arithmetic": "echo $((" + nest("(", ")", 50_000) + "))", "wrappers": nest("nice ", "", 100), "evals": nest("eval ", "", 100),
		"forks": nest("npx --x npx ", "", 30) + strings.Repeat("x", 20_000), "expansion": strings.Repeat("big;", 2000), "inside a shell": "sh -c '" + nest("$(", ")", 20_000) + "'",
	} {
		_, err := p.Command(line, nil)
		require.ErrorIs(t, err, errs.LimitExceeded, name)
	}
	for _, program := range list("watch, env, sudo, xargs, flock, git, npx, pnpm -c exec, make") {
		_, err := p.Command(program+strings.Repeat(" -Z x@1", 20_000), nil)
		require.ErrorIs(t, err, errs.LimitExceeded, program)
	}
	for name, line := range map[string]string{
		"at the depth": nest("echo $(", ")", MaxDepth), "at the length": "echo " + strings.Repeat("x", MaxCommand-5), "chain": nest("echo && ", "", 2000),
		"pipeline": nest("echo | ", "", 2000), "elifs": "if true; then :; " + strings.Repeat("elif true; then echo; ", 200) + "fi",
		"heredoc": "cat <<'E'\n" + strings.Repeat("$( ( { ` sudo ls\n", 20_000) + "E", "words": "git log" + strings.Repeat(" $x", 50_000),
	} {
		assert.Equal(t, Allow, judged(t, p, line).Decision, name)
	}
}

func FuzzCommand(f *testing.F) {
	for _, seed := range slices.Concat(constructs(), prefixed(append(harmlessWrappers(), opaqueWrappers()...), "ci")) {
		f.Add(seed)
	}
	p := compile(f, scripted(guarded(), "ci", "make && git log # all", "one", "make"))
	f.Fuzz(func(t *testing.T, line string) {
		v, err := p.Command(line, nil)
		if err != nil {
			require.ErrorIs(t, err, errs.LimitExceeded)
			return
		}
		require.NotEmpty(t, v.Deciding())
		if after, err := p.Command("sudo ls\n"+line, nil); err == nil {
			require.Equal(t, Deny, after.Decision)
		}
		// Any text is also a pattern and a script.
		own := compile(t, scripted(Spec{Rules: Rules{Commands: Lists{Allow: []string{line}, Ask: []string{line + " *"}}}}, "s", line))
		own.Warnings()
		_, _ = own.Command("s; "+line, nil)
	})
}

func BenchmarkCommand(b *testing.B) {
	p := compile(b, scripted(guarded(), "ci", "go vet ./... && go test ./...", "deploy", "./ship.sh prod"))
	for _, c := range []struct{ name, line string }{
		{"simple", "git status"},
		{"everyday", "cd sub && CI=1 timeout 60 go test ./... 2>&1 | head -5"},
		{"script", "cd sub && ci"},
		{"heredoc320KB", "cat > f <<'EOF'\n" + strings.Repeat("fifteen letters\n", 20_000) + "EOF"},
		{"nested50000", strings.Repeat("$(", 50_000)},
	} {
		b.Run(c.name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				_, _ = p.Command(c.line, nil)
			}
		})
	}
}
