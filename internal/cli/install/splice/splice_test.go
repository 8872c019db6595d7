package splice

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv/property"
)

type parser func(string) (*Document, error)

func entry() Object {
	return Object{{"command", String("/bin/x")}, {"env", Object{{"A", String("b")}}}}
}

func TestSetThenRemove(t *testing.T) {
	const lines = "[s.new]\ncommand = \"/bin/x\"\nenv = { A = \"b\" }"
	const inline = `{ command = "/bin/x", env = { A = "b" } }`
	const flat = `"new": {"command": "/bin/x", "env": {"A": "b"}}`
	cases := map[string]struct {
		parse         parser
		before, after string
	}{
		"json on one line": {ParseJSON, `{"s": {"a": 1}}`, `{"s": {"a": 1, ` + flat + `}}`},
		"json with a mark": {ParseJSON, "\ufeff{\"s\":{}}", "\ufeff{\"s\":{" + flat + "}}"},
		"json with comments and tabs": {
			ParseJSON,
			"// top\n{\n\t\"s\": {\n\t\t\"a\": \"//\" // why }\n\t\t/* end */\n\t}\n}",
			"// top\n{\n\t\"s\": {\n\t\t\"a\": \"//\", // why }\n\t\t/* end */\n\t\t\"new\": {\n\t\t\t\"command\": \"/bin/x\",\n\t\t\t\"env\": {\n\t\t\t\t\"A\": \"b\"\n\t\t\t}\n\t\t}\n\t}\n}",
		},
		"json with CRLF and trailing commas": {
			ParseJSON,
			"{\r\n \"s\": {\r\n  \"a\": 1, // c\r\n },\r\n}\r\n",
			"{\r\n \"s\": {\r\n  \"a\": 1, // c\r\n  \"new\": {\r\n   \"command\": \"/bin/x\",\r\n   \"env\": {\r\n    \"A\": \"b\"\r\n   }\r\n  },\r\n },\r\n}\r\n",
		},
		"json with an empty table": {
			ParseJSON,
			"{\n  \"s\": {}\n}\n",
			"{\n  \"s\": {\n    \"new\": {\n      \"command\": \"/bin/x\",\n      \"env\": {\n        \"A\": \"b\"\n      }\n    }\n  }\n}\n",
		},
		"json with a repeated key":            {ParseJSON, `{"s": 1, "s": {}}`, `{"s": 1, "s": {` + flat + `}}`},
		"json with a last comment in Latin-1": {ParseJSON, "{\"s\":{}} // caf\xe9", "{\"s\":{" + flat + "}} // caf\xe9"},
		"toml that is empty":                  {ParseTOML, "", lines + "\n"},
		"toml with comments":                  {ParseTOML, "# mine\nmodel = 'x' # why\n# end\n", "# mine\nmodel = 'x' # why\n# end\n\n" + lines + "\n"},
		"toml with no last line end":          {ParseTOML, "[s.a]\nx = nan", "[s.a]\nx = nan\n\n" + lines},
		"toml with CRLF":                      {ParseTOML, "[s]\r\n", "[s]\r\n\r\n" + strings.ReplaceAll(lines, "\n", "\r\n") + "\r\n"},
		"toml with a header in a string": {
			ParseTOML, "x = '''\n[s.new]\n'''\n[[t]]\ny = [[1], [2]]\n", "x = '''\n[s.new]\n'''\n[[t]]\ny = [[1], [2]]\n\n" + lines + "\n",
		},
		"toml with dotted keys":     {ParseTOML, "s.a.x = 1 # c\n[t]\n", "s.a.x = 1 # c\ns.new = " + inline + "\n[t]\n"},
		"toml with an inline table": {ParseTOML, "s = { a = { x = [1] } } # c\n", "s = { a = { x = [1] }, new = " + inline + " } # c\n"},
	}
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			doc, err := c.parse(c.before)
			require.NoError(t, err)
			for range 2 {
				require.NoError(t, doc.Set(Path{"s", "new"}, entry()))
				assert.Equal(t, c.after, doc.String())
			}
			for range 2 {
				require.NoError(t, doc.Remove(Path{"s", "new"}))
				assert.Equal(t, c.before, doc.String())
			}
		})
	}
}

