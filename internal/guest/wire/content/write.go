package content

import (
	"strings"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
)

// Write returns the bytes that replace a file with the request's text. They keep the byte-order mark and the
// line ends of old, which is empty for a new file. keptCRLF reports that this changed the text's line ends.
func Write(old []byte, request wire.WriteRequest) (data []byte, keptCRLF bool, _ error) {
	charset, err := LookupCharset(request.Charset)
	if err != nil {
		return nil, false, err
	}
	f, given := Decode(request.Path.Name, old, charset), string(request.Content)
	switch {
	case f.invalid && f.charset.mark == "" && request.Charset == "":
		return nil, false, errs.InvalidArgument.Errorf("%s is not valid UTF-8, so it was not changed; %s, or set charset to utf-8 to replace it with UTF-8",
			f.name, nameCharset)
	case f.invalid && strings.Contains(given, undecodable):
		return nil, false, errs.InvalidArgument.Errorf("%s has bytes that are not valid %s, and writing %s in their place would lose them; "+
			"read it with its true charset, or change it with edit", f.name, f.charset.name, undecodable)
	case f.charset.mark != "":
		given = strings.TrimPrefix(given, byteOrderMark)
	case len(old) == 0 && strings.EqualFold(request.Charset, "utf-16"): // Only a mark could tell the order of its bytes.
		given = byteOrderMark + strings.TrimPrefix(given, byteOrderMark)
	}
	text := withLineEndsOf(f.Text, given)
	data = []byte(f.charset.mark)
	if f.charset.name == utf8Name {
		return append(data, text...), text != given, nil
	}

	// Some charsets have two codes for one character, so a line that stays the same keeps its bytes.
	saved := map[string]string{}
	if f.charset.mark == "" {
		for line := range strings.Lines(f.data) {
			decoded, _ := f.charset.encoding.NewDecoder().String(line)
			saved[decoded] = line
		}
	}
	for line := range strings.Lines(text) {
		encoded, same := saved[line]
		if !same {
			if encoded, err = f.encode(line); err != nil {
				return nil, false, err
			}
		}
		data = append(data, encoded...)
	}
	return data, text != given, nil
}

// withLineEndsOf ends the lines of text as those of old end. Where old has both kinds, a text with CRs of its own
// is taken as it is. In one without, a line that old has too keeps its end, and a new one takes the commoner.
func withLineEndsOf(old, text string) string {
	all, crlf := strings.Count(old, "\n"), strings.Count(old, "\r\n")
	switch {
	case crlf == 0, crlf < all && strings.Contains(text, "\r\n"):
		return text
	case crlf == all:
		return withCRLF(text, false)
	}
	oldLines := map[string][]string{}
	for line := range strings.Lines(old) {
		key := strings.Replace(line, "\r\n", "\n", 1)
		oldLines[key] = append(oldLines[key], line)
	}
	var ended strings.Builder
	for line := range strings.Lines(text) {
		if same := oldLines[line]; len(same) > 0 {
			oldLines[line], line = same[1:], same[0]
		} else if 2*crlf > all {
			line = withCRLF(line, false)
		}
		ended.WriteString(line)
	}
	return ended.String()
}
