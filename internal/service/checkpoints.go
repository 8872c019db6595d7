package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

const (
	maxHistory = 100_000
	// maxRemoteHistory is lower, so that a list fits in a team server's memory budget.
	maxRemoteHistory = 5000
	// maxRemoteText bounds the notes and artifacts' names in such a list.
	maxRemoteText = 4 << 20
	// recentSnapshots is how far back [Service.Snapshots] looks.
	recentSnapshots = 1000
	// maxAttachment is the largest artifact that is read back in one piece.
	maxAttachment = 16 << 20
)

// Snapshot always adds a named checkpoint.
func (s *Service) Snapshot(ctx context.Context, caller Caller, request SnapshotRequest) (SnapshotResult, error) {
	return perform(ctx, s, caller, operation[SnapshotResult]{
		tool: "snapshot", target: request.Target, needs: needs{sandbox: true, storesState: true},
		judge: func(*call) (gate.Action, error) {
			for _, name := range request.Artifacts {
				if err := checkPath("an element of artifacts", name); err != nil {
					return gate.Action{}, err
				}
			}
			return unjudged(request.Label), nil
		},
		run: func(c *allowedCall) (SnapshotResult, error) {
			snapshot := workspace.SnapshotRequest{Label: c.masker.Mask(request.Label), Note: c.masker.Mask(request.Note)}
			for _, name := range request.Artifacts {
				snapshot.Artifacts = append(snapshot.Artifacts, c.layout.file(name))
			}
			var saved checkpoint.Checkpoint
			r := c.startRecording(c.cause(cmp.Or(request.Note, request.Label)), func(ctx context.Context, cause workspace.Cause) (outcome workspace.Outcome, err error) {
				saved, outcome, err = c.conn.Workspace.Snapshot(ctx, snapshot, cause)
				return outcome, err
			})
			if !c.awaitRecording(ctx, r) {
				return SnapshotResult{}, fmt.Errorf("the snapshot goes on in the background: %w", ctx.Err())
			}
			c.note(r.outcome.Notices...)
			return SnapshotResult{Checkpoint: saved.ID, Label: saved.Label, Sandbox: c.name, Artifacts: describeCheckpoint(saved).Artifacts}, r.err
		},
	})
}

// Restore saves the present state, and makes the workspace equal to a checkpoint.
func (s *Service) Restore(ctx context.Context, caller Caller, request RestoreRequest) (RestoreResult, error) {
	return perform(ctx, s, caller, operation[RestoreResult]{
		tool: "restore", target: request.Target,
		needs: needs{sandbox: true, existing: true, restoreOnly: true, setup: sandbox.SetupInTheWay, storesState: true},
		judge: func(*call) (gate.Action, error) {
			if request.Checkpoint == "" {
				return gate.Action{}, errs.InvalidArgument.Errorf("checkpoint must not be empty: give an id, a label, previous or base")
			}
			return unjudged(request.Checkpoint), nil
		},
		judgeInPlace: func(c *call, w workspaceReader) (gate.Action, error) {
			return c.judgeRestoreInPlace(ctx, w, request.Checkpoint)
		},
		run: func(c *allowedCall) (RestoreResult, error) {
			restore := workspace.RestoreRequest{Checkpoint: request.Checkpoint}
			if !caller.User {
				restore.Connected = func(ctx context.Context, id string) (bool, error) {
					return c.backend.locks.heldAnywhere(ctx, clientLock(id))
				}
			}
			restored, err := c.conn.Workspace.Restore(ctx, restore, c.cause(request.Checkpoint))
			c.note(restored.Notice)
			return RestoreResult{
				Checkpoint: cmp.Or(restored.Checkpoint, restored.Head), Undo: restored.Undo,
				Changes: c.layout.outcome(restored.Outcome),
			}, err
		},
	})
}

