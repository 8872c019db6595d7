package gitrepo

import (
	"context"
	"errors"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// pathsNamed is how many paths an error names.
const pathsNamed = 8

// A staging fills an export's index with what belongs in the work commit.
//
// Git cannot tell the sandbox's uncommitted work from the user's, which was copied with the project. A path counts as
// the sandbox's if it changed since the base, in a commit of the sandbox's, or in an earlier apply.
type staging struct {
	*export
	BranchRequest
	// wanted has the sandbox's paths, and the folders above them. A folder may be a submodule, or have replaced a file.
	wanted map[string]bool

	committed    []string // the paths that its commits changed
	repositories []string // submodules and the like, with wanted changes inside
	leftOut      []string // uncommitted, and not the sandbox's
}

// stageTrackedScript stages the tracked files in a private index, and writes the lists that the later steps read. It
// clears the flags that hide a file's changes from git. In a sparse checkout it keeps skip-worktree, which there tells
// hidden files from deleted ones.
const stageTrackedScript = `
index=$(git rev-parse --git-path index)
mkdir -p "$tmp/objects/info" "$tmp/objects/pack"
(CDPATH= cd "$(git rev-parse --git-path objects)"; pwd) >"$tmp/objects/info/alternates"
if test -f "$index"; then cp -p "$index" "$tmp/index"; fi
private
git diff-files --name-only --diff-filter=U -z >"$tmp/unmerged"
update() { git add -u --sparse 2>/dev/null || git add -u; }
unmark() { git ls-files -z | git update-index "$1" -z --stdin; }
update
if git ls-files -v | grep -q '^[hsS]'; then
	unmark --no-assume-unchanged
	test "$(git config --bool core.sparseCheckout)" = true || unmark --no-skip-worktree
	update
fi
git diff-files --name-only -z >"$tmp/dirty"
git ls-files --others --exclude-standard -z >"$tmp/untracked"
: >"$tmp/entries"
git rev-parse -q --verify HEAD >"$tmp/head" || true`

// fill runs all the steps. Earlier has the changes of the work commit that the branch ends with, if it does.
func (s *staging) fill(ctx context.Context, earlier []rawChange) error {
	if _, err := s.run(ctx, stageTrackedScript); err != nil {
		return err
	}
	kept, err := s.choose(ctx, earlier)
	if err == nil {
		err = s.restrict(ctx)
	}
	if err == nil {
		err = s.addUntracked(ctx)
	}
	if err == nil {
		err = s.keep(ctx, kept)
	}
	return err
}

func (s *staging) want(path string) {
	for ; path != "" && !s.wanted[path]; path, _ = tree.Split(path) {
		s.wanted[path] = true
	}
}

// choose works out what is wanted, and returns the earlier changes that this apply is not about.
func (s *staging) choose(ctx context.Context, earlier []rawChange) (kept []rawChange, _ error) {
	unmerged, errUnmerged := s.list(ctx, "unmerged")
	dirty, errDirty := s.list(ctx, "dirty")
	if err := errors.Join(errUnmerged, errDirty); err != nil {
		return nil, err
	}
	s.wanted = map[string]bool{}
	for _, change := range s.Changes {
		s.want(change.Path)
	}
	for _, path := range s.committed {
		if s.Covers(path) {
			s.want(path)
		}
	}
	for _, c := range earlier {
		if !s.Covers(c.path) {
			kept = append(kept, c)
			continue
		}
		s.want(c.path)
		if c.status == "A" {
			s.Force = append(slices.Clip(s.Force), c.path)
		}
	}
	unwanted := func(path string) bool { return !s.wanted[path] }
	if unmerged = slices.DeleteFunc(unmerged, unwanted); len(unmerged) > 0 {
		return nil, errs.Conflict.Errorf("git in the sandbox has unmerged files: %s; settle them and `git add` them, or abort the merge or rebase",
			text.Some(unmerged, pathsNamed))
	}
	s.repositories = slices.DeleteFunc(dirty, unwanted)
	return kept, nil
}

func (s *staging) leave(path string) {
	if s.Covers(path) {
		s.leftOut = append(s.leftOut, path)
	}
}

// restrict takes back what is staged and not wanted.
func (s *staging) restrict(ctx context.Context) error {
	_, err := s.run(ctx, `private; head=$(cat "$tmp/head")
git diff-index --cached --raw --no-renames --no-abbrev -z "${head:-$(git hash-object -t tree /dev/null)}" -- >"$tmp/staged"`)
	if err != nil {
		return err
	}
	staged, err := s.read(ctx, "staged")
	if err != nil {
		return err
	}
	var undo []string
	for _, c := range parseRaw(staged) {
		if !s.wanted[c.path] {
			undo = append(undo, c.oldMode+" "+c.oldObject+"\t"+c.path)
			s.leave(c.path)
		}
	}
	return s.feed(ctx, undo, "git update-index -z --index-info")
}

func (s *staging) addUntracked(ctx context.Context) error {
	if err := s.each(ctx, s.Force, `git ls-files --others -z -- "$@" >>"$tmp/untracked"`); err != nil {
		return err
	}
	untracked, err := s.list(ctx, "untracked")
	if err != nil {
		return err
	}
	var files []string
	for _, name := range untracked {
		switch path, isRepository := strings.CutSuffix(name, "/"); {
		case isRepository && s.wanted[path]:
			s.repositories = append(s.repositories, path)
		case s.wanted[path]:
			files = append(files, path)
		case !isRepository:
			s.leave(path)
		}
	}
	return s.feed(ctx, files, "git update-index --add --replace -z --stdin")
}

// keep stages again the changes of the earlier work commit that this apply is not about, unless the sandbox has since
// committed another version of the file. Only the project has their blobs.
func (s *staging) keep(ctx context.Context, earlier []rawChange) error {
	var paths, entries []string
	for _, c := range earlier {
		paths = append(paths, c.path)
	}
	if err := s.each(ctx, paths, `git ls-files --stage -z -- "$@" >>"$tmp/entries"`); err != nil || len(earlier) == 0 {
		return err
	}
	listed, err := s.list(ctx, "entries")
	if err != nil {
		return err
	}
	inHead := map[string]string{}
	for _, line := range listed {
		entry, path, _ := strings.Cut(line, " 0\t")
		inHead[path] = entry
	}
	for _, c := range earlier {
		if now, tracked := inHead[c.path]; now == c.oldMode+" "+c.oldObject || !tracked && c.status == "A" {
			entries = append(entries, c.newMode+" "+c.newObject+"\t"+c.path)
		}
	}
	return s.feed(ctx, entries, "git update-index -z --index-info")
}
