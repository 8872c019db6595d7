package config

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"sandbox-mcp/internal/support/errs"
)

func utf16(t *testing.T, order unicode.Endianness, text string) string {
	encoded, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text)
	require.NoError(t, err)
	return encoded
}

func TestAsPeopleSaveAndTypeIt(t *testing.T) {
	clean := sample(t)
	f := newFixture(t).named(clean)
	want := f.load().Config
	typed := strings.NewReplacer
	for name, text := range map[string]string{
		"byte-order mark": "\ufeff" + clean,
		"CRLF":            strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":              strings.ReplaceAll(clean, "\n", "\r"),
		"UTF-16LE":        utf16(t, unicode.LittleEndian, strings.ReplaceAll(clean, "\n", "\r\n")),
		"UTF-16BE":        utf16(t, unicode.BigEndian, clean),
		"document marks":  "%YAML 1.1\n---\n" + clean + "...\n",
		"empty documents": "---\n---\n" + clean + "---\n# end\n",
		"no last newline": strings.TrimSpace(clean),
		"indented":        "  " + strings.ReplaceAll(clean, "\n", "  \n  "),
		"tabs on blanks":  typed("\npolicy:", "\n\t\npolicy:", "\nhooks:", "\n\t# note\nhooks:").Replace(clean),
		"letter case":     typed(": ask", ": Ask", ": allow", ": ALLOW", "docker", "Docker", "longrunning", "long-running", "after-run", "after_run").Replace(clean),
		"lists of one":    typed("\n      - sudo", " sudo", "[data/]", "data/", "[./notify.sh]", "./notify.sh", "[registries]", "registries").Replace(clean),
		"units":           typed("2GiB", "2g", "1GiB", "1024 MB", "5GiB", "5Gi", "168h", "1 week", " 2h", " 1h60m").Replace(clean),
		"quotes":          typed(`"1"`, "1", "1024", `"1024"`, "5000", "5_000", "true", "Yes", "false", `"off"`).Replace(clean),
		"anchors":         typed("{file_write: allow, network: ask,", "{<<: [{file_write: allow, apply: deny}], network: *d,", "default: ask", "default: &d ask").Replace(clean),
		"JSON with tabs":  "\t" + strings.ReplaceAll(string(f.load().Report().Config), ", ", ",\n\t"),
	} {
		l, err := Load(f.named(text).Places)
		if assert.NoError(t, err, name) {
			assert.Equal(t, want, l.Config, name)
		}
	}
}

func TestTextStaysAsTyped(t *testing.T) {
	f := newFixture(t)
	c := f.named("workspace: {env: {A: 1.10, B: no, C: 010, D: }, setup: [true]}").load().Config
	assert.Equal(t, map[string]string{"A": "1.10", "B": "no", "C": "010", "D": ""}, c.Workspace.Env)
	assert.Equal(t, []Step{{Run: "true"}}, c.Workspace.Setup)
	assert.Equal(t, "😀/", f.named(`{"image": "\ud83d\ude00\/", "runtime": null}`).load().Config.Image)
}

