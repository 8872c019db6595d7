package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

const (
	defaultMoments = 100
	maxMoments     = 5000
	// comparedCall is how much of a command must match a checkpoint's cause. Both are stored cut.
	comparedCall = 1 << 10
)

// A TimelineRequest asks for the latest moments of a sandbox.
type TimelineRequest struct {
	Target
	Limit int    `json:"limit,omitempty"`
	Known string `json:"known,omitempty"` // the version that the caller has; if it still holds, no moments are listed
}

// A TimelineResult lists moments, newest first.
type TimelineResult struct {
	Version   string   `json:"version" mask:"-"`
	Head      string   `json:"head,omitempty" mask:"-"` // the newest checkpoint
	Unsaved   string   `json:"unsaved,omitempty"`       // why later changes are in no checkpoint
	Moments   []Moment `json:"moments,omitempty"`
	Truncated bool     `json:"truncated,omitempty"` // there are older ones
	Notes
}

// A Moment is an entry of the audit log, a checkpoint, a command with the checkpoint that it caused, or the undo of an
// apply.
type Moment struct {
	Time      time.Time   `json:"time"`
	Entry     audit.Entry `json:"entry,omitzero"`
	HasOutput bool        `json:"has_output,omitempty"` // see [Service.Output]
	Saved     Checkpoint  `json:"checkpoint,omitzero"`
	CanUndo   bool        `json:"can_undo,omitempty"`        // it is a discard, a pull or the project's last apply
	Undone    bool        `json:"undone,omitempty"`          // it is an apply that was undone
	Undoes    string      `json:"undoes,omitempty" mask:"-"` // the checkpoint of the apply that it took back
	call      string      // that caused the checkpoint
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
			last, errAudit := c.backend.store.Audit().List(ctx, audit.Filter{Tenant: caller.Tenant, Limit: 1})
			behind, errUnsaved := c.backend.unsavedTable().Get(ctx, caller.Tenant, history.ID())
			applies, errApplies := c.applies(ctx)
			if err := errors.Join(errHead, errAudit, errUnsaved, errApplies); err != nil || len(head) == 0 {
				return result, err
			}
			if behind != nil && behind.Head == head[0].ID {
				result.Unsaved = behind.Reason
			}
			var seq int64
			if len(last) > 0 {
				seq = last[0].Seq
			}
			result.Head, result.Version = head[0].ID, digest(applies, fmt.Sprint(head[0].ID, " ", seq, " ", limit))
			if result.Version == request.Known {
				return result, nil
			}
			moments, err := c.moments(ctx, history, applies, limit+1)
			result.Moments, result.Truncated = moments[:min(len(moments), limit)], len(moments) > limit
			return result, err
		},
	})
}

// applies returns the project's applies by their checkpoints, or none if the caller has no project.
func (c *call) applies(ctx context.Context) (map[string]workspace.PastApply, error) {
	if hasProject := c.needOwnProject() == nil; !hasProject {
		return nil, nil
	}
	return c.backend.manager.Projects.Of(c.loaded).Applies(ctx)
}

// moments returns at least the newest n, newest first.
func (c *call) moments(ctx context.Context, history workspace.History, applies map[string]workspace.PastApply, n int) ([]Moment, error) {
	recent, err := history.Recent(ctx, n)
	if err != nil || len(recent) == 0 {
		return nil, err
	}
	var moments []Moment
	for _, saved := range recent {
		call, apply := callOf(saved), applies[saved.ID]
		moments = append(moments, Moment{
			Time: saved.CreatedAt, Saved: describeCheckpoint(saved), call: call, Undone: !apply.UndoneAt.IsZero(),
			CanUndo: apply.Last || !saved.ParentPruned && (saved.Reason == checkpoint.Pull || strings.HasPrefix(call, toolDiscard+":")),
		})
		if !apply.UndoneAt.IsZero() {
			moments = append(moments, Moment{Time: apply.UndoneAt, Undoes: saved.ID})
		}
	}
	entries, err := c.entriesSince(ctx, recent[len(recent)-1], n)
	for _, entry := range entries {
		hasOutput := entry.Output != ""
		entry.Output = ""
		moments = append(moments, Moment{Time: entry.Time, Entry: entry, HasOutput: hasOutput})
	}
	slices.SortStableFunc(moments, func(a, b Moment) int { return b.Time.Compare(a.Time) })
	return joinCommands(moments), err
}

// entriesSince returns the newest n entries of each kind that a timeline shows, back to its oldest checkpoint.
func (c *call) entriesSince(ctx context.Context, oldest checkpoint.Checkpoint, n int) (shown []audit.Entry, _ error) {
	list := func(filter audit.Filter) ([]audit.Entry, error) {
		filter.Tenant, filter.Project, filter.Sandbox, filter.Limit = c.scope.Tenant, c.scope.Project, c.scope.Sandbox, n
		return c.backend.store.Audit().List(ctx, filter)
	}
	since := oldest.CreatedAt
	if oldest.Parent == "" {
		// A refused call makes no sandbox, so refusals and approvals can be older than the first checkpoint. What
		// came before a command or a destroy belongs to an earlier sandbox of the same name.
		earlier, err := list(audit.Filter{Before: since})
		if err != nil {
			return nil, err
		}
		for _, entry := range slices.Backward(earlier) {
			if entry.Kind != audit.Decision && entry.Kind != audit.Approval || entry.Tool == "destroy" {
				break
			}
			since = entry.Time
		}
	}
	for _, filter := range []audit.Filter{{Kind: audit.Command}, {Kind: audit.HostTool}, {Kind: audit.Approval}, {Decision: string(policy.Deny)}} {
		filter.Since = since
		entries, err := list(filter)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if filter.Kind != "" || entry.Kind == audit.Decision || entry.Kind == audit.Connection {
				shown = append(shown, entry)
			}
		}
	}
	return shown, nil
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
				newer.Entry, newer.HasOutput = m.Entry, m.HasOutput
				continue
			}
		}
		joined = append(joined, m)
	}
	return joined
}
