package service

import (
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/guest/wire/content"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/workspace"
)

// Read gives a page of a file or folder, as it is now or at a checkpoint.
func (s *Service) Read(ctx context.Context, caller Caller, request ReadRequest) (ReadResult, error) {
	charset, errCharset := content.LookupCharset(request.Charset)
	return perform(ctx, s, caller, operation[ReadResult]{
		tool: "read", target: request.Target, needs: needs{sandbox: true, oneTrip: request.Checkpoint == "", showsContent: true},
		judge: func(c *call) (gate.Action, error) {
			if request.Offset < 0 || request.Limit < 0 {
				return gate.Action{}, errs.InvalidArgument.Errorf("offset and limit must not be negative")
			}
			return unjudged(request.Path), cmp.Or(checkPath("path", request.Path), checkEncoding(request.Encoding), errCharset, c.mayName(request.Checkpoint))
		},
		run: func(c *allowedCall) (ReadResult, error) {
			page := wire.ReadRequest{
				Path: c.layout.file(request.Path), Base64: request.Encoding == EncodingBase64, Offset: request.Offset, Limit: request.Limit,
				Charset: request.Charset, Numbered: request.LineNumbers,
				NoImage: s.options.Memory != nil, // Any other page is small, so it holds no memory while it waits for the guest.
			}
			readPage := func(page wire.ReadRequest) (wire.ReadResult, error) {
				if request.Checkpoint != "" {
					return c.readAt(ctx, request.Checkpoint, page)
				}
				return callGuest(ctx, c, wire.Read, page)
			}
			read, err := readPage(page)
			if err == nil && page.NoImage && read.Kind == wire.KindImage {
				page.NoImage = false
				if err = c.reserve(ctx, readMemory); err == nil {
					read, err = readPage(page)
				}
			}
			if err == nil {
				err = c.maskNamedEnvFiles(ctx, request.Path)
			}
			c.maskIn(charset)
			c.note(shortLine(read.Note))
			if read.Invalid {
				c.note(invalidNote(read))
			}
			plain := read.Content
			switch {
			case err != nil || c.masker == nil || plain == "":
			case page.Base64:
				read.Content, err = c.blankEncoded(read, page, readPage)
			case read.Truncated && !strings.HasSuffix(plain, "\n"):
				read.Content = strings.TrimSuffix(c.masker.MaskCut(plain+"…"), "…")
			default:
				read.Content = c.masker.Mask(plain)
			}
			if read.Content != plain {
				c.note("The file holds a secret, shown as " + mask.Placeholder + ". Programs get the real value, and write and edit keep it where you leave the " + mask.Placeholder + " in place.")
			}
			return readResult(read), err
		},
	})
}

func invalidNote(read wire.ReadResult) string {
	note := "The file is not valid " + strings.ToUpper(cmp.Or(read.Charset, "utf-8")) + ", and \ufffd stands for the bytes that are not."
	if read.Marked {
		return note + " Its byte-order mark overrides charset, so read those with encoding base64."
	}
	return note + " Name its encoding in charset, such as windows-1252, shift_jis or gbk. Without that, edit changes only plain ASCII in it."
}

// shownText replaces the bytes that are not UTF-8. Mask the text first, since a secret may have such bytes.
func shownText(s string) string { return strings.ToValidUTF8(s, "\ufffd") }

// blankEncoded hides the secrets in a page of base64. It reads beyond the page, whose ends may cut one.
func (c *call) blankEncoded(read wire.ReadResult, page wire.ReadRequest, readPage func(wire.ReadRequest) (wire.ReadResult, error)) (string, error) {
	size := int64(base64.RawStdEncoding.DecodedLen(len(strings.TrimRight(read.Content, "="))))
	var before int64
	if page.Offset > 0 || read.Truncated {
		margin := int64(c.masker.Longest())
		before = min(margin, page.Offset)
		page.Offset, page.Limit = page.Offset-before, before+size+margin
		page.MaxBytes = base64.StdEncoding.EncodedLen(int(page.Limit))
		var err error
		if read, err = readPage(page); err != nil {
			return "", err
		}
	}
	data, err := base64.StdEncoding.DecodeString(read.Content)
	if err != nil || int64(len(data)) < before+size {
		return "", errs.Conflict.Errorf("%s changed while it was read; try again", page.Path.Name)
	}
	c.masker.Blank(data)
	return base64.StdEncoding.EncodeToString(data[before : before+size]), nil
}

func checkEncoding(encoding string) error {
	if encoding != "" && encoding != EncodingText && encoding != EncodingBase64 {
		return errs.InvalidArgument.Errorf("encoding must be %s or %s", EncodingText, EncodingBase64)
	}
	return nil
}

func (c *allowedCall) readAt(ctx context.Context, checkpoint string, page wire.ReadRequest) (read wire.ReadResult, _ error) {
	inside, err := c.layout.inWorkspace(page.Path.Name)
	if err != nil {
		return read, err
	}
	err = c.conn.Workspace.ReadAt(ctx, checkpoint, c.layout.root, inside, func(found workspace.Stored) (err error) {
		if found.Content != nil {
			c.maskStored(found.Secrets)
			read, err = content.Read(found.Content, storedInfo(found.Entry), page)
			return err
		}
		entries := make([]wire.FileInfo, len(found.Listing))
		for i, entry := range found.Listing {
			entries[i] = storedInfo(entry)
		}
		read, err = content.List(entries, storedInfo(found.Entry), page)
		return err
	})
	return read, err
}

func storedInfo(e tree.Entry) wire.FileInfo {
	info := wire.FileInfo{Name: e.Name, Size: e.Size, Mode: fileMode(e.Mode), ModTime: time.Unix(0, e.MTime), Target: e.Target}
	switch e.Kind {
	case tree.Dir:
		info.Mode |= fs.ModeDir
	case tree.Link:
		info.Mode |= fs.ModeSymlink | fs.ModePerm
	}
	return info
}

func readResult(read wire.ReadResult) ReadResult {
	result := ReadResult{
		Kind: read.Kind, Content: shownText(read.Content), Size: read.Size, Mode: octal(read.Mode), MediaType: read.MediaType,
		Charset: read.Charset, Marked: read.Marked, Truncated: read.Truncated, NextOffset: read.NextOffset, Image: read.Image,
	}
	for _, info := range read.Entries {
		entry := Entry{Name: info.Name, Kind: EntryOther, Mode: octal(info.Mode), Target: info.Target}
		switch info.Mode.Type() {
		case 0:
			entry.Kind, entry.Size = EntryFile, info.Size
		case fs.ModeDir:
			entry.Kind = EntryDirectory
		case fs.ModeSymlink:
			entry.Kind = EntryLink
		}
		result.Entries = append(result.Entries, entry)
	}
	return result
}

// specialBits pairs the bits of chmod beyond the permissions with Go's.
func specialBits() map[uint32]fs.FileMode {
	return map[uint32]fs.FileMode{0o4000: fs.ModeSetuid, 0o2000: fs.ModeSetgid, 0o1000: fs.ModeSticky}
}

func fileMode(bits uint32) fs.FileMode {
	mode := fs.FileMode(bits).Perm()
	for bit, flag := range specialBits() {
		if bits&bit != 0 {
			mode |= flag
		}
	}
	return mode
}

func octal(mode fs.FileMode) string {
	bits := uint32(mode.Perm())
	for bit, flag := range specialBits() {
		if mode&flag != 0 {
			bits |= bit
		}
	}
	return fmt.Sprintf("%04o", bits)
}
