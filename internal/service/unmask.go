package service

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/guest/wire/content"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
)

// maskIn has the call also hide its secrets as they read in a charset, since they are known by their bytes.
func (c *call) maskIn(charset content.Charset) { c.masker = c.masker.Converted(charset.Decode) }

// unmaskWrite returns a file's new content with the secrets that it holds now in place of their masks.
func (c *allowedCall) unmaskWrite(ctx context.Context, write wire.WriteRequest) ([]byte, error) {
	if !strings.Contains(string(write.Content), mask.Placeholder) {
		return write.Content, nil
	}
	data, err := c.contentToReplace(ctx, write.Path)
	if err != nil {
		return nil, err
	}
	present := string(data)
	if write.Text {
		charset, _ := content.LookupCharset(write.Charset) // It was checked with the other arguments.
		c.maskIn(charset)
		present = content.Decode(write.Path.Name, data, charset).Text
	}
	unmasked, err := c.unmask(write.Path, present, string(write.Content))
	return []byte(unmasked), err
}

// edit changes a file as the caller sees it: a mask matches its secret, and nothing matches inside one.
func (c *allowedCall) edit(ctx context.Context, request wire.EditRequest) (wire.EditResult, error) {
	charset, _ := content.LookupCharset(request.Charset) // It was checked with the other arguments.
	c.maskIn(charset)
	if !slices.ContainsFunc(request.Edits, func(r wire.Replacement) bool {
		// A caller who spells out a whole secret knows what the file holds.
		return strings.Contains(r.Old+r.New, mask.Placeholder) || c.masker.Touches(r.Old) && c.masker.Mask(r.Old) == r.Old
	}) {
		return callAndScan(ctx, c, wire.Edit, request)
	}
	data, err := c.contentToReplace(ctx, request.Path)
	if err != nil {
		return wire.EditResult{}, err
	}
	c.maskIn(charset) // The file may have brought more secrets.
	present := content.Decode(request.Path.Name, data, charset)
	shown := c.masker.Mask(present.Text)
	if shown == present.Text {
		return callAndScan(ctx, c, wire.Edit, request)
	}
	for i, r := range request.Edits {
		request.Edits[i].Old = c.masker.Mask(r.Old)
	}
	edited, result, err := present.Showing(shown).Edit(request.Edits)
	if err != nil {
		return result, err
	}
	unmasked, err := c.unmask(request.Path, present.Text, edited.Text)
	if err != nil {
		return result, err
	}
	request.Edits, request.Whole = nil, &wire.Replacement{Old: present.Text, New: unmasked}
	written, err := callAndScan(ctx, c, wire.Edit, request)
	result.Path = written.Path
	return result, err
}

// contentToReplace returns nothing for a file that cannot have been shown, or if there are no secrets.
func (c *allowedCall) contentToReplace(ctx context.Context, path wire.Path) ([]byte, error) {
	if c.presumed != nil {
		if err := c.maskEnvFiles(ctx); err != nil {
			return nil, err
		}
	}
	if err := c.maskNamedEnvFiles(ctx, path.Name); err != nil || c.masker == nil {
		return nil, err
	}
	file, _, err := wire.Open(ctx, c.conn.Session, wire.OpenRequest{Path: path})
	if errors.Is(err, errs.NotFound) || errors.Is(err, errs.Denied) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, wire.MaxEdit))
}

func (c *call) unmask(path wire.Path, present, edited string) (string, error) {
	unmasked, restored, ok := c.masker.Unmask(present, edited)
	if !ok {
		return "", errs.Conflict.Errorf("%s holds a secret that is shown as %s, and it is unclear where it belongs in the new text, so nothing was written; "+
			"change one line at a time with edit", path.Name, mask.Placeholder)
	}
	if restored > 0 {
		c.note(fmt.Sprintf("The file keeps the real text of %s where you saw %s.", text.Count(restored, "secret"), mask.Placeholder))
	}
	return unmasked, nil
}