// judgeRestoreInPlace asks, since the restore would rewrite the user's own files, and shows which.
func (c *call) judgeRestoreInPlace(ctx context.Context, w workspaceReader, name string) (gate.Action, error) {
	action := gate.Action{
		Subject: "restore the project to " + name,
		Verdict: policy.Verdict{}.MustAsk("restore "+name, "rewrites your own files, since the workspace is the project itself"),
	}
	if err := w.CheckRestore(ctx, name); err != nil {
		return action, err
	}
	target, err := restoreTarget(ctx, w, name)
	if err != nil {
		return action, err
	}
	action.Digest, action.Series = gate.Digest(target), name
	err = w.Diff(ctx, workspace.DiffRequest{From: workspace.NameNow, To: name}, func(d *workspace.Difference) (err error) {
		action.Detail, err = c.describePlan(ctx, &workspace.Plan{Difference: *d})
		return err
	})
	if errs.ClassOf(err) == errs.LimitExceeded {
		action.Detail = "The project is past workspace.max_files or max_size, so the changes cannot be listed. " +
			"What is too large for a checkpoint is moved to a hidden folder in it, which the result names."
		return action, nil
	}
	if name == CheckpointPrevious && errs.ClassOf(err) == errs.NotFound {
		return action, nil // the change to undo may be one that no checkpoint holds yet
	}
	return action, err
}

// restoreTarget returns what a name stands for now, so that an approval does not follow it when it moves.
func restoreTarget(ctx context.Context, w workspaceReader, name string) (string, error) {
	if name == CheckpointPrevious || name == CheckpointBase {
		head, err := w.Recent(ctx, 1)
		if err != nil || len(head) == 0 {
			return "", err
		}
		return head[0].ID, nil
	}
	found, err := w.Find(ctx, name)
	if err != nil {
		return "", err
	}
	return found.ID, nil
}

// History lists checkpoints, newest first. It starts no sandbox that has any.
func (s *Service) History(ctx context.Context, caller Caller, request HistoryRequest) (HistoryResult, error) {
	return perform(ctx, s, caller, operation[HistoryResult]{
		tool: "history", target: request.Target, needs: needs{existing: true},
		judge: func(*call) (gate.Action, error) {
			if request.Limit < 0 {
				return gate.Action{}, errs.InvalidArgument.Errorf("limit must not be negative")
			}
			return unjudged(""), nil
		},
		run: func(c *allowedCall) (HistoryResult, error) {
			limit := min(cmp.Or(request.Limit, DefaultHistory), maxHistory)
			if caller.Remote {
				limit = min(limit, maxRemoteHistory)
			}
			history, err := c.history(ctx)
			if errors.Is(err, errs.NotFound) && c.mayCreate() {
				err = nil
				if !caller.User {
					err = c.connect(ctx)
				}
			}
			if err != nil {
				return HistoryResult{}, err
			}
			if err := c.reserve(ctx, historyMemory(limit)); err != nil {
				return HistoryResult{}, err
			}
			result := HistoryResult{Sandbox: c.name, Checkpoints: []Checkpoint{}}
			var listed listedText
			err = history.Store.Walk(ctx, history.ID(), limit+1, func(saved checkpoint.Checkpoint) bool {
				if len(result.Checkpoints) == limit {
					result.Truncated = true
					return false
				}
				return listed.add(c.call, &result, describeCheckpoint(saved))
			})
			return result, err
		},
	})
}

// Snapshots lists the default sandbox's recent checkpoints that have a note or artifacts, with only the start of each
// note. It makes no sandbox.
func (s *Service) Snapshots(ctx context.Context, caller Caller) (HistoryResult, error) {
	return perform(ctx, s, caller, operation[HistoryResult]{
		tool: "history",
		query: func(c *call) (HistoryResult, error) {
			history, err := c.history(ctx)
			if err != nil {
				return HistoryResult{}, err
			}
			release, err := budget.Take(ctx, budget.Result, maxRemoteText)
			if err != nil {
				return HistoryResult{}, err
			}
			defer release()
			result := HistoryResult{Sandbox: c.name}
			var listed listedText
			err = history.Store.Walk(ctx, history.ID(), recentSnapshots, func(saved checkpoint.Checkpoint) bool {
				described := describeCheckpoint(saved)
				described.Note = text.Shorten(described.Note, maxQuoted)
				return described.Note == "" && described.Artifacts == nil || listed.add(c, &result, described)
			})
			return result, err
		},
	})
}

