package harness

import (
	"path"
	"path/filepath"

	"sandbox-mcp/internal/service/agents"
)

// ownFiles returns the user's own instructions for this harness, and the files that go with them.
func (r *run) ownFiles() (instructions string, files []file) {
	home := r.Config.Places.Home
	if home == "" {
		return "", nil
	}
	folder := r.Folder(home)

	var c agents.Collector
	c.AddInstructions(filepath.Join(folder, r.instructionsFile), path.Join(r.folder, r.instructionsFile), home, r.home)
	if len(c.Files) > 0 {
		instructions, c.Files = c.Files[0].Content, c.Files[1:]
	}
	for _, name := range r.ownFolders {
		c.AddMarkdown(filepath.Join(folder, name), path.Join(r.folder, name))
	}
	c.AddSkills(filepath.Join(folder, "skills"), r.skillPath())
	for _, name := range r.SharedSkills {
		c.AddSkills(filepath.Join(home, name), path.Join(r.home, name))
	}
	if notice := c.Notice(); notice != "" {
		r.note(notice)
	}
	for _, f := range c.Files {
		if !r.inWorkspace(f.Path) {
			files = append(files, file{Path: f.Path, Content: f.Content, Executable: f.Executable})
		}
	}
	return instructions, files
}
