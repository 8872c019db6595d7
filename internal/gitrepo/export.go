package gitrepo

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/tree"
)

const defaultMessage = "Apply uncommitted changes from the sandbox"

// stage puts the workspace's files in the export's index. It returns HEAD and the commits before it, and
// the submodules that have uncommitted changes.
func (e *export) stage(ctx context.Context, request BranchRequest) (history, submodules []string, err error) {
	_, err = e.run(ctx, `
index=$(git rev-parse --git-path index)
mkdir -p "$tmp/objects/info" "$tmp/objects/pack"
(CDPATH= cd "$(git rev-parse --git-path objects)"; pwd) >"$tmp/objects/info/alternates"
if test -f "$index"; then cp -p "$index" "$tmp/index"; fi
private
GIT_LITERAL_PATHSPECS=0 git add -A -- . ':(exclude,icase,glob)**/.git' ':(exclude,icase,glob)**/.git/**'
git diff-files --name-only -z >"$tmp/submodules"
if git rev-parse -q --verify HEAD >"$tmp/head"; then git rev-list -n `+strconv.Itoa(historyWindow)+` HEAD --; fi >"$tmp/history"`)
	if err == nil {
		err = e.feed(ctx, request.Force, "git update-index --add --remove --replace -z --stdin")
	}
	if err == nil && request.Paths != nil {
		err = e.restrict(ctx, request.Paths)
	}
	if err != nil {
		return nil, nil, err
	}
	commits, errCommits := e.read(ctx, "history")
	dirty, errDirty := e.read(ctx, "submodules")
	history = slices.DeleteFunc(strings.Fields(commits), func(name string) bool { return !isObjectName(name) })
	submodules = strings.FieldsFunc(dirty, func(r rune) bool { return r == 0 })
	return history[:min(len(history), historyWindow)], submodules, errors.Join(errCommits, errDirty)
}

// restrict takes back what is staged for any other path, such as the user's own uncommitted work.
func (e *export) restrict(ctx context.Context, paths []string) error {
	_, err := e.run(ctx, `private; head=$(cat "$tmp/head")
git diff-index --cached --raw --no-renames --no-abbrev -z "${head:-$(git hash-object -t tree /dev/null)}" -- >"$tmp/staged"`)
	if err != nil {
		return err
	}
	staged, err := e.read(ctx, "staged")
	if err != nil {
		return err
	}
	// A folder counts too: it may be a submodule, or have taken the place of a file.
	wanted := make(map[string]bool, len(paths))
	for _, path := range paths {
		for ; path != "" && !wanted[path]; path, _ = tree.Split(path) {
			wanted[path] = true
		}
	}
	var undo []string
	for _, c := range parseRaw(staged) {
		if !wanted[c.path] {
			undo = append(undo, c.oldMode+" "+c.oldObject+"\t"+c.path)
		}
	}
	return e.feed(ctx, undo, "git update-index -z --index-info")
}

// pack commits what is staged, if anything is, and packs all that the known commits lack.
func (e *export) pack(ctx context.Context, message string, known []string) (tip string, err error) {
	var wants strings.Builder
	for _, commit := range known {
		wants.WriteString(" ^" + commit)
	}
	tip, err = e.run(ctx, `private; tip=$(cat "$tmp/head"); tree=$(git write-tree)
if test -n "$tip"; then before=$(git rev-parse "$tip^{tree}"); else before=$(git hash-object -t tree /dev/null); fi
if test "$tree" != "$before"; then
	git var GIT_AUTHOR_IDENT >/dev/null 2>&1 || export GIT_AUTHOR_NAME=sandbox-mcp GIT_AUTHOR_EMAIL=sandbox-mcp@localhost
	git var GIT_COMMITTER_IDENT >/dev/null 2>&1 || export GIT_COMMITTER_NAME=sandbox-mcp GIT_COMMITTER_EMAIL=sandbox-mcp@localhost
	tip=$(git commit-tree --no-gpg-sign ${tip:+-p "$tip"} -m `+shellQuote(cmp.Or(message, defaultMessage))+` "$tree")
fi
test -n "$tip" || exit 0
printf '%s\n' "$tip"`+wants.String()+` | git pack-objects -q --revs --stdout >"$tmp/pack"
echo "$tip"`)
	if err == nil && !isObjectName(tip) {
		err = errs.InvalidArgument.Errorf("the sandbox has no commit and no file to put on a branch")
	}
	return tip, err
}
