package service

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service/agents"
	"sandbox-mcp/internal/service/gate"
)

// A client on the host gives its model the user's skills by their paths on the host, where a sandbox may be unable to
// write. So a folder of skills is copied under /tmp when a call first names it, and the call gets the copy's path. That
// comes after the gate, so rules, approvals and the history see the path that the model wrote.

// skillFolders returns those of [Caller.SkillFolders] that the sandbox cannot see.
func (c *allowedCall) skillFolders() []string {
	if c.caller.SkillFolders == nil || c.conn.Unisolated {
		return nil
	}
	return slices.DeleteFunc(c.caller.SkillFolders(), func(folder string) bool { return tree.Within(folder, c.loaded.Places.Project) })
}

// readablePath names a file for the guest, and leads to the copy if it is part of a skill.
func (c *allowedCall) readablePath(ctx context.Context, name string) wire.Path {
	for _, folder := range c.skillFolders() {
		if tree.Within(name, folder) {
			return wire.Path{Name: c.copySkills(ctx, folder) + name[len(folder):]}
		}
	}
	return c.layout.file(name)
}

// withSkills returns a shell line in which each word that starts with a folder of skills names the copy instead. Other
// text stays, such as a here-document.
func (c *allowedCall) withSkills(ctx context.Context, line string) string {
	folders := c.skillFolders()
	if len(folders) == 0 {
		return line
	}
	script, err := syntax.NewParser().Parse(strings.NewReader(line), "")
	if err != nil {
		return line // The shell reports it.
	}
	var words, documents []*syntax.Word
	for node := range syntax.Preorder(script) {
		switch node := node.(type) {
		case *syntax.Redirect:
			documents = append(documents, node.Hdoc)
		case *syntax.Word:
			if !slices.Contains(documents, node) {
				words = append(words, node)
			}
		}
	}
	slices.SortFunc(words, func(a, b *syntax.Word) int { return cmp.Compare(a.Pos().Offset(), b.Pos().Offset()) })

	var changed strings.Builder
	done := 0
	for _, word := range words {
		at := int(word.Pos().Offset())
		for _, folder := range folders {
			from, to, found := findFolder(line[at:word.End().Offset()], folder, c.loaded.Places.Home)
			if found && at >= done {
				changed.WriteString(line[done:at+from] + c.copySkills(ctx, folder))
				done = at + to
			}
		}
	}
	return changed.String() + line[done:]
}

// findFolder returns where a folder's path is in a shell word, if the word starts with it.
func findFolder(word, folder, home string) (from, to int, found bool) {
	spellings := []string{folder, `"` + folder, `'` + folder}
	if inHome, ok := strings.CutPrefix(folder, home+"/"); ok {
		for _, start := range []string{`~/`, `$HOME/`, `${HOME}/`, `"$HOME/`, `"${HOME}/`} {
			spellings = append(spellings, start+inHome)
		}
	}
	for _, spelling := range spellings {
		if rest, ok := strings.CutPrefix(word, spelling); ok && (rest == "" || strings.ContainsAny(rest[:1], `/"'`)) {
			return len(spelling) - len(strings.TrimLeft(spelling, `"'`)), len(spelling), true
		}
	}
	return 0, 0, false
}

// copySkills returns where a folder's copy is, and makes it unless the sandbox has a whole one for this client.
func (c *allowedCall) copySkills(ctx context.Context, folder string) string {
	to := "/tmp/skills-" + gate.Digest(c.caller.ClientID, folder)[:12]
	whole := agents.File{Path: to + "/.copied"}
	if _, err := wire.Lstat.Call(ctx, c.conn.Session, wire.Path{Name: whole.Path}); err == nil {
		return to
	}
	var skills agents.Collector
	skills.AddSkills(folder, to)
	if len(skills.Files) == 0 {
		return to // The call then finds nothing there, as it would on the host.
	}
	for _, file := range append(skills.Files, whole) {
		write := wire.WriteRequest{Path: wire.Path{Name: file.Path}, Content: []byte(file.Content)}
		if file.Executable {
			write.Mode = new(fs.FileMode(0o755))
		}
		if _, err := wire.Write.Call(ctx, c.conn.Session, write); err != nil {
			c.note(fmt.Sprintf("The skills in %s could not be copied into the sandbox: %v.", folder, err))
			return to
		}
	}
	if notice := skills.Notice(); notice != "" {
		c.note(notice)
	}
	return to
}
