package wire

import "sandbox-mcp/internal/files/folder"

// FolderSetAside is [folder.SetAside] for the workspace.
const FolderSetAside Method[SetAsideRequest, SetAsideResult] = "folder.set-aside"

// A SetAsideRequest gives the limits to get within.
type SetAsideRequest struct {
	Rules    folder.Rules
	LeaveGit bool
}

// A SetAsideResult says what was moved, and where to.
type SetAsideResult struct {
	Folder string
	Paths  []string // at most MaxHidden
	Count  int      // of all paths
}
