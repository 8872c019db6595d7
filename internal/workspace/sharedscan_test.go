package workspace_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/workspace"
)

// inNewProcess returns the box as another process would open it, and that process's project.
func (b *box) inNewProcess(rules folder.Rules) (*box, *workspace.Project) {
	project := workspace.NewProject(b.t.dir, filepath.Join(b.t.state, "index"), b.t.store.Records())
	b.t.Cleanup(project.Close)
	other := *b
	other.Workspace = workspace.New(workspace.Options{History: b.History, Session: b.session, Project: project}, workspace.Settings{Rules: rules})
	return &other, project
}

func TestANewProcessUsesTheScansOfALiveOne(t *testing.T) {
	w := newWorld(t, map[string]string{"a": "1", "sub/.env": "TOKEN=x"})
	b := w.box("b", nil)
	b.prepare()

	second, project := b.inNewProcess(w.rules)
	assert.Empty(t, second.prepare())
	assert.Nil(t, project.LastScan())
	assert.Equal(t, []string{"sub/.env"}, project.SharedEnvFiles())

	w.put("a", "2")
	third, _ := b.inNewProcess(w.rules)
	assert.Contains(t, third.prepare(), "1 file pulled")
	assert.Equal(t, "2", b.get("a"))
	fourth, project := b.inNewProcess(w.rules)
	assert.Empty(t, fourth.prepare())
	assert.Nil(t, project.LastScan())

	w.project.Close()
	w.put("a", "3")
	assert.Contains(t, second.prepare(), "1 file pulled", "it scans by itself once nobody answers")
}

func TestANewProcessTellsThatTheSandboxIsBehind(t *testing.T) {
	w := newWorld(t, map[string]string{"a": "1"})
	b := w.box("b", nil)
	b.write("work", "mine")
	w.put("a", "2")
	b.prepare()
	b.write("work", "more")
	b.prepare()

	second, project := b.inNewProcess(w.rules)
	prepared, err := second.Prepare(t.Context())
	require.NoError(t, err)
	assert.NotEmpty(t, prepared.Behind)
	assert.Nil(t, project.LastScan())

	b.write("work", "")
	third, _ := b.inNewProcess(w.rules)
	assert.Contains(t, third.prepare(), "1 file pulled")
}

func TestWorkOutsideCheckpointsLeavesNoFinding(t *testing.T) {
	w := newWorld(t, map[string]string{"a": "1"})
	b := w.box("b", nil)
	work := filepath.Join(b.dir, "work")
	require.NoError(t, os.WriteFile(work, []byte("mine"), 0o644))
	w.put("a", "2")
	b.prepare()
	require.Equal(t, "1", b.get("a"))

	require.NoError(t, os.Remove(work))
	second, _ := b.inNewProcess(w.rules)
	assert.Contains(t, second.prepare(), "1 file pulled")
}

func TestScansUnderOtherRulesAreNotShared(t *testing.T) {
	w := newWorld(t, map[string]string{"a": "1", "left-out": "x"})
	w.rules.Exclude = []string{"left-out"}
	b := w.box("b", nil)
	b.prepare()

	second, _ := b.inNewProcess(folder.Rules{})
	second.prepare()
	assert.Equal(t, "x", b.get("left-out"))
}

func TestANewProcessCleansARepositoryBehindManyFolders(t *testing.T) {
	files := map[string]string{"z/.git/HEAD": "ref: refs/heads/main\n", "z/.git/credentials": "secret"}
	for i := range 250 {
		files[fmt.Sprintf("d%d/f", i)] = strconv.Itoa(i)
	}
	w := newWorld(t, files)
	b := w.box("b", nil)
	w.put("d7/f", "changed")

	second, _ := b.inNewProcess(w.rules)
	assert.Contains(t, second.prepare(), "1 file pulled")
	assert.Equal(t, "changed", b.get("d7/f"))
	assert.NoFileExists(t, filepath.Join(b.dir, "z/.git/credentials"))
}
