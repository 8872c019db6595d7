package text

import "bytes"

// Blank reports whether content is what a power cut leaves of a small file that was not synced: nothing,
// or only zeros.
func Blank(content []byte) bool { return len(bytes.TrimLeft(content, "\x00")) == 0 }
