package provider

import (
	"path"
	"slices"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
)

// DefaultRoot is the workspace's path for a git or empty source.
const DefaultRoot = "/workspace"

// MovedRoot is where the workspace of a project is if [Spec.RealRoot] moves it.
func MovedRoot(project string) string { return path.Join("/projects", path.Base(project)) }

// RealRoot returns where a provider mounts the workspace, given the home folder inside. That is Root, unless
// the project's own path is right in a folder that must stay writable, such as /tmp. A write to ../side would
// then succeed and be in no checkpoint, so the workspace moves, and the provider has Root lead to it.
// It stays for the sake of mounts beside or in it, which relative paths must reach.
func (s Spec) RealRoot(home string) string {
	parent := path.Dir(s.Root)
	if s.Root != s.Project || !wire.IsToolFolder(parent, home) || wire.IsToolFolder(s.Root, home) ||
		slices.ContainsFunc(s.Mounts, func(mount string) bool { return path.Dir(mount) == parent || tree.Within(mount, s.Root) }) {
		return s.Root
	}
	return MovedRoot(s.Root)
}
