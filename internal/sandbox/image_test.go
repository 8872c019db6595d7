package sandbox_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/sandboxtest"
)

func TestChooseImage(t *testing.T) {
	t.Parallel()
	builds := provider.Kind{Name: "docker", Properties: provider.Properties{RunsImage: true, BuildsImage: true, SetsUser: true}}
	pulls := provider.Kind{Name: "kubernetes", Properties: provider.Properties{RunsImage: true}}
	type files map[string]string
	dockerfile := files{".devcontainer.json": `{"build": {"dockerfile": "Dockerfile"}}`, "Dockerfile": "FROM x", "go.mod": "go 1.25"}
	maven := files{"pom.xml": "", ".git/reftable/tables.list": ""}
	for name, c := range map[string]struct {
		files       files
		config      string
		kind        provider.Kind
		team        bool
		image, says string // with no image, it is refused
	}{
		"the configuration wins":   {dockerfile, "image: mine", builds, false, "mine", "configuration"},
		"a build needs trust":      {dockerfile, "", builds, false, "", "sandbox-mcp trust"},
		"trust would not help":     {dockerfile, "", pulls, false, "", "kubernetes provider cannot build"},
		"a team reads none of it":  {dockerfile, "", builds, true, "golang:1.25-trixie", "not used on a team's server"},
		"a user that is not set":   {files{".devcontainer.json": `{"image": "a", "remoteUser": "b"}`}, "", pulls, false, "a", "ignored there: the user"},
		"another project's build":  {files{".devcontainer.json": `{"image": "` + provider.BuiltImages + `1"}`}, "", builds, false, "", "reserved"},
		"a newer git is built":     {maven, "", builds, false, provider.BuiltImages, "a git that opens this reftable"},
		"a team builds nothing":    {maven, "", builds, true, "maven:3-eclipse-temurin-21", "git may be too old"},
		"a source that is not one": {dockerfile, "workspace: {source: {git: 'https://example.com/a'}}", builds, false, "buildpack-deps:trixie", "not a folder"},
	} {
		site := sandboxtest.New(t, "")
		for file, content := range c.files {
			path := filepath.Join(site.Project, file)
			require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
			require.NoError(t, os.WriteFile(path, []byte(content), 0o644))
		}
		cfg := site.Config(c.config)
		cfg.Places.Team = c.team
		image, why, err := sandbox.ChooseImage(cfg, c.kind)
		if c.image == "" {
			require.ErrorContains(t, err, c.says, name)
			continue
		}
		require.NoError(t, err, name)
		assert.Contains(t, image, c.image, name)
		assert.Contains(t, why, c.says, name)
	}
}