func TestRefusals(t *testing.T) {
	const deny = "policy:\n  commands:\n    deny:"
	f := newFixture(t)
	for _, c := range []struct {
		text string
		line int
		want string
	}{
		{"policy:\n  commands:\n    denny: [x]", 3, `"policy.commands.denny"; did you mean "deny"?`},
		{"{\n\"policy\": {\n\"Default\": \"ask\"}}", 3, `did you mean "default"?`},
		{"image: a\nenv: {}", 2, "workspace.env"},
		{"policy:\n  default: alow", 2, `policy.default: "alow" is not one of allow, ask, deny; did you mean "allow"?`},
		{"policy:\n  default: allow\npolicy:\n  default: deny", 3, `"policy" is repeated (a duplicate of line 1)`},
		{"{\"image\": \"a\",\n\"image\": \"b\"}", 2, "repeated"},
		{"policy:\n\tdefault: allow", 2, "tab"},
		{"policy:\n  default: allow\n\tcommands: {}", 3, "tab"},
		{deny + "\n      - a\n      - b\n\t- c", 6, "tab"},
		{"image: a\n---\nimage: b", 2, "second document"},
		{"image: a\n# r\xe8gles", 2, "UTF-8"},
		{"# a\u2028provider: local", 1, "U+2028"},
		{`image: "a\0"`, 1, "NUL"},
		{"```yaml\nimage: a\n```", 1, "from this line on"},
		{"image:\u00a0a\nruntime: b", 2, "from this line on"},
		{"{\n// why\n\"image\": \"a\"}", 2, "from this line on"},
		{"just words", 1, "must be a map"},
		{"policy: allow", 1, "policy must be a map"},
		{"policy:\n  default:allow", 2, "space after each colon"},
		{"workspace:\n  env: [A=1]", 2, "workspace.env must be a map"},
		{"workspace:\n  env: {A=1}", 2, "not the name of a variable"},
		{"image: a: b", 1, "quotes"},
		{"image: [a", 1, "brackets"},
		{"hooks: {on_file: [x, {id}]}", 1, "quotes"},
		{"{[a]: b}", 1, "plain text"},
		{"<<: a", 1, "only maps"},
		{deny + "\n      - *.sh", 4, "quotes"},
		{deny + "\n      - *rm", 4, "quotes"},
		{deny + "\n      - !sudo x", 4, "quotes"},
		{deny + "\n      - echo a: b", 4, "quotes"},
		{deny + "\n      - sudo *\n        - rm *", 4, "several lines"},
		{deny + "\n      sudo *\n      rm *", 4, "several lines"},
		{deny + " |\n      sudo *\n      rm *", 3, "several lines"},
		{deny + " >\n      sudo *\n      rm *", 3, "several lines"},
		{deny + " sudo *, rm *", 3, "one rule or several"},
		{deny + "\n      -sudo *", 4, "dash"},
		{deny + " [“sudo *”]", 3, "typographic"},
		{deny + " [sudo\u00a0*]", 3, "invisible"},
		{deny + " ['Bash(git push:*)']", 3, `as "git push *"`},
		{deny + " ['Read(./.env)']", 3, "client's own tool"},
		{deny + " ['^sudo .*']", 3, "regular expression"},
		{deny + " ['$ sudo *']", 3, "prompt"},
		{deny + " [git push —force *]", 3, "typographic dash"},
		{deny + "\n      - sudo *,\n      - rm *", 4, "comma"},
		{deny + " sudo *,rm *", 3, "comma"},
		{deny + "\n      - sudo *# no root", 4, "comment"},
		{deny + "\n      - sudo * // no root", 4, "comment"},
		{deny + " ['']", 3, "empty"},
		{deny + "\n      -\n", 4, "no value"},
		{"policy:\n  hosts: {allow: ['https://a.example']}", 2, "is a URL"},
		{"resources:\n  memory: 512", 2, "give a unit"},
		{"resources: {memory: lots}", 1, "resources.memory"},
		{"resources: {cpus: '1,5'}", 1, "not a number"},
		{"resources: {cpus: -1}", 1, "negative"},
		{"resources: {pids: 1.000}", 1, "whole number"},
		{"lifecycle: {idle_timeout: 30}", 1, "with its unit"},
		{"lifecycle: {destroy_on_complete: maybe}", 1, "neither true nor false"},
		{"workspace:\n  source: {path: ., empty: true}", 2, "only one"},
		{"workspace:\n  source: {ref: main}", 2, "without git"},
		{"workspace:\n  source: {path: absent}", 2, "must be a folder"},
		{"workspace: {root: here}", 1, "absolute"},
		{"workspace: {strategy: copy_on_wirte}", 1, `did you mean "copy_on_write"?`},
		{"workspace: {mounts: ['']}", 1, "empty"},
		{"workspace: {secrets: {A: {}}}", 1, "one of env and file"},
		{"workspace: {secrets: {A: {evn: A}}}", 1, `"env"`},
		{"workspace: {setup: [{}]}", 1, "parallel"},
		{"workspace: {skills: [{}]}", 1, "one of file, git and mcp"},
		{"bridge:\n  tools:\n    a: {description: x}", 3, "bridge.tools.a.command"},
		{"bridge: {tools: {a: {command: x, input: {b: {pattern: (}}}}}", 1, "regular expression"},
		{"bridge: {servers: {a: {}}}", 1, "one of command and url"},
		{"bridge: {routes: {a: {url: example.com}}}", 1, "https://"},
		{"bridge: {ngrok: {connect_url: 'https://a.example'}}", 1, "HOST:PORT"},
		{"bridge: {tunnel: ngrok, public_url: 'https://a.example'}", 1, "combined"},
		{"pools:\n- name: a\n- name: a", 3, "repeats"},
		{"projects: {/a: {apply: true}}", 1, "your own file"},
	} {
		t.Run(c.want, func(t *testing.T) {
			f.t = t
			f.named(c.text).refuses(errs.InvalidArgument, fmt.Sprintf("named.yaml:%d: ", c.line), c.want)
		})
	}
}