// listedText counts the bytes of the notes and artifacts' names in a list of checkpoints.
type listedText int

// add appends a checkpoint to a list, or ends the list if a remote caller's has no room for it.
func (l *listedText) add(c *call, to *HistoryResult, next Checkpoint) (added bool) {
	*l += listedText(len(next.Note))
	for _, artifact := range next.Artifacts {
		*l += listedText(len(artifact.Name))
	}
	if c.caller.Remote && *l > maxRemoteText {
		to.Truncated = true
		c.note(fmt.Sprintf("The list ends at %s of notes, whatever its limit. Older checkpoints can still be named by id or label.", text.Size(maxRemoteText)))
		return false
	}
	to.Checkpoints = append(to.Checkpoints, next)
	return true
}

func describeCheckpoint(saved checkpoint.Checkpoint) Checkpoint {
	described := Checkpoint{
		ID: saved.ID, Parent: saved.Parent, Label: saved.Label, Reason: string(saved.Reason), CreatedAt: saved.CreatedAt, Summary: saved.Summary,
	}
	for _, message := range saved.Conversation {
		if message.Role == workspace.RoleNote {
			described.Note = message.Content
		}
	}
	for _, artifact := range saved.Artifacts {
		described.Artifacts = append(described.Artifacts, Artifact{artifact.Name, artifact.MediaType, artifact.Size})
	}
	return described
}

// Attachment reads the note of a snapshot, or one of its artifacts.
func (s *Service) Attachment(ctx context.Context, caller Caller, request AttachmentRequest) (Attachment, error) {
	return perform(ctx, s, caller, operation[Attachment]{
		tool: "read", target: request.Target,
		judge: always(cmp.Or(request.Artifact, "the note") + " of " + request.Checkpoint),
		run: func(c *allowedCall) (Attachment, error) {
			history, err := c.history(ctx)
			if err != nil {
				return Attachment{}, err
			}
			saved, err := history.Find(ctx, request.Checkpoint)
			if err != nil {
				return Attachment{}, err
			}
			if note := describeCheckpoint(*saved).Note; request.Artifact == "" && note != "" {
				return Attachment{Content: note, MediaType: "text/plain"}, nil
			}
			i := slices.IndexFunc(saved.Artifacts, func(a checkpoint.Artifact) bool { return a.Name == request.Artifact })
			if i < 0 {
				return Attachment{}, errs.NotFound.Errorf("the checkpoint %s has no such note or artifact; history lists what it has", saved.ID)
			}
			if err := c.reserve(ctx, min(saved.Artifacts[i].Size, maxAttachment)*artifactMemory); err != nil {
				return Attachment{}, err
			}
			attachment, err := readArtifact(ctx, history, saved.Artifacts[i])
			c.maskProjectEnv(ctx)
			if envfile.IsName(path.Base(request.Artifact)) {
				c.maskStored(envfile.Secrets([]byte(text.Head(attachment.Content, envfile.MaxSize))))
			}
			return attachment, err
		},
	})
}

func readArtifact(ctx context.Context, history workspace.History, artifact checkpoint.Artifact) (Attachment, error) {
	if artifact.Size > maxAttachment {
		return Attachment{}, errs.LimitExceeded.Errorf("the artifact %q is larger than %s; read its path at that checkpoint in pages instead",
			artifact.Name, text.Size(maxAttachment))
	}
	blob, err := history.OpenArtifact(ctx, artifact)
	if err != nil {
		return Attachment{}, err
	}
	defer blob.Close()
	var content strings.Builder
	_, err = io.Copy(&content, blob)
	return Attachment{Content: content.String(), MediaType: artifact.MediaType}, err
}
