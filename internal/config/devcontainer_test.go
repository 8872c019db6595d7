package config

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"sandbox-mcp/internal/support/errs"
)

func (f *fixture) devcontainer(text string) *fixture {
	return f.write(f.inProject(".devcontainer/devcontainer.json"), text)
}

func (f *fixture) refusesDevcontainer(class errs.Class, words ...string) {
	f.t.Helper()
	_, err := f.load().Devcontainer()
	require.ErrorIs(f.t, err, class)
	for _, word := range append(words, "or set image") {
		require.ErrorContains(f.t, err, word)
	}
}

func (f *fixture) usesDevcontainer() *Devcontainer {
	f.t.Helper()
	d, err := f.load().Devcontainer()
	require.NoError(f.t, err)
	require.NotNil(f.t, d)
	return d
}

func (f *fixture) reviewDevcontainer() *Review {
	f.t.Helper()
	review, err := ReviewDevcontainer(f.Places)
	require.NoError(f.t, err)
	return review
}

func TestADevcontainerIsHeldToTheRulesOfAnUntrustedFile(t *testing.T) {
	const restricted = "policy: {default: allow, commands: {deny: ['curl *']}}"
	for _, c := range []struct{ user, keys, why string }{
		{"", `"containerEnv": {"A": "b"}, "postCreateCommand": "make", "mounts": ["${localEnv:HOME}"]`, ""},
		{"", `"remoteEnv": {"A": "${localEnv:TOKEN}"}`, "TOKEN from this machine"},
		{"", `"postCreateCommand": ["echo", "${env:TOKEN}"]`, "TOKEN from this machine"},
		{"", `"containerEnv": {"SANDBOX_MCP_ID": "x"}`, "sets SANDBOX_MCP_ID"},
		{restricted, `"onCreateCommand": {"a": "make", "b": ["curl", "x"]}`, "`curl x` (your policy's answer to it is deny)"},
		{restricted, `"onCreateCommand": "echo ${containerEnv:NONE:; curl x}"`, "variable of the image"},
		{restricted, `"remoteEnv": {"BASH_ENV": "x"}`, "sets BASH_ENV"},
		{"workspace: {strategy: none}", `"name": "x"`, "strategy none"},
	} {
		f := newFixture(t).devcontainer(`{"image": "a", ` + c.keys + `}`)
		if c.user != "" {
			f.user(c.user)
		}
		if c.why != "" {
			f.refusesDevcontainer(errs.Denied, c.why, "sandbox-mcp trust")
			require.NoError(t, f.reviewDevcontainer().Trust())
		}
		assert.Equal(t, c.why != "", f.usesDevcontainer().Trusted, c.keys)
	}
}

func TestTrustCoversTheDockerfileThatWasShown(t *testing.T) {
	f := newFixture(t).found("provider: docker").devcontainer(`{"build": {"dockerfile": "Dockerfile", "context": ".."}}`)
	f.trust()
	dockerfile := f.inProject(".devcontainer/Dockerfile")
	f.write(dockerfile, "FROM a").refusesDevcontainer(errs.Denied, "a build of Dockerfile", "not trusted")

	review := f.reviewDevcontainer()
	assert.Equal(t, &BuildReview{dockerfile, "FROM a", f.Project}, review.Build)
	f.write(dockerfile, "FROM b")
	require.NoError(t, review.Trust())
	f.refusesDevcontainer(errs.Denied, "Dockerfile has changed")
	assert.True(t, f.load().Files[0].Trusted, "the other file keeps its trust")

	reloader := NewReloader(f.Places)
	before, _ := reloader.Current()
	assert.Equal(t, "FROM a", f.write(dockerfile, "FROM a").usesDevcontainer().Dockerfile)
	require.NoError(t, RevokeDevcontainer(f.Places))
	f.refusesDevcontainer(errs.Denied, "not trusted")
	after, _ := reloader.Current()
	assert.NotSame(t, before, after, "a running server notices")
}

func TestWhereADevcontainerMayBe(t *testing.T) {
	f := newFixture(t).found("{}")
	d, err := f.load().Devcontainer()
	require.NoError(t, err)
	assert.Nil(t, d)
	assert.Equal(t, "one", f.write(f.inProject(".devcontainer/a/devcontainer.json"), `{"image": "one"}`).usesDevcontainer().Image)
	f.write(f.inProject(".devcontainer/b/devcontainer.json"), `{"image": "two"}`).refusesDevcontainer(errs.InvalidArgument, "several", "b/devcontainer.json")
	assert.Equal(t, "top", f.write(f.inProject(".devcontainer.json"), `{"image": "top"}`).usesDevcontainer().Image)
	usual := f.inProject(".devcontainer/devcontainer.json")
	require.NoError(t, os.Symlink("b/devcontainer.json", usual))
	assert.Equal(t, "two", f.usesDevcontainer().Image)

	private := f.Home + "/private"
	f.write(private, `{"image": "private"}`).write(f.inProject(".devcontainer/b/Dockerfile"), "FROM a")
	f.devcontainer(`{"build": {"dockerfile": "Dockerfile", "context": "../../.."}}`).refusesDevcontainer(errs.InvalidArgument, "context", "out of the project")
	f.devcontainer(`{"build": {"dockerfile": "`+private+`"}}`).refusesDevcontainer(errs.InvalidArgument, "out of the project")
	f.devcontainer(`{"build": {"dockerfile": "none"}}`).refusesDevcontainer(errs.InvalidArgument, "does not exist")
	require.NoError(t, os.Remove(usual))
	require.NoError(t, os.Symlink(private, usual))
	f.refusesDevcontainer(errs.InvalidArgument, "out of the project")
}

func TestADevcontainerAsUsersSaveIt(t *testing.T) {
	const plain = "{\n\"image\": \"a\",\n\"containerEnv\": {\"A\": \"é\"}\n}\n"
	f := newFixture(t)
	want := f.devcontainer(plain).usesDevcontainer().File
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(plain)
	require.NoError(t, err)
	commented := "// x\n" + strings.Replace(plain, "}\n", ",}, /* y */\n", 1) + "// z"
	for _, saved := range []string{"\ufeff" + plain, utf16, commented, "\ufeff" + strings.ReplaceAll(commented, "\n", "\r\n")} {
		assert.Equal(t, want, f.devcontainer(saved).usesDevcontainer().File, saved)
	}
}
