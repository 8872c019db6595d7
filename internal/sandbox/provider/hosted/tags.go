package hosted

import (
	"bytes"
	"compress/flate"
	"encoding/base64"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/fxamacker/cbor/v2"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

// The labels of a spec are too many, too long and too free for a service's tags. So they are compressed together, and
// cut into tags with numbers for names.
const maxTagLength = 256

func tagName(i int) string { return provider.LabelPrefix + strconv.Itoa(i) }

func tagsOf(labels map[string]string, maxTags int) (map[string]string, error) {
	var packed bytes.Buffer
	// None of this can fail, with a valid level, plain data and a buffer.
	compressor, _ := flate.NewWriter(&packed, flate.BestCompression)
	_ = cbor.NewEncoder(compressor).Encode(labels)
	_ = compressor.Close()
	encoded := base64.RawURLEncoding.AppendEncode(nil, packed.Bytes())
	if len(encoded) > maxTags*maxTagLength {
		return nil, errs.InvalidArgument.Errorf("the sandbox's labels and settings take %d characters, and the service keeps only %d; "+
			"shorten its labels, workspace.exclude or workspace.caches", len(encoded), maxTags*maxTagLength)
	}
	tags := map[string]string{}
	for part := range slices.Chunk(encoded, maxTagLength) {
		tags[tagName(len(tags))] = string(part)
	}
	return tags, nil
}

// isOurs reports whether this product made the machine.
func (s Summary) isOurs() bool { return s.Tags[tagName(0)] != "" }

// labels gives none for damaged tags, so that the machine can still be listed and removed.
func (s Summary) labels() (labels map[string]string) {
	var encoded strings.Builder
	for i := range len(s.Tags) {
		encoded.WriteString(s.Tags[tagName(i)])
	}
	packed, _ := io.ReadAll(flate.NewReader(base64.NewDecoder(base64.RawURLEncoding, strings.NewReader(encoded.String()))))
	mode, _ := cbor.DecOptions{UTF8: cbor.UTF8DecodeInvalid}.DecMode() // The options are valid.
	_ = mode.Unmarshal(packed, &labels)
	return labels
}
