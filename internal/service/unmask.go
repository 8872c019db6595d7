package service

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/guest/wire/content"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
)

// unmaskWrite returns a file's new content with the secrets that it holds now in place of their masks.
// With raw, the content is bytes as base64 shows them, and else text as read shows it.
func (c *allowedCall) unmaskWrite(ctx context.Context, write wire.WriteRequest, raw bool) ([]byte, error) {
	if !strings.Contains(string(write.Content), mask.Placeholder) {
		return write.Content, nil
	}
	data, err := c.contentToReplace(ctx, write.Path)
	if err != nil {
		return nil, err
	}
	present := string(data)
	if !raw {
		present = content.Text(data)
	}
	unmasked, err := c.unmask(write.Path, present, string(write.Content))
	return []byte(unmasked), err
}

// edit changes a file as the caller sees it: a mask matches its secret, and nothing matches inside one.
func (c *allowedCall) edit(ctx context.Context, request wire.EditRequest) (wire.EditResult, error) {
	// A caller who spells out a whole secret knows what the file holds.
	if !strings.Contains(request.Old+request.New, mask.Placeholder) && (!c.masker.Touches(request.Old) || c.masker.Mask(request.Old) != request.Old) {
		return wire.Edit.Call(ctx, c.conn.Session, request)
	}
	data, err := c.contentToReplace(ctx, request.Path)
	if err != nil {
		return wire.EditResult{}, err
	}
	present := content.Text(data)
	shown := c.masker.Mask(present)
	if shown == present {
		return wire.Edit.Call(ctx, c.conn.Session, request)
	}
	request.Old = c.masker.Mask(request.Old)
	edited, result, err := content.Edit([]byte(shown), request)
	if err != nil {
		return result, err
	}
	unmasked, err := c.unmask(request.Path, present, string(edited))
	if err != nil {
		return result, err
	}
	// With the whole text as the old one, a file that has changed meanwhile is left alone.
	written, err := wire.Edit.Call(ctx, c.conn.Session, wire.EditRequest{Path: request.Path, Old: present, New: unmasked})
	result.Path = written.Path
	return result, err
}

// contentToReplace returns nothing for a file that cannot have been shown, or if there are no secrets.
func (c *allowedCall) contentToReplace(ctx context.Context, path wire.Path) ([]byte, error) {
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
