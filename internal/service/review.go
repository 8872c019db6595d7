package service

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

// A review lists this many files, and holds this many bytes of hunks for one and for all.
const (
	reviewedFiles    = 2000
	reviewedFileSize = 256 << 10
	reviewedSize     = 2 << 20
)

// A ReviewRequest asks what a checkpoint changed, or with none for the unapplied changes.
type ReviewRequest struct {
	Target
	Checkpoint string
}

// A ReviewResult is a diff for a person to read. Its paths start at the workspace's root.
type ReviewResult struct {
	Checkpoint string        `json:"checkpoint" mask:"-"`     // the newer side
	Plan       string        `json:"plan,omitempty" mask:"-"` // see [ApplyRequest.Reviewed]
	Refusal    string        `json:"refusal,omitempty"`       // why an apply would be refused
	Surprises  []string      `json:"surprises,omitempty"`
	Branches   []BranchMoved `json:"branches,omitempty"`
	CanApply   bool          `json:"can_apply,omitempty"`
	Files      []FileReview  `json:"files"`
	Count      int           `json:"count"`              // of all files, listed or not
	Steering   []string      `json:"steering,omitempty"` // those that run or steer programs on the host
	Notes
}

// A FileReview is the change to one file or link.
type FileReview struct {
	Change
	Branch  string `json:"branch,omitempty"` // whose commits make the change, if it is not the working tree's
	Mark    string `json:"mark,omitempty"`   // untracked or ignored, in the project
	To      string `json:"to,omitempty"`     // of a deleted path: the added one that it was renamed to
	Remark  string `json:"remark,omitempty"` // what lines cannot show, such as a new mode
	Added   int    `json:"added"`
	Deleted int    `json:"deleted"`
	Binary  bool   `json:"binary,omitempty"`
	Hunks   string `json:"hunks,omitempty"`
	Cut     bool   `json:"cut,omitempty"` // there are more lines than Hunks holds
}

// Review compares checkpoints. Unlike [Service.Diff] it never reaches the sandbox, and is not audited.
func (s *Service) Review(ctx context.Context, caller Caller, request ReviewRequest) (ReviewResult, error) {
	return perform(ctx, s, caller, operation[ReviewResult]{
		tool: "diff", target: request.Target,
		query: func(c *call) (result ReviewResult, _ error) {
			if err := c.needUser("review"); err != nil {
				return result, err
			}
			c.masker = mask.New(c.backend.secrets.Configured()...) // A person sees their own .env values.
			stored, err := c.backend.manager.Stored(ctx, c.loaded, c.ref())
			if err != nil {
				return result, err
			}
			err = stored.Review(ctx, request.Checkpoint, c.audience(), func(review *workspace.Review) (err error) {
				result = ReviewResult{
					Checkpoint: review.Checkpoint, Count: len(review.Changed), Steering: slices.Clone(review.Steering),
					CanApply: review.CanApply && c.needOwnProject() == nil,
					Plan:     review.Digest, Refusal: review.Refusal, Surprises: review.Surprises, Branches: c.branchesMoved(&review.Plan, false),
				}
				c.note(review.Notes...)
				files := fileReviews{list: []FileReview{}, room: reviewedSize, marks: review.Marks}
				err = files.add(ctx, &review.Difference, "")
				for i, branch := range review.Branches {
					if !branch.InFiles && err == nil {
						result.Count += len(branch.Changed)
						err = files.add(ctx, &review.Branches[i].Difference, branch.Name)
					}
				}
				result.Files = files.list
				return err
			})
			return result, err
		},
	})
}

type fileReviews struct {
	list  []FileReview
	room  int // for hunks
	marks map[string]string
}

func (f *fileReviews) add(ctx context.Context, d *workspace.Difference, branch string) error {
	for i, change := range d.Changed[:min(len(d.Changed), reviewedFiles-len(f.list))] {
		stat, err := d.Stat(ctx, i)
		if err != nil {
			return err
		}
		size := min(f.room, reviewedFileSize)
		hunks := &text.HeadWriter{Limit: size + 1}
		if !stat.Binary && f.room > 0 {
			if err := d.WriteHunks(ctx, hunks, i); err != nil {
				return err
			}
		}
		page, cut := firstPage(hunks.String(), size)
		f.list = append(f.list, FileReview{
			Change: Change{Path: change.Path, Operation: string(change.Operation), From: change.From}, Branch: branch, Mark: f.marks[change.Path],
			To: d.RenamedTo(i), Remark: remarkOn(d.Sides(i)),
			Added: stat.Added, Deleted: stat.Deleted, Binary: stat.Binary, Hunks: escapeInvalid(page), Cut: cut || f.room == 0 && stat.Added+stat.Deleted > 0,
		})
		f.room = max(f.room-len(hunks.String()), 0)
	}
	return nil
}

func remarkOn(before, after tree.Entry) string {
	const executable = 0o111
	switch {
	case after.Kind == tree.Link, before.Kind == tree.Link && !after.IsLeaf():
		return "link"
	case before.Kind == tree.Link:
		return "was a link"
	case after.Kind != tree.File:
	case before.Kind == tree.File && before.Mode != after.Mode:
		return fmt.Sprintf("mode %04o to %04o", before.Mode, after.Mode)
	case before.Kind != tree.File && after.Mode&executable != 0:
		return "executable"
	}
	return ""
}

