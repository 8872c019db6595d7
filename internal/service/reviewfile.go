package service

import (
	"context"
	"errors"
	"io"
	"net/http"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

const (
	// reviewPage is the size at which a page of a text ends, after the line that reaches it. Most source files fit in one,
	// and so can be coloured as a whole.
	reviewPage = 128 << 10
	// maxImage is the size of the largest image that is shown.
	maxImage = 8 << 20
)

// A ReviewFileRequest names a file of a view.
type ReviewFileRequest struct {
	View
	Key string `json:"key"` // see [FileReview]
}

// A ReviewFileResult says how the two versions of a file differ.
type ReviewFileResult struct {
	Before  *FileVersion       `json:"before,omitempty"` // nil if there is no such version
	After   *FileVersion       `json:"after,omitempty"`
	Changes []merge.LineChange `json:"changes,omitempty" mask:"-"`
	Remark  string             `json:"remark,omitempty"`
}

// A FileVersion is one side of a change. A binary one has no lines.
type FileVersion struct {
	Size       int64  `json:"size"`
	Lines      int    `json:"lines"`
	PageStarts []int  `json:"page_starts,omitempty"` // the first line of each page, from zero
	FirstPage  string `json:"first_page,omitempty"`
	CRLF       bool   `json:"crlf,omitempty"` // most of its lines end so
	Image      []byte `json:"image,omitempty"`
	MediaType  string `json:"media_type,omitempty" mask:"-"` // of the image
}

// A ReviewPageRequest asks for a page of one version of a text.
type ReviewPageRequest struct {
	ReviewFileRequest
	After bool `json:"after,omitempty"`
	Page  int  `json:"page"`
}

// A ReviewPageResult holds whole lines, with their ends.
type ReviewPageResult struct {
	Text string `json:"text"`
}

// A comparedFile is a file that has been read, masked and cut into pages.
type comparedFile struct {
	key           string
	before, after comparedVersion
	changes       []merge.LineChange
	remark        string
}

type comparedVersion struct {
	described *FileVersion
	pages     []string
}

// ReviewFile compares the two versions of a file that [Service.Review] has listed.
func (s *Service) ReviewFile(ctx context.Context, caller Caller, request ReviewFileRequest) (ReviewFileResult, error) {
	return perform(ctx, s, caller, viewOperation(ctx, request.View, func(r reviewer) (ReviewFileResult, error) {
		file, err := r.file(ctx, request.Key)
		if err != nil {
			return ReviewFileResult{}, err
		}
		return ReviewFileResult{Before: file.before.described, After: file.after.described, Changes: file.changes, Remark: file.remark}, nil
	}))
}

// ReviewPage returns more of a text than [Service.ReviewFile] gave.
func (s *Service) ReviewPage(ctx context.Context, caller Caller, request ReviewPageRequest) (ReviewPageResult, error) {
	return perform(ctx, s, caller, viewOperation(ctx, request.View, func(r reviewer) (ReviewPageResult, error) {
		file, err := r.file(ctx, request.Key)
		if err != nil {
			return ReviewPageResult{}, err
		}
		pages := file.before.pages
		if request.After {
			pages = file.after.pages
		}
		if request.Page < 0 || request.Page >= len(pages) {
			return ReviewPageResult{}, errs.InvalidArgument.Errorf("that version of the file has no page %d", request.Page)
		}
		return ReviewPageResult{pages[request.Page]}, nil
	}))
}

// file reads a file from the store if it can, and otherwise makes the review again to copy its content.
func (r reviewer) file(ctx context.Context, key string) (*comparedFile, error) {
	cache := &r.backend.reviews
	cache.content.Lock()
	defer cache.content.Unlock()
	if cache.file != nil && cache.file.key == key {
		return cache.file, nil
	}
	kept, known := cache.get(r.cached).files[key]
	change := kept.FileChange
	read := func(objects tree.Objects) (err error) {
		cache.file, err = r.compare(ctx, objects, change)
		return err
	}
	if known {
		if err := r.stored.ReadChange(ctx, change, cache.copies, read); !errors.Is(err, workspace.ErrUnstored) {
			return cache.file, err
		}
	}
	err := r.stored.Review(ctx, r.request, func(review *workspace.Review) (err error) {
		i := slices.IndexFunc(review.Files, func(f workspace.FileChange) bool { return f.Key == key })
		if i < 0 {
			return errs.Conflict.Errorf("the file has changed since it was listed; read the new diff")
		}
		change = review.Files[i]
		cache.copies, err = r.stored.CopyUnstored(ctx, review, i)
		return err
	})
	if err == nil {
		err = r.stored.ReadChange(ctx, change, cache.copies, read)
	}
	return cache.file, err
}

func (r reviewer) compare(ctx context.Context, objects tree.Objects, change workspace.FileChange) (*comparedFile, error) {
	compared, err := merge.Compare(ctx, objects, tree.Delta{Old: change.Before, New: change.After})
	if err != nil {
		return nil, err
	}
	file := &comparedFile{key: change.Key}
	if compared == nil {
		var errBefore, errAfter error
		file.before.described, errBefore = binaryVersion(ctx, objects, change.Before)
		file.after.described, errAfter = binaryVersion(ctx, objects, change.After)
		if err := errors.Join(errBefore, errAfter); err != nil {
			return nil, err
		}
		return file, nil
	}
	file.changes, file.remark = compared.Changes, compared.Remark
	file.before, file.after = r.textVersion(change.Path, change.Before, compared.Before), r.textVersion(change.Path, change.After, compared.After)
	return file, nil
}

// textVersion masks a text before it cuts it, since half a secret is not recognised.
func (r reviewer) textVersion(name string, e tree.Entry, content []byte) (v comparedVersion) {
	if !e.Exists() {
		return v
	}
	text := escapeInvalid(r.masker.Mask(string(content)))
	v.described = &FileVersion{Size: max(e.Size, int64(len(e.Target))), CRLF: 2*strings.Count(text, "\r\n") > strings.Count(text, "\n")}
	if e.Kind == tree.File && strings.EqualFold(path.Ext(name), ".svg") && len(text) <= maxImage {
		v.described.Image, v.described.MediaType = []byte(text), "image/svg+xml"
	}
	start, end := 0, 0
	for line := range strings.Lines(text) {
		if start == end {
			v.described.PageStarts = append(v.described.PageStarts, v.described.Lines)
		}
		v.described.Lines++
		end += len(line)
		if end-start >= reviewPage || end == len(text) {
			v.pages, start = append(v.pages, text[start:end]), end
		}
	}
	if len(v.pages) > 0 {
		v.described.FirstPage = v.pages[0]
	}
	return v
}

func binaryVersion(ctx context.Context, objects tree.Objects, e tree.Entry) (*FileVersion, error) {
	if !e.Exists() {
		return nil, nil
	}
	version := &FileVersion{Size: e.Size}
	if e.Kind != tree.File || e.Size > maxImage {
		return version, nil
	}
	blob, err := objects.OpenBlob(ctx, e.Hash)
	if err != nil {
		return nil, err
	}
	defer blob.Close()
	content, err := io.ReadAll(io.LimitReader(blob, maxImage+1))
	version.Size = int64(len(content)) // The file of a commit has no size until it is read.
	if kind := http.DetectContentType(content); strings.HasPrefix(kind, "image/") && len(content) <= maxImage {
		version.Image, version.MediaType = content, kind
	}
	return version, err
}
