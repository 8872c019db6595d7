package service

import (
	"cmp"
	"context"
	"fmt"
	"slices"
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
