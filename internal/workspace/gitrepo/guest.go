package gitrepo

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	// maxScriptData keeps each script well below the 128 KiB that one argument can hold.
	maxScriptData  = 64 << 10
	cleanupTimeout = 10 * time.Second
)

// A Guest reaches into a sandbox. Nothing that it returns is trusted.
type Guest struct {
	// Run runs a script with sh in the workspace's root, and returns its standard output. A non-zero exit
	// is an error that quotes the standard error.
	Run func(ctx context.Context, script string) (stdout string, err error)
	// Open streams a file by its absolute path in the sandbox.
	Open func(ctx context.Context, path string) (io.ReadCloser, error)
}

// guestPrelude starts each script. It turns the sandbox's hooks off, since this is not a commit that the user or the
// agent made.
const guestPrelude = `set -e
git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor= -c core.splitIndex=false -c log.showSignature=false "$@"; }
`

// An export is a commit being put together in a sandbox. It has its own index and objects in a
// temporary folder, so that the workspace, .git included, stays as it is.
type export struct {
	guest Guest
	dir   string
}

func shellQuote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

func startExport(ctx context.Context, guest Guest) (*export, error) {
	out, err := guest.Run(ctx, guestPrelude+`
(unset -f git; command -v git) >/dev/null || { echo no-git; exit; }
test -e .git && git rev-parse --git-dir >/dev/null 2>&1 || { echo no-repository; exit; }
mktemp -d`)
	switch out = strings.TrimSpace(out); {
	case err != nil:
		return nil, err
	case out == "no-git":
		return nil, errs.Unavailable.Errorf("the sandbox has no git, which a branch needs; apply without a branch, or use an image with git")
	case !strings.HasPrefix(out, "/"):
		return nil, errs.InvalidArgument.Errorf("the workspace is not a git repository; apply without a branch")
	}
	return &export{guest, out}, nil
}

func (e *export) run(ctx context.Context, script string) (string, error) {
	out, err := e.guest.Run(ctx, guestPrelude+"tmp="+shellQuote(e.dir)+`
private() { export GIT_INDEX_FILE="$tmp/index" GIT_OBJECT_DIRECTORY="$tmp/objects" GIT_LITERAL_PATHSPECS=1; }
`+script)
	return strings.TrimSpace(out), err
}

// each runs a script with some of the words as its arguments, in as many calls as they need.
func (e *export) each(ctx context.Context, words []string, script string) error {
	for len(words) > 0 {
		var quoted strings.Builder
		for ; len(words) > 0 && quoted.Len() < maxScriptData; words = words[1:] {
			quoted.WriteString(" " + shellQuote(words[0]))
		}
		if _, err := e.run(ctx, "private; set --"+quoted.String()+"\n"+script); err != nil {
			return err
		}
	}
	return nil
}

// feed pipes records to a git command, each ended by a NUL.
func (e *export) feed(ctx context.Context, records []string, command string) error {
	return e.each(ctx, records, `printf '%s\0' "$@" | `+command)
}

// list reads a file of records that end with a NUL.
func (e *export) list(ctx context.Context, name string) ([]string, error) {
	records, err := e.read(ctx, name)
	return strings.FieldsFunc(records, func(r rune) bool { return r == 0 }), err
}

func (e *export) read(ctx context.Context, name string) (string, error) {
	file, err := e.guest.Open(ctx, e.dir+"/"+name)
	if err != nil {
		return "", err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxOutput+1))
	if len(data) > maxOutput {
		return "", errs.LimitExceeded.Errorf("the sandbox's list of changes is larger than %d MiB", maxOutput>>20)
	}
	return string(data), err
}

// pack commits what is staged, if anything is, and packs all objects that the commit known does not lead to. Blobs that
// were kept from an earlier apply exist only in the project, so objects may be missing here. The host checks the pack
// for completeness.
func (e *export) pack(ctx context.Context, message string, known string) (tip string, err error) {
	if known != "" {
		known = " ^" + known
	}
	tip, err = e.run(ctx, `private; tip=$(cat "$tmp/head"); tree=$(git write-tree --missing-ok)
if test -n "$tip"; then before=$(git rev-parse "$tip^{tree}"); else before=$(git hash-object -t tree /dev/null); fi
if test "$tree" != "$before"; then
	git var GIT_AUTHOR_IDENT >/dev/null 2>&1 || export GIT_AUTHOR_NAME=sandbox-mcp GIT_AUTHOR_EMAIL=sandbox-mcp@localhost
	git var GIT_COMMITTER_IDENT >/dev/null 2>&1 || export GIT_COMMITTER_NAME=sandbox-mcp GIT_COMMITTER_EMAIL=sandbox-mcp@localhost
	tip=$(git commit-tree --no-gpg-sign ${tip:+-p "$tip"} -m `+shellQuote(message)+` "$tree")
fi
test -n "$tip" || exit 0
printf '%s\n' "$tip"`+known+` | git pack-objects -q --revs --missing=allow-any --stdout >"$tmp/pack"
echo "$tip"`)
	if err == nil && !isObjectName(tip) {
		err = errs.InvalidArgument.Errorf("the sandbox has no commit and no file to put on a branch")
	}
	return tip, err
}

func (e *export) close(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	// What is left is in the sandbox's temporary folder, and goes with it.
	_, _ = e.run(ctx, `rm -rf "$tmp"`)
}

// A rawChange is one record of git's raw diff format.
type rawChange struct{ oldMode, newMode, oldObject, newObject, status, path string }

func parseRaw(listing string) []rawChange {
	var changes []rawChange
	for parts := strings.Split(listing, "\x00"); len(parts) >= 2; parts = parts[2:] {
		if f := strings.Fields(strings.TrimPrefix(parts[0], ":")); len(f) == 5 {
			changes = append(changes, rawChange{oldMode: f[0], newMode: f[1], oldObject: f[2], newObject: f[3], status: f[4], path: parts[1]})
		}
	}
	return changes
}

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
