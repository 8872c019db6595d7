package config

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv/property"
)

func (f *fixture) userText() string {
	raw, err := os.ReadFile(f.UserFile)
	require.NoError(f.t, err)
	return string(raw)
}

func (f *fixture) grant(commands ...string) error {
	_, err := AddGrants(f.Places, policy.Grants{Commands: commands})
	return err
}

func TestGrantsKeepTheFileAsItWas(t *testing.T) {
	const added = "projects:\n  @:\n    commands:\n      - make\n"
	for _, c := range [][2]string{
		{"", added},
		{"# only a comment", "# only a comment\n" + added},
		{"---\nimage:   a  # why\n\n# tail\n...\n", "---\nimage:   a  # why\n\n# tail\n" + added + "...\n"},
		{"projects: # none yet\nimage: a\n", "projects: # none yet\n  @:\n    commands:\n      - make\nimage: a\n"},
		{"projects: {}\n", added},
		{
			"projects:\n    @:\n        commands:\n        - ls # list\n\n# next\nimage: a\n",
			"projects:\n    @:\n        commands:\n        - ls # list\n        - make\n\n# next\nimage: a\n",
		},
		{
			"projects:\n  @:\n    # mine\n    commands: [ls] # list\n\n    hosts: a:1\n",
			"projects:\n  @:\n    # mine\n    commands: [ls, make] # list\n\n    hosts: a:1\n",
		},
		{"projects:\n  @:\n    commands: ls\n", "projects:\n  @:\n    commands:\n      - ls\n      - make\n"},
		{"# head\n{image: a}\n", "# head\n{image: a, projects: {@: {commands: [make]}}}\n"},
		{"{\n\t\"image\": \"a\"\n}", "{\n\t\"image\": \"a\",\n\t\"projects\": {\n\t\t\"@\": {\n\t\t\t\"commands\": [\n\t\t\t\t\"make\"\n\t\t\t]\n\t\t}\n\t}\n}\n"},
	} {
		f := newFixture(t)
		f.user(strings.ReplaceAll(c[0], "@", f.Project))
		require.NoError(t, f.grant("make"), c[0])
		require.NoError(t, f.grant("make"))
		assert.Equal(t, c[1], strings.ReplaceAll(f.userText(), f.Project, "@"))
	}
}

func TestGrantsKeepEncodingModeAndLink(t *testing.T) {
	f := newFixture(t).user("")
	kept := f.Home + "/dotfiles/config.yaml"
	f.write(kept, utf16(t, unicode.LittleEndian, "image: é\r\n"))
	require.NoError(t, os.Remove(f.UserFile))
	require.NoError(t, os.Symlink(kept, f.UserFile))
	require.NoError(t, os.Chmod(kept, 0o640))
	_, err := AddGrants(f.Places, policy.Grants{Apply: true})
	require.NoError(t, err)
	assert.Equal(t, utf16(t, unicode.LittleEndian, "image: é\r\nprojects:\r\n  "+f.Project+":\r\n    apply: true\r\n"), f.userText())
	link, err := os.Readlink(f.UserFile)
	require.NoError(t, err)
	info, err := os.Stat(link)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o640), info.Mode())
}

func TestGrantsSettleOnlyWhatAsksInOneProject(t *testing.T) {
	f := newFixture(t)
	_, err := AddGrants(f.Places, policy.Grants{Hosts: []string{"a.example:443"}, Commands: []string{"push", "wipe"}})
	require.NoError(t, err)
	l := f.load()
	assert.Equal(t, policy.Allow, decide(t, l, "ls"), "the starter policy still holds")
	assert.Equal(t, policy.Allow, l.Policy.Host("a.example", 443).Decision)

	l = f.named("policy: {commands: {ask: [push], deny: [wipe]}}").load()
	assert.Equal(t, policy.Allow, decide(t, l, "push"))
	assert.Equal(t, policy.Deny, decide(t, l, "wipe"))
	f.Project = f.Home
	assert.Equal(t, policy.Ask, decide(t, f.load(), "push"))
}

func TestAFileThatCannotBeEditedIsLeftAlone(t *testing.T) {
	f := newFixture(t)
	for text, class := range map[string]errs.Class{
		"projects:\n  " + f.Project + ": &same {commands: [a]}\n  /other: *same\n": errs.Conflict,
		"imgae: a\n": errs.InvalidArgument,
	} {
		require.ErrorIs(t, f.user(text).grant("make"), class)
		assert.Equal(t, text, f.userText())
	}
}

func TestGrantsAtOnceAreAllKept(t *testing.T) {
	f := newFixture(t)
	var group errgroup.Group
	for i := range 8 {
		group.Go(func() error { return f.grant(fmt.Sprint("make ", i)) })
	}
	require.NoError(t, group.Wait())
	assert.Len(t, f.load().Spec.Grants.Commands, 8)
}

func TestAnyCommandIsGrantedExactly(t *testing.T) {
	f := newFixture(t)
	property.Check(t, func(t *rapid.T) {
		command := rapid.StringOfN(rapid.RuneFrom([]rune("a1~ \n\t\r#:-*&!'\"\\[{,|>%é😀\x1b\u0085\u2028")), 1, 12, -1).Draw(t, "command")
		old := &content{path: f.UserFile, raw: []byte(rapid.SampledFrom([]string{"", "{}", "{image: a}"}).Draw(t, "file"))}
		raw, err := edited(f.Places, old, func(e *editor) error {
			return e.add([]string{"projects", f.Project, "commands"}, stringNode(command))
		})
		require.NoError(t, err)
		l := newLoaded(f.Places)
		require.NoError(t, l.addTrusted(&content{raw: raw}, RoleUser))
		require.Equal(t, []string{command}, l.grants().Commands)
	})
}

func TestPools(t *testing.T) {
	const before = "pools:\n  # near\n  - name: a\n    max_total: 1\n\n  # far\n  - {name: b}\n\nimage: x\n"
	f := newFixture(t).user(before)
	_, err := AddPool(f.Places, Pool{Name: "c", Provider: ProviderDocker, Address: "tcp://c:2376", MaxPerUser: 2})
	require.NoError(t, err)
	assert.Equal(t, Pool{Name: "c", Provider: ProviderDocker, Address: "tcp://c:2376", MaxPerUser: 2}, f.load().Config.Pools[2])
	for pool, class := range map[Pool]errs.Class{{Name: "a"}: errs.Conflict, {Name: "a b"}: errs.InvalidArgument, {Name: "d", Provider: "dokcer"}: errs.InvalidArgument} {
		_, err = AddPool(f.Places, pool)
		require.ErrorIs(t, err, class)
	}
	for _, step := range [][2]string{
		{"c", before},
		{"a", "pools:\n  # near\n\n  # far\n  - {name: b}\n\nimage: x\n"},
		{"b", "pools:\n  # near\n\n  # far\n\nimage: x\n"},
	} {
		_, err = RemovePool(f.Places, step[0])
		require.NoError(t, err)
		assert.Equal(t, step[1], f.userText())
	}
	_, err = RemovePool(f.Places, "a")
	require.ErrorIs(t, err, errs.NotFound)
}
