package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"unicode/utf8"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

const (
	// patchPage leaves room in a result for the list of changes and the notices.
	patchPage = 22_000
	// namedPaths is how many paths a sentence names.
	namedPaths = 8
)

// Diff compares two states of the workspace. The pages of a patch add up to exactly the whole.
func (s *Service) Diff(ctx context.Context, caller Caller, request DiffRequest) (DiffResult, error) {
	return perform(ctx, s, caller, operation[DiffResult]{
		tool: "diff", target: request.Target,
		needs: needs{sandbox: true, existing: true, setup: sandbox.SetupUnneeded, storesState: true},
		judge: func(c *call) (gate.Action, error) {
			if request.Offset < 0 {
				return gate.Action{}, errs.InvalidArgument.Errorf("offset must not be negative")
			}
			subject := cmp.Or(request.From, CheckpointBase) + ".." + cmp.Or(request.To, workspace.NameNow)
			return unjudged(subject), cmp.Or(c.mayName(request.From), c.mayName(request.To))
		},
		run: func(c *allowedCall) (result DiffResult, _ error) {
			paths, err := c.layout.allInWorkspace(request.Paths)
			if err != nil {
				return result, err
			}
			others, err := c.otherSandboxes(ctx, request.From, request.To)
			if err != nil {
				return result, err
			}
			if err := c.reserve(ctx, diffMemory); err != nil {
				return result, err
			}
			size, listed := patchPage, MaxChanges
			if request.Whole {
				size, listed = math.MaxInt, math.MaxInt
			}
			compared := workspace.DiffRequest{From: request.From, To: request.To, Paths: paths, Others: others, Withholds: c.hiddenPaths()}
			err = c.conn.Workspace.Diff(ctx, compared, func(d *workspace.Difference) error {
				c.noteWithheld(d.Withheld)
				result.Changes = c.layout.changes(d.Changed, len(d.Changed), listed)
				c.maskStored(d.Secrets)
				if caller.User && !caller.Remote {
					c.masker = nil // A person's own patch must apply.
				}
				if request.Stat {
					result.Stats, err = statsOf(ctx, d, result.Changed)
					return err
				}
				patch := c.backend.patches.take(patchPlace{c.conn.Ref, d.ID, request.Style, request.Offset}, c.masker)
				if result.Patch, result.Truncated, err = patch.nextPage(ctx, d, size); err != nil {
					return err
				}
				if patch.masking.Found {
					c.note("Secrets in this patch are shown as " + mask.Placeholder + ", so do not apply it as text. The apply tool writes the real values, and the user's `sandbox-mcp diff` shows them.")
				}
				if result.Truncated {
					result.NextOffset = patch.place.offset
					c.backend.patches.keep(patch)
				} else if len(patch.omitted) > 0 {
					c.note("The patch leaves out what is too large for one, which apply still writes: " + some(c.layout.allShown(patch.omitted)) + ".")
				}
				return nil
			})
			return result, err
		},
	})
}

// hiddenPaths returns [Caller.Hides] for the paths of the workspace, or nil.
func (c *allowedCall) hiddenPaths() func(inside string) bool {
	if c.caller.Hides == nil {
		return nil
	}
	hides := c.caller.Hides()
	return func(inside string) bool { return hides(c.layout.shown(inside)) }
}

func (c *allowedCall) noteWithheld(paths []string) {
	if len(paths) > 0 {
		c.note("The user's rules deny reading these changed files, so the diff leaves them out, though apply does not: " + some(c.layout.allShown(paths)) + ".")
	}
}

// SandboxPrefix marks a side of a diff as the name of a sandbox. It is needed only where a checkpoint has that name too.
const SandboxPrefix = "sandbox:"

// otherSandboxes returns the present files of those sides of a diff that name a sandbox.
func (c *allowedCall) otherSandboxes(ctx context.Context, sides ...string) (map[string]workspace.Files, error) {
	others := map[string]workspace.Files{}
	for _, side := range sides {
		name, explicit := strings.CutPrefix(side, SandboxPrefix)
		if !explicit && (side == "" || workspace.IsReserved(side)) {
			continue
		}
		ref := sandbox.Ref{Tenant: c.caller.Tenant, Name: name}
		if !explicit {
			names, err := c.backend.manager.Reader.Names(ctx, c.loaded, ref.Tenant)
			if err != nil {
				return nil, err
			}
			_, err = c.conn.Workspace.Find(ctx, name)
			switch isSandbox := slices.Contains(names, name); {
			case err == nil:
				if isSandbox {
					c.note(fmt.Sprintf("%q is both a checkpoint and a sandbox, and this diff is of the checkpoint. For the sandbox, give %s.", name, SandboxPrefix+name))
				}
				continue
			case !errors.Is(err, errs.NotFound):
				return nil, err
			case !isSandbox:
				return nil, fmt.Errorf("%w. No sandbox has that name either", err)
			}
		}
		files, err := c.backend.manager.Reader.Files(ctx, c.loaded, ref)
		if err != nil {
			return nil, err
		}
		others[side] = files
	}
	return others, nil
}

// statsOf counts the lines of the listed changes of d.
func statsOf(ctx context.Context, d *workspace.Difference, listed []Change) (stats []FileStat, _ error) {
	for i, change := range listed {
		if d.RenamedTo(i) != "" {
			continue
		}
		stat, err := d.Stat(ctx, i)
		if err != nil {
			return nil, err
		}
		stats = append(stats, FileStat{change, stat.Added, stat.Deleted, stat.Binary})
	}
	return stats, nil
}

// escapeInvalid spells out each byte that is not UTF-8, as in \xe9. JSON would make them all look the same.
func escapeInvalid(s string) string {
	var escaped strings.Builder
	for i, r := range s {
		if r == utf8.RuneError && !strings.HasPrefix(s[i:], "\ufffd") {
			escaped.WriteString(text.Visible(s[i : i+1]))
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String()
}

// some names the first few of a list.
func some(names []string) string { return text.Some(names, namedPaths) }
