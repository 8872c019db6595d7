package devcontainer

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

const withImage = `// A comment comes first.
{
	"name": "app", /* and one inside */
	"image": "registry.example/team/dev:${localEnv:TAG:latest}",
	"containerUser": "root",
	"remoteUser": "${localEnv:WHO}",
	"containerEnv": {
		"URL": "http://example.com//x", "SET": "${localEnv:WHO:other}", "EMPTY": "${localEnv:EMPTY:other}", "UNSET": "<${localEnv:NONE}>",
		"COLONS": "${localEnv:NONE:http://a:1}", "OLD": "${env:WHO}", "ONCE": "${localEnv:NESTED}", "UNKNOWN": "${HOME} $HOME ${ ${a:b}",
		"FOLDERS": "${localWorkspaceFolder} ${localWorkspaceFolderBasename} ${containerWorkspaceFolder} ${containerWorkspaceFolderBasename}",
	},
	"remoteEnv": {"PATH": "${containerEnv:PATH}:/extra", "GONE": null},
	"postCreateCommand": {"b": ["echo", "it's ${localEnv:WHO}"], "a": "make a"},
	"updateContentCommand": ["npm", "ci"],
	"onCreateCommand": "echo \"${containerWorkspaceFolder}\" // no comment",
	"initializeCommand": "touch ${localEnv:NOT_READ}",
	"forwardPorts": [3000,], "runArgs": [ ],
} // and one last`

const withBuild = `{
	"build": {"dockerfile": "Dockerfile", "context": "..", "target": "dev", "args": {"WHO": "${localEnv:WHO}", "N": 3}, "options": ["--network=host"]},
	"containerUser": "dev", "postCreateCommand": "",
}`

func TestParse(t *testing.T) {
	f, err := Parse(withImage)
	require.NoError(t, err)
	assert.Equal(t, "${localEnv:WHO}", f.User)
	assert.Equal(t, []string{"forwardPorts", "initializeCommand"}, f.Ignored)
	assert.Equal(t, []string{"EMPTY", "NESTED", "NONE", "TAG", "WHO"}, f.HostVariables())
	assert.Equal(t, []string{"PATH"}, f.ImageVariables())
	assert.NotContains(t, f.Env, "GONE")
	require.Len(t, f.Setup, 3)
	assert.Equal(t, Step{{Args: []string{"npm", "ci"}}}, f.Setup[1])
	hostile := Variables{Host: func(string) (string, bool) { return "$(x)", true }}
	assert.Equal(t, `echo 'it'\''s $(x)'`, f.Setup[2][1].Shell(hostile))

	f, err = Parse(withBuild)
	require.NoError(t, err)
	assert.Equal(t, Build{"Dockerfile", "..", "dev", map[string]string{"WHO": "${localEnv:WHO}", "N": "3"}}, f.Build)
	assert.Equal(t, []string{"build.options"}, f.Ignored)
	assert.Equal(t, "dev", f.User)
	assert.Empty(t, f.Setup)

	f, err = Parse(`{"dockerFile": "D", "image": "i", "containerEnv": {"A": "a"}, "remoteEnv": {"A": "${containerEnv:A}:b"}}`)
	require.NoError(t, err)
	assert.Equal(t, "D", f.Build.Dockerfile)
	assert.Empty(t, f.Image)
	assert.Equal(t, map[string]string{"A": "a:b"}, f.Env)
}

func TestWhatCannotBeFollowedIsNamed(t *testing.T) {
	for content, want := range map[string]string{
		"{\n\"image\": \"a\"\n\"b\": 1}": "line 3",
		"":                               "line",
		"[]":                             "one JSON object",
		"null":                           "neither image nor",
		`{"image": 3}`:                   "image must be a string",
		`{"dockerComposeFile": "c.yml"}`: "dockerComposeFile",
		`{"image": "a", "containerEnv": {"A": ["b"]}}`:    "containerEnv.A must be a string",
		`{"image": "a", "remoteEnv": {"A=B": "c"}}`:       "remoteEnv.A=B must be a variable",
		`{"image": "a", "postCreateCommand": {"x": [1]}}`: "postCreateCommand.x must be a string or an array",
	} {
		_, err := Parse(content)
		assert.ErrorContains(t, err, want, content)
	}
}

// The official tool prints a file as plain JSON with its variables filled in. Reading that must give what we make of the file.
func TestAgreesWithTheOfficialTool(t *testing.T) {
	tool := testenv.NeedEnv(t, "TEST_DEVCONTAINER")
	host := map[string]string{"WHO": "me", "EMPTY": "", "NESTED": "${localEnv:WHO}"}
	for name, content := range map[string]string{"image": withImage, "build": withBuild} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			project := filepath.Join(t.TempDir(), "my app")
			require.NoError(t, os.MkdirAll(filepath.Join(project, ".devcontainer"), 0o755))
			require.NoError(t, os.WriteFile(filepath.Join(project, ".devcontainer/devcontainer.json"), []byte(content), 0o644))
			// With this for docker it reaches no engine, and without features no registry.
			command := exec.CommandContext(t.Context(), tool, "read-configuration", "--workspace-folder", project, "--docker-path", testenv.NeedProgram(t, "true"))
			command.Env = []string{"HOME=" + t.TempDir()}
			for name, value := range host {
				command.Env = append(command.Env, name+"="+value)
			}
			output, err := command.Output()
			require.NoError(t, err)
			var printed struct {
				Configuration json.RawMessage
				Workspace     struct{ WorkspaceFolder string }
			}
			require.NoError(t, json.Unmarshal(output, &printed))
			official, err := Parse(string(printed.Configuration))
			require.NoError(t, err)
			ours, err := Parse(content)
			require.NoError(t, err)

			variables := Variables{Project: project, Root: printed.Workspace.WorkspaceFolder, Host: func(name string) (string, bool) {
				value, ok := host[name]
				return value, ok
			}}
			assert.Equal(t, expanded(official, Variables{}), expanded(ours, variables))
		})
	}
}

func expanded(f *File, v Variables) map[string]string {
	all := map[string]string{"image": v.Expand(f.Image), "user": v.Expand(f.User), "build": f.Build.Dockerfile + " " + f.Build.Context + " " + f.Build.Target}
	for name, value := range f.Env {
		all["env "+name] = v.Expand(value)
	}
	for name, value := range f.Build.Args {
		all["arg "+name] = v.Expand(value)
	}
	for _, step := range f.Setup {
		for _, command := range step {
			all["setup"] += command.Shell(v) + "\n"
		}
	}
	return all
}
