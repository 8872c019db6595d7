package config

import (
	"io"
	"maps"
	"os"
	"slices"
	"syscall"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"sandbox-mcp/internal/support/errs"
)

// readRegular reads a file of at most limit bytes. An untrusted repository can make any name a link to a pipe or a
// device, so it never blocks and reads only regular files.
func readRegular(path string, limit int64) ([]byte, error) {
	file, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	raw, err := io.ReadAll(io.LimitReader(file, limit+1))
	if int64(len(raw)) > limit {
		return nil, errs.LimitExceeded.Errorf("%s is larger than the limit of %s", path, Size(limit))
	}
	return raw, err
}

// ReadText reads another program's settings with the same care as our own, and returns their text.
func ReadText(path string) (string, error) {
	raw, err := readRegular(path, maxFileBytes)
	return decodeText(raw), err
}

func openRegular(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		file.Close()
		return nil, errs.InvalidArgument.Errorf("%s is not a regular file", path)
	}
	return file, nil
}

// decodeText returns a file's text without its byte-order mark, which may say that it is UTF-16.
func decodeText(raw []byte) string {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), raw) // these decoders replace what they cannot read
	return string(text)
}

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }
