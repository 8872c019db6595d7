package docker

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSecretBuildArgumentsAreNotOnTheCommandLine(t *testing.T) {
	t.Setenv("MIRROR", "https://me:secret@example.com")
	flags, env := buildArgs(map[string]string{
		"MIRROR": "https://me:secret@example.com", "NPM_TOKEN": "secret", "PATH": "/project", "SSH_ASKPASS": "./program",
	})
	assert.Equal(t, []string{"--build-arg=MIRROR", "--build-arg=NPM_TOKEN", "--build-arg=PATH=/project", "--build-arg=SSH_ASKPASS=./program"}, flags)
	assert.Equal(t, []string{"MIRROR=https://me:secret@example.com", "NPM_TOKEN=secret"}, env)
}