func TestEdits(t *testing.T) {
	set := func(d *Document) error { return d.Set(Path{"s", "new"}, entry()) }
	remove := func(d *Document) error { return d.Remove(Path{"a"}) }
	add := func(d *Document) error { return d.AddItem(Path{"l"}, "z") }
	drop := func(d *Document) error { return d.RemoveItem(Path{"l"}, "z") }
	cases := []struct {
		parse         parser
		before, after string
		edit          func(*Document) error
	}{
		{ParseJSON, "// only this", "// only this\n{\n  \"l\": [\"z\"]\n}\n", add},
		{ParseJSON, `{"s":{"new":{"command":"old"/*c*/,"env":{"B":1}}}}`, `{"s":{"new":{"command":"/bin/x"/*c*/,"env":{"B":1, "A": "b"}}}}`, set},
		{ParseJSON, `{"a": 1, "b": 2, "a": 3}`, `{"b": 2}`, remove},
		{ParseJSON, "{\"b\": 1, // c\n\"a\": 2}", "{\"b\": 1 // c\n}", remove},
		{ParseJSON, "{\n  // c\n  \"a\": 1,\n  \"b\": 2\n}", "{\n  // c\n  \"b\": 2\n}", remove},
		{ParseJSON, "{\"l\": [\n  \"a\" // c\n]}", "{\"l\": [\n  \"a\", // c\n  \"z\"\n]}", add},
		{ParseJSON, `{"l": [{}, "z", "b"]}`, `{"l": [{}, "b"]}`, drop},
		{ParseTOML, "[t]\n", "l = [\"z\"]\n[t]\n", add},
		{ParseTOML, "l = [\n  'a' # c\n  ,\n]\n", "l = [\n  'a' # c\n  ,\n  \"z\",\n]\n", add},
		{ParseTOML, "l = ['z', 'a']\n", "l = ['a']\n", drop},
		{ParseTOML, "[a]\nx = [\n1]\n\n[a.'b']\ny = 1\n\n# theirs\n[b]\n", "\n# theirs\n[b]\n", remove},
		{
			ParseTOML, "[s.new]\n  command = 'old' # c\n\n[s.\"new\".env]\nB = '1'\n\n[t]\n",
			"[s.new]\n  command = \"/bin/x\" # c\n\n[s.\"new\".env]\nB = '1'\nA = \"b\"\n\n[t]\n", set,
		},
		{ParseTOML, "[s.new.env]\nA = 'b'\n", "[s.new.env]\nA = 'b'\n\n[s.new]\ncommand = \"/bin/x\"\n", set},
	}
	for _, c := range cases {
		doc, err := c.parse(c.before)
		require.NoError(t, err, c.before)
		require.NoError(t, c.edit(doc), c.before)
		assert.Equal(t, c.after, doc.String())
	}
}

func TestRefusedEditsChangeNothing(t *testing.T) {
	for src, parse := range map[string]parser{
		`{"s": [], "l": 1}`: ParseJSON,
		`{"s": {"new": {"command": "old", "env": null}}, "l": {}}`: ParseJSON,
		"[[s]]\n[[l]]\n":                    ParseTOML,
		"l = [[1]]\n[s.new.command]\nx=1\n": ParseTOML,
	} {
		doc, err := parse(src)
		require.NoError(t, err)
		require.ErrorIs(t, doc.Set(Path{"s", "new"}, entry()), errs.InvalidArgument, src)
		require.ErrorIs(t, doc.AddItem(Path{"l"}, "z"), errs.InvalidArgument, src)
		assert.Equal(t, src, doc.String())
	}
}

func TestBadSyntaxNamesTheLine(t *testing.T) {
	for _, src := range []string{
		"\n[]", "{}\n{}", "{\n\"a\" 1}", "{\n\"a\": 1 \"b\": 2}", "{\na: 1}", "{\n\"a\": tru}", "{\n\"a\": \"x", "{\n\"a\\", "{\n,}", "{}\n/* open",
		"{\n\"a\":" + strings.Repeat("[", 10_000_000), "\n\xff\xfe{\x00", "\n/* open", "{\n\"a\": \"s3cr3t\\q\"}",
	} {
		_, err := ParseJSON(src)
		require.ErrorIs(t, err, errs.InvalidArgument, src)
		require.ErrorContains(t, err, "line 2", src)
		require.NotContains(t, err.Error(), "s3cr3t")
	}
	_, err := ParseTOML("a = 1\nb = \n")
	require.ErrorContains(t, err, "line 2")
}

func TestAnyTextSurvives(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		key, word := rapid.String().Draw(t, "key"), rapid.String().Draw(t, "word")
		for _, parse := range []parser{ParseJSON, ParseTOML} {
			doc, err := parse("")
			require.NoError(t, err)
			require.NoError(t, doc.Set(Path{"s", key}, String(word)))
			require.Equal(t, []string{word}, doc.Words(Path{"s", key}))
		}
	})
}

// Whatever a file holds, an edit is refused or has its effect, and can then be taken back.
func FuzzEdits(f *testing.F) {
	for _, seed := range []string{"", `{"s":{"a":1,},"l":["z"]}`, "{//\n\"l\":[/**/]}", "s.a=1\nl=['a',]\n", "s={new={env={}}}\n[[t]]\n", "[s.new]\r\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, src string) {
		for _, parse := range []parser{ParseJSON, ParseTOML} {
			doc, err := parse(src)
			if err != nil {
				continue
			}
			if doc.Set(Path{"s", "new"}, entry()) == nil {
				require.True(t, doc.Holds(Path{"s", "new"}, entry()))
				require.NoError(t, doc.Remove(Path{"s", "new"}))
			}
			if doc.AddItem(Path{"l"}, "z") == nil {
				_ = doc.RemoveItem(Path{"l"}, "z")
			}
			_, err = parse(doc.String())
			require.NoError(t, err)
		}
	})
}
