package gitrepo

import (
	"context"
	"path"
	"slices"
	"strings"
)

// IsUntracked reports whether a project is a repository and a file in it certainly did not come with that
// repository: git tracks neither the file nor, as a link or a submodule, a folder on the way to it. name is relative
// to the project, with slashes. Letter case is ignored, as some file systems do.
func IsUntracked(ctx context.Context, project, name string) bool {
	if !IsRepository(project) {
		return false
	}
	top, _, _ := strings.Cut(name, "/")
	listed, err := inProject(project).run(ctx, "--no-literal-pathspecs", "ls-files", "-z", "--", ":(icase,literal)"+top)
	tracked := strings.Split(strings.ToLower(listed), "\x00")
	for name = strings.ToLower(name); name != "."; name = path.Dir(name) {
		if slices.Contains(tracked, name) {
			return false
		}
	}
	return err == nil
}
