package workspace

import (
	"cmp"
	"context"
	"io"
	"mime"
	"path"
	"slices"
	"strconv"
	"unicode/utf8"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// The roles of the messages in a checkpoint's conversation.
const (
	RoleCall = "tool"
	RoleNote = "note"
)

// Limits of a snapshot.
const (
	MaxLabel     = 200 // characters
	MaxNote      = 64 << 10
	MaxArtifacts = 32
	MaxArtifact  = 64 << 20
)

// A SnapshotRequest describes a named checkpoint. Every field may be empty.
type SnapshotRequest struct {
	Label     string
	Note      string
	Artifacts []wire.Path // files anywhere in the sandbox
}

func (r SnapshotRequest) check() error {
	switch {
	case slices.Contains([]string{NameBase, NamePrevious, NameProject, NameNow}, r.Label):
		return errs.InvalidArgument.Errorf("the label %q has a meaning of its own; choose another", r.Label)
	case utf8.RuneCountInString(r.Label) > MaxLabel || text.Line(r.Label) != r.Label:
		return errs.InvalidArgument.Errorf("a label is one line of at most %d visible characters; put the rest in the note", MaxLabel)
	case len(r.Note) > MaxNote:
		return errs.LimitExceeded.Errorf("the note is longer than %s; write it to a file and attach that as an artifact", text.Size(MaxNote))
	case len(r.Artifacts) > MaxArtifacts:
		return errs.LimitExceeded.Errorf("a snapshot takes at most %d artifacts; pack them into an archive", MaxArtifacts)
	}
	return nil
}

// Snapshot scans the whole workspace and always adds a checkpoint.
func (w *Workspace) Snapshot(ctx context.Context, request SnapshotRequest, cause Cause) (checkpoint.Checkpoint, Outcome, error) {
	if err := request.check(); err != nil {
		return checkpoint.Checkpoint{}, Outcome{}, err
	}
	t, err := w.beginScanned(ctx)
	if err != nil {
		return checkpoint.Checkpoint{}, Outcome{}, err
	}
	defer t.release()
	changes, err := t.compare(ctx, t.head.Root, t.present)
	next := t.nextCheckpoint(checkpoint.Named, changes)
	next.ID, next.Label = checkpoint.NewID(), request.Label
	if request.Note != "" {
		next.Conversation = []checkpoint.Message{{Role: RoleNote, Content: request.Note}}
	}
	for i := 0; i < len(request.Artifacts) && err == nil; i++ {
		artifact := checkpoint.Artifact{ID: strconv.Itoa(i + 1)}
		err = t.attach(ctx, &artifact, request.Artifacts[i])
		next.Artifacts = append(next.Artifacts, artifact)
	}
	if err == nil {
		err = t.isolation.snapshot(ctx, next.ID)
	}
	if err == nil {
		err = t.append(ctx, next, cause)
	}
	return t.head, t.outcome(changes), err
}

// attach stores a file of the sandbox as the content of an artifact.
func (t *txn) attach(ctx context.Context, artifact *checkpoint.Artifact, file wire.Path) error {
	content, info, err := wire.Open(ctx, t.session, wire.OpenRequest{Path: file})
	if err != nil {
		return err
	}
	defer content.Close()
	if info.Size > MaxArtifact {
		return errs.LimitExceeded.Errorf("the artifact %q is larger than %s; leave it in the workspace, which the checkpoint holds anyway", file.Name, text.Size(MaxArtifact))
	}
	hash, size, err := t.batch.PutBlob(ctx, io.LimitReader(content, MaxArtifact))
	artifact.Name, artifact.Size, artifact.BlobKey = file.Name, size, checkpoint.ArtifactKey(hash)
	artifact.MediaType = cmp.Or(mime.TypeByExtension(path.Ext(file.Name)), "application/octet-stream")
	return err
}
