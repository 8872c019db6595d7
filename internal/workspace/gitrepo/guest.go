package gitrepo

import (
	"context"
	"io"
	"strings"
	"time"

	"sandbox-mcp/internal/support/errs"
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
