package service_test

import (
	"context"
	"io"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service"
)

func TestAStepGetsTheUsersSkillsWithoutTheirSecrets(t *testing.T) {
	w, svc := start(t, service.Options{}, "policy: {default: allow, commands: {deny: ['sh */skills/mine/denied.sh']}}\n")
	skills := filepath.Join(w.Home, ".claude/skills")
	for name, content := range map[string]string{"run.sh": "echo ran", "denied.sh": "", ".env": "private", "token.json": "private"} {
		w.Put(filepath.Join(skills, "mine", name), content)
	}
	caller := agent()
	caller.SkillFolders = func() []string { return []string{skills} }
	step := func(line string) (string, error) {
		var output strings.Builder
		_, err := svc.Step(t.Context(), caller, service.StepRequest{Command: strings.ReplaceAll(line, "SKILLS", skills), Output: &output})
		return output.String(), err
	}

	output, err := step("sh SKILLS/mine/run.sh; d='SKILLS/mine'; ls -A $d; cat <<EOF\nSKILLS/mine\nEOF")
	require.NoError(t, err)
	assert.Equal(t, "ran\ndenied.sh\nrun.sh\n"+skills+"/mine\n", output)
	_, err = step("sh SKILLS/mine/denied.sh")
	require.ErrorContains(t, err, "the policy denies")

	read, err := svc.ReadFile(t.Context(), caller, skills+"/mine/run.sh")
	require.NoError(t, err)
	assert.Equal(t, "echo ran", string(read.Content))

	inSkill, err := svc.Stream(t.Context(), caller, service.StreamRequest{Command: "sh run.sh", Cwd: skills + "/mine"})
	require.NoError(t, err)
	assert.Equal(t, "ran\n", inSkill.Stdout)
}

// cancelOnLine ends a command once it has printed a line.
type cancelOnLine struct {
	io.Writer
	cancel context.CancelFunc
}

func (w cancelOnLine) Write(p []byte) (int, error) {
	if strings.Contains(string(p), "\n") {
		defer w.cancel()
	}
	return w.Writer.Write(p)
}

func TestStreamedOutputHidesASecretThatItsCommandSaves(t *testing.T) {
	w, svc := start(t, service.Options{}, "policy: {default: allow}\n")
	w.Put(".gitignore", ".env\n")
	var output strings.Builder
	_, err := svc.Step(t.Context(), agent(), service.StepRequest{Command: "mkdir a; echo API_TOKEN=first-$((6*7))-secret | tee a/.env", Output: &output})
	require.NoError(t, err)
	assert.Equal(t, "API_TOKEN=***\n", output.String())

	// This one is still running when its output is passed on.
	output.Reset()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err = svc.Stream(ctx, agent(), service.StreamRequest{
		Command: "mkdir b; echo API_TOKEN=second-$((6*7))-secret > b/.env; cat b/.env; sleep 600", Stdout: cancelOnLine{&output, cancel},
	})
	require.Error(t, err)
	assert.Equal(t, "API_TOKEN=***\n", output.String())
}