// Capture takes a checkpoint of what background processes have changed since the last one, if anything.
func (s *Service) Capture(ctx context.Context, caller Caller, target Target) (SnapshotResult, error) {
	return perform(ctx, s, caller, operation[SnapshotResult]{
		tool: "diff", target: target,
		needs: needs{sandbox: true, existing: true, setup: sandbox.SetupUnneeded, storesState: true},
		judge: always("look for changes"),
		run: func(c *allowedCall) (SnapshotResult, error) {
			outcome, err := c.conn.Workspace.Capture(ctx)
			return SnapshotResult{Checkpoint: outcome.Checkpoint, Sandbox: c.name}, err
		},
	})
}

const (
	defaultMoments = 100
	maxMoments     = 5000
	// comparedCall is how much of a command must match a checkpoint's cause. Both are stored cut.
	comparedCall = 1 << 10
)

// A TimelineRequest asks for the latest moments of a sandbox.
type TimelineRequest struct {
	Target
	Limit int
	Known string // the version that the caller has; if it still holds, no moments are listed
}

// A TimelineResult lists moments, newest first.
type TimelineResult struct {
	Version   string   `json:"version" mask:"-"`
	Head      string   `json:"head,omitempty" mask:"-"` // the newest checkpoint
	Moments   []Moment `json:"moments,omitempty"`
	Truncated bool     `json:"truncated,omitempty"` // there are older ones
	Notes
}

// A Moment is an entry of the audit log, a checkpoint, or a command with the checkpoint that it caused.
type Moment struct {
	Time  time.Time   `json:"time"`
	Entry audit.Entry `json:"entry,omitzero"`
	Saved Checkpoint  `json:"checkpoint,omitzero"`
	call  string      // that caused the checkpoint
}

// Timeline merges a sandbox's checkpoints with its commands, host tools, refusals and approvals. It never
// reaches the sandbox, and is not audited, so it may be called often.
func (s *Service) Timeline(ctx context.Context, caller Caller, request TimelineRequest) (TimelineResult, error) {
	return perform(ctx, s, caller, operation[TimelineResult]{
		tool: "history", target: request.Target,
		query: func(c *call) (result TimelineResult, _ error) {
			if err := c.needUser("see the timeline"); err != nil {
				return result, err
			}
			history, err := c.history(ctx)
			if err != nil {
				return result, err
			}
			limit := min(cmp.Or(max(request.Limit, 0), defaultMoments), maxMoments)
			head, errHead := history.Recent(ctx, 1)
			last, err := c.backend.store.Audit().List(ctx, audit.Filter{Tenant: caller.Tenant, Limit: 1})
			if err = cmp.Or(errHead, err); err != nil || len(head) == 0 {
				return result, err
			}
			var seq int64
			if len(last) > 0 {
				seq = last[0].Seq
			}
			result.Head, result.Version = head[0].ID, fmt.Sprintf("%s.%d.%d", head[0].ID, seq, limit)
			if result.Version == request.Known {
				return result, nil
			}
			moments, err := c.moments(ctx, history, limit+1)
			result.Moments, result.Truncated = moments[:min(len(moments), limit)], len(moments) > limit
			return result, err
		},
	})
}

// moments returns at least the newest n, newest first.
func (c *call) moments(ctx context.Context, history workspace.History, n int) ([]Moment, error) {
	recent, err := history.Recent(ctx, n)
	if err != nil || len(recent) == 0 {
		return nil, err
	}
	var moments []Moment
	for _, saved := range recent {
		moments = append(moments, Moment{Time: saved.CreatedAt, Saved: describeCheckpoint(saved), call: callOf(saved)})
	}
	for _, filter := range []audit.Filter{{Kind: audit.Command}, {Kind: audit.HostTool}, {Kind: audit.Approval}, {Decision: string(policy.Deny)}} {
		filter.Tenant, filter.Project, filter.Sandbox, filter.Limit = c.scope.Tenant, c.scope.Project, c.scope.Sandbox, n
		// Older entries may be those of a removed sandbox of the same name.
		filter.Since = recent[len(recent)-1].CreatedAt
		entries, err := c.backend.store.Audit().List(ctx, filter)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if filter.Kind != "" || entry.Kind == audit.Decision || entry.Kind == audit.Connection {
				moments = append(moments, Moment{Time: entry.Time, Entry: entry})
			}
		}
	}
	slices.SortStableFunc(moments, func(a, b Moment) int { return b.Time.Compare(a.Time) })
	return joinCommands(moments), nil
}

func callOf(saved checkpoint.Checkpoint) string {
	if i := slices.IndexFunc(saved.Conversation, func(m checkpoint.Message) bool { return m.Role == workspace.RoleCall }); i >= 0 {
		return saved.Conversation[i].Content
	}
	return ""
}

// joinCommands makes one moment of a checkpoint and the command just before it, if that caused it.
func joinCommands(moments []Moment) []Moment {
	var joined []Moment
	for _, m := range moments {
		if len(joined) > 0 && m.Entry.Kind == audit.Command {
			newer := &joined[len(joined)-1]
			if newer.Entry.Kind == "" && text.Head(newer.call, comparedCall) == text.Head(m.Entry.Tool+": "+m.Entry.Subject, comparedCall) {
				newer.Entry = m.Entry
				continue
			}
		}
		joined = append(joined, m)
	}
	return joined
}
