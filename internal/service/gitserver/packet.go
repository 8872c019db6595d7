package gitserver

import (
	"fmt"
	"io"
	"strconv"
	"strings"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// A packet of git's protocol starts with its length, in four hex digits that count themselves.
const (
	lengthSize = 4
	maxPayload = 65520 - lengthSize

	flush     = "0000"
	delimiter = "0001"

	// maxPackets bounds the bytes of a request, apart from a pack.
	maxPackets = 16 << 20
)

var errMalformed = errs.InvalidArgument.Errorf("the request is not in git's protocol, or is over %s", text.Size(maxPackets))

// readPackets returns the lines up to the next flush packet, and reads no further.
func readPackets(r io.Reader) (lines []string, _ error) {
	r = io.LimitReader(r, maxPackets)
	for {
		var head [lengthSize]byte
		if _, err := io.ReadFull(r, head[:]); err != nil {
			return nil, errMalformed
		}
		switch string(head[:]) {
		case flush:
			return lines, nil
		case delimiter:
			continue
		}
		length, err := strconv.ParseUint(string(head[:]), 16, 16)
		if err != nil || length < lengthSize {
			return nil, errMalformed
		}
		line := make([]byte, length-lengthSize)
		if _, err := io.ReadFull(r, line); err != nil {
			return nil, errMalformed
		}
		lines = append(lines, strings.TrimSuffix(string(line), "\n"))
	}
}

// writePacket cuts a payload that is too long. A failed write means that git has gone, so it is not reported.
func writePacket(w io.Writer, payload string) {
	payload = payload[:min(len(payload), maxPayload)]
	_, _ = fmt.Fprintf(w, "%04x%s", lengthSize+len(payload), payload)
}

// writePackets ends them with a flush packet.
func writePackets(w io.Writer, payloads ...string) {
	for _, payload := range payloads {
		writePacket(w, payload)
	}
	_, _ = io.WriteString(w, flush)
}

// writeBand sends data on one of the numbered channels that share a stream.
func writeBand(w io.Writer, band byte, data string) {
	for data != "" {
		n := min(len(data), maxPayload-1)
		writePacket(w, string(band)+data[:n])
		data = data[n:]
	}
}