func TestLimits(t *testing.T) {
	var laughs strings.Builder
	laughs.WriteString("a0: &a0 [x]\n")
	for i := range 12 {
		fmt.Fprintf(&laughs, "a%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d,", i), 10))
	}
	f := newFixture(t)
	for _, text := range []string{
		laughs.String(),
		"image: &a " + strings.Repeat("x", 600_000) + "\nruntime: *a",
		"pools: &a [*a]",
		strings.Repeat("# padding\n", 110_000),
		strings.Repeat("[", 100_000),
		strings.Repeat("[", 1000) + strings.Repeat("]", 1000),
	} {
		f.named(text).refuses(errs.LimitExceeded, "limit")
	}
}

func TestAHugePolicyLoadsWithoutComparingItsRules(t *testing.T) {
	l := newFixture(t).found("policy: {commands: {deny: [" + strings.Repeat("git,", maxCheckedRules+1) + "]}}").load()
	assert.Len(t, l.Warnings, 1)
}

func TestUnits(t *testing.T) {
	for text, want := range map[string]Size{"0": 0, "17": 17, "1k": KiB, "2g": 2 * GiB, "512 MB": 512 * MiB, "1.5Gi": 1536 * MiB, "2GiB": 2 * GiB, "5 bytes": 5, "1.5 GB": 1536 * MiB, "2Ti": 2 * TiB} {
		got, err := ParseSize(text)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for _, text := range []string{"", "g", "-1g", "1,5g", "1x", "1gigs", "1g1", "99999999999t"} {
		_, err := ParseSize(text)
		require.ErrorIs(t, err, errs.InvalidArgument, text)
	}
	for text, want := range map[string]time.Duration{"0": 0, "250ms": 250 * time.Millisecond, "1D 12H": 36 * time.Hour, "1.5 min": 90 * time.Second} {
		got, err := ParseDuration(text)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for _, text := range []string{"", "h", "5", "-1h", "1h30", "1 month", "9999999w"} {
		_, err := ParseDuration(text)
		require.ErrorIs(t, err, errs.InvalidArgument, text)
	}
}

// FuzzLoad checks that any file loads or is refused with a class, that an untrusted one reaches nothing
// on the host, and that an edit never leaves a file that does not load.
func FuzzLoad(f *testing.F) {
	for _, seed := range []string{sample(f), `{"policy": {"hosts": {"allow": "a:1"}}}`, "pools:\n- name: a\n...\n", "a: &a {<<: *a}", "workspace: {env: {A: b}, setup: x}"} {
		f.Add([]byte(seed))
	}
	places := newFixture(f).Places
	f.Fuzz(func(t *testing.T, raw []byte) {
		file := &content{path: places.UserFile, raw: raw}
		found, err := inspect(places, "", file)
		if err == nil && len(found.privileged) == 0 {
			l := newLoaded(places)
			require.NoError(t, l.addUntrusted(file))
			c, want := l.Config, Default()
			w := &c.Workspace
			c.Image, c.Resources, w.Exclude, w.Caches, w.Env, w.Setup, w.Scripts, w.Instructions = "", Resources{}, nil, nil, nil, nil, nil, ""
			require.Equal(t, want, c)
		}
		l := newLoaded(places)
		if err = l.addTrusted(file, RoleUser); err == nil {
			err = l.finish()
		}
		if err == nil {
			require.NotEmpty(t, l.Report().String())
			_, err = edited(places, file, func(e *editor) error {
				return e.add([]string{"projects", places.Project, "commands"}, stringNode("make"))
			})
		}
		if err != nil {
			require.NotEqual(t, errs.Internal, errs.ClassOf(err), err)
		}
	})
}
