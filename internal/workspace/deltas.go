package workspace

import (
	"cmp"
	"context"
	"io"
	"io/fs"
	"os"
	"slices"

	"sandbox-mcp/internal/files/delta"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
)

// Across a network, only the content that the other side lacks is sent. All that is compared here comes from the
// workspace's own history, so a guest learns nothing of other files.

const (
	// searchFrom is the size from which the whole workspace is searched for a file that is about to be sent.
	searchFrom = 1 << 20
	// maxBasis bounds the earlier versions that one fetch keeps in a temporary file.
	maxBasis = 4 << 30
)

// A deltaEditor has the guest take what it can of new content from the files that it has. If one of those has changed
// since it was scanned, the edit fails with errs.Conflict, and changes nothing.
type deltaEditor struct {
	*wire.FolderEditor
	paths map[tree.Hash]string // where the workspace has some content
	sign  func(tree.Entry) (delta.Signature, error)
}

// withDeltas returns an editor for a rewrite, which reads from batch.
func withDeltas(ctx context.Context, to *wire.FolderEditor, r rewrite, batch checkpoint.Batch) (editor, error) {
	e := deltaEditor{to, map[tree.Hash]string{}, func(old tree.Entry) (delta.Signature, error) {
		return appendSignature(ctx, nil, batch, old.Hash, io.Discard)
	}}
	var largest int64
	err := r.ops(ctx, func(op folder.Op) error {
		if op.Old.Kind == tree.File {
			e.paths[op.Old.Hash] = op.Path
		}
		if op.NeedsContent() {
			largest = max(largest, op.New.Size)
		}
		return nil
	})
	if err != nil || largest < searchFrom {
		return e, err
	}
	return e, tree.Walk(ctx, batch, r.from, func(path string, found tree.Entry) error {
		switch {
		case found.Kind == tree.Dir && found.Size < searchFrom:
			return fs.SkipDir
		case found.Kind == tree.File && found.Size >= searchFrom:
			e.paths[found.Hash] = path
		}
		return nil
	})
}

func (e deltaEditor) Add(op folder.Op, content io.Reader) error {
	if !op.NeedsContent() {
		return e.FolderEditor.Add(op, content)
	}
	if path, ok := e.paths[op.New.Hash]; ok {
		return e.AddCopy(op, path)
	}
	if worthDelta(op.Old, op.New) {
		// Without the earlier version, the file is sent whole.
		if known, err := e.sign(op.Old); err == nil {
			return e.AddDelta(op, content, known)
		}
	}
	return e.FolderEditor.Add(op, content)
}

func worthDelta(old, now tree.Entry) bool {
	return old.Kind == tree.File && min(old.Size, now.Size) >= delta.MinSize
}

// appendSignature adds a stored file to a signature, and writes its content to also.
func appendSignature(ctx context.Context, to delta.Signature, batch checkpoint.Batch, hash tree.Hash, also io.Writer) (delta.Signature, error) {
	// Opening a blob that was never stored would count as damage.
	if _, stored, err := batch.HasBlob(ctx, hash); !stored {
		return nil, cmp.Or(err, fs.ErrNotExist)
	}
	blob, err := batch.OpenBlob(ctx, hash)
	if err != nil {
		return nil, err
	}
	defer blob.Close()
	return to.Append(io.TeeReader(blob, also))
}

// offerBasis lets a remote scan send files as their differences from the stored earlier versions, until done is called.
// The store reads a file only from its start, so those go into a temporary file. After any failure they are sent whole.
func offerBasis(ctx context.Context, batch checkpoint.Batch, from scan, files []wantedFile) (done func()) {
	scanned, ok := from.(*wire.Scanned)
	if !ok || !scanned.Remote {
		return func() {}
	}
	var earlier []tree.Hash
	var total int64
	for _, f := range files {
		if f.earlier.Exists() && total+f.earlier.Size <= maxBasis && !slices.Contains(scanned.Sent, f.path) {
			earlier, total = append(earlier, f.earlier.Hash), total+f.earlier.Size
		}
	}
	if len(earlier) == 0 {
		return func() {}
	}
	basis, err := os.CreateTemp("", "sandbox-mcp-basis-")
	if err != nil {
		return func() {}
	}
	err = os.Remove(basis.Name())
	var known delta.Signature
	for i := 0; i < len(earlier) && err == nil; i++ {
		known, err = appendSignature(ctx, known, batch, earlier[i], basis)
	}
	if err == nil {
		scanned.SetBasis(known, basis)
	}
	return func() {
		scanned.SetBasis(nil, nil)
		_ = basis.Close()
	}
}
