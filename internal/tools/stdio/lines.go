package stdio

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
)

const (
	readBuffer = 64 << 10
	// keptBytes is how much of each end of a line that is too long is searched for its id.
	keptBytes = 4 << 10
)

// A line is a message, or the error that ended the input.
type line struct {
	data    []byte
	tooLong bool // data is then only its start, and end its end
	end     []byte
	err     error
}

func readLines(ctx context.Context, in io.Reader, limit int) <-chan line {
	lines := make(chan line)
	go func() {
		reader := bufio.NewReaderSize(in, readBuffer)
		for {
			next := readLine(reader, limit)
			select {
			case lines <- next:
			case <-ctx.Done():
				return
			}
			if next.err != nil {
				return
			}
		}
	}()
	return lines
}

func readLine(reader *bufio.Reader, limit int) line {
	var l line
	for {
		piece, err := reader.ReadSlice('\n')
		l.add(bytes.TrimSuffix(piece, []byte("\n")), limit)
		switch {
		case errors.Is(err, bufio.ErrBufferFull):
		case err != nil && len(l.data) == 0:
			return line{err: err}
		default: // a last line needs no line end
			return l
		}
	}
}

func (l *line) add(piece []byte, limit int) {
	if l.tooLong {
		l.end = append(l.end, piece...)
		l.end = l.end[max(0, len(l.end)-keptBytes):]
		return
	}
	l.data = append(l.data, piece...)
	if len(l.data) > limit {
		l.tooLong, l.end = true, bytes.Clone(l.data[max(0, len(l.data)-keptBytes):])
		l.data = bytes.Clone(l.data[:min(len(l.data), keptBytes)])
	}
}

// envelope finds the id and method of a line that is too long, so that its sender gets an answer. Some
// clients write them before the parameters, and some after.
func (l *line) envelope() envelope {
	var found envelope
	for i, b := range l.end {
		if b == ',' && json.Unmarshal(append([]byte{'{'}, l.end[i+1:]...), &found) == nil {
			break
		}
	}
	decoder := json.NewDecoder(bytes.NewReader(l.data))
	if open, err := decoder.Token(); err != nil || open != json.Delim('{') {
		return found
	}
	for {
		var value json.RawMessage
		name, err := decoder.Token()
		if err != nil || decoder.Decode(&value) != nil {
			return found
		}
		switch name {
		case "id":
			found.ID = value
		case "method":
			_ = json.Unmarshal(value, &found.Method) // anything but a string is no method
		}
	}
}
