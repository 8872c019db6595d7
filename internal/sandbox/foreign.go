package sandbox

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/foreign"
	"sandbox-mcp/internal/support/text"
)

// maxNamed is how many foreign folders a notice names.
const maxNamed = 5

// leftOut holds the patterns of the folders that the project and an environment each build for themselves, such as
// node_modules. They count as excluded, so neither side's ever reaches the other. They last as long as the environment.
type leftOut struct {
	Patterns []string `json:"patterns,omitempty"`
}

// leaveOutForeign searches the project, once for each environment that is not on this machine, and tells the agent what
// to build. It must come before the first scan of either side.
func (c *Conn) leaveOutForeign(ctx context.Context, r *record, ahead *readAhead) error {
	m, cfg := c.manager, c.Config()
	copiesFolder := r.Project != "" && r.Bind == "" && (r.Tenant == "" || cfg.SourceNamed())
	if r.Foreign != nil || !copiesFolder || m.engines.properties(r.Engine).OnHost {
		return nil
	}
	found, err := ahead.findForeign(ctx, r.Project, foreign.Options{OtherSystem: c.Guest.System != m.options.System, Ignore: c.Ignore(), Exclude: r.Exclude})
	if err != nil {
		return fmt.Errorf("look for folders that were built for this machine: %w", err)
	}
	r.Foreign = &leftOut{found.Patterns}
	c.record.Foreign = r.Foreign
	c.configure(cfg)
	if len(found.Folders) == 0 {
		return nil
	}

	var paths, commands []string
	for _, f := range found.Folders {
		paths = append(paths, f.Path)
		// A workspace of several packages is built from its top.
		if slices.ContainsFunc(found.Folders, func(top foreign.Folder) bool { return top != f && top.Path == path.Base(f.Path) }) {
			continue
		}
		command := f.Command
		if dir := path.Dir(f.Path); dir != "." {
			command = "cd " + text.Quote(dir) + " && " + command
		}
		commands = append(commands, "`"+command+"`")
	}
	c.notify(text.Line(fmt.Sprintf("These ignored folders were built for the user's machine and would not work here, so they are left out: %s. "+
		"Unless the set-up builds them, run %s. What you build there is in no checkpoint or fork, and is never applied.",
		text.Some(paths, maxNamed), strings.Join(commands[:min(len(commands), maxNamed)], " and "))))
	return nil
}

// foreignPatterns keeps of workspace.exclude only the exceptions, with which the user takes a foreign folder along.
func (r record) foreignPatterns() []string {
	if r.Foreign == nil {
		return nil
	}
	exceptions := slices.DeleteFunc(slices.Clone(r.Exclude), func(pattern string) bool { return !strings.HasPrefix(pattern, "!") })
	return slices.Concat(r.Foreign.Patterns, exceptions)
}

// Rules returns what the sandbox's scans leave out.
func (c *Conn) Rules() folder.Rules { return c.record.withRules(Rules(c.Config())).rules() }

// Rules returns the rules for a scan of the project that serves no sandbox. They are those of the sandbox that was
// last used, since a scan under other rules would read all the foreign folders that those leave out.
func (ps *Projects) Rules(ctx context.Context, cfg *config.Loaded) folder.Rules {
	all, _ := ps.records.table().List(ctx, "", Scope(cfg)+"/") // Without them the scan only reads more.
	last := slices.MaxFunc(append(all, record{}), func(a, b record) int { return a.UsedAt.Compare(b.UsedAt) })
	return last.withRules(Rules(cfg)).rules()
}
