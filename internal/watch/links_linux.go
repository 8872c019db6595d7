package watch

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Links notices what may have been written through a hard link. A [Tracker] cannot: the kernel tells a folder only of
// what is done through a name in that folder, and a new link elsewhere tells it nothing at all. So each file has to be
// watched itself.
//
// That takes fanotify, whose marks have a limit of their own. As many inotify watches would leave none for the user's
// editor or dev server. Add and AddLinked are safe for parallel use.
type Links struct {
	fd        int
	anyLinked atomic.Bool
	buffer    []byte
}

// NewLinks returns one that watches nothing yet. It gives [ErrUnsupported] before Linux 5.13, and in most containers.
func NewLinks() (*Links, error) {
	fd, err := unix.FanotifyInit(unix.FAN_CLOEXEC|unix.FAN_NONBLOCK|unix.FAN_REPORT_FID|unix.FAN_REPORT_DFID_NAME, unix.O_RDONLY)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnsupported, err)
	}
	return &Links{fd: fd, buffer: make([]byte, 16<<10)}, nil
}

// Add watches the file with a name in the open folder dir for gaining another name.
func (l *Links) Add(dir int, name string) error { return l.mark(dir, name, 0) }

// AddLinked watches a file that has other names already for every change.
func (l *Links) AddLinked(dir int, name string) error {
	l.anyLinked.Store(true)
	return l.mark(dir, name, unix.FAN_MODIFY|unix.FAN_CLOSE_WRITE)
}

func (l *Links) mark(dir int, name string, events uint64) error {
	err := unix.FanotifyMark(l.fd, unix.FAN_MARK_ADD|unix.FAN_MARK_DONT_FOLLOW, events|unix.FAN_ATTRIB|unix.FAN_DELETE_SELF, dir, name)
	if vanished(err) {
		return nil
	}
	return err
}

// Changed reports whether, since it was last called, a watched file that still exists may have changed through another
// name. It needs no barrier, since the kernel queues an event before the call that caused it returns.
func (l *Links) Changed() bool {
	suspects, lost := map[string]bool{}, false
	for {
		n, err := unix.Read(l.fd, l.buffer)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return lost || len(suspects) > 0 || !errors.Is(err, unix.EAGAIN)
		}
		for events := l.buffer[:n]; len(events) > 0; {
			// An event is its length, a version, the length of its header and its mask. Records follow the header.
			end, header, mask := binary.NativeEndian.Uint32(events), binary.NativeEndian.Uint16(events[6:]), binary.NativeEndian.Uint64(events[8:])
			file, named := parseRecords(events[header:end])
			events = events[end:]
			switch {
			case mask&unix.FAN_Q_OVERFLOW != 0:
				lost = true
			case mask&unix.FAN_DELETE_SELF != 0:
				delete(suspects, file)
			case !named || l.anyLinked.Load():
				// A change in the number of links has no name. One with a name, such as a chmod, concerns only that
				// name, unless the file has others.
				suspects[file] = true
			}
		}
	}
}

// parseRecords returns the id of an event's file, and whether the event came through a name.
func parseRecords(records []byte) (file string, named bool) {
	for len(records) > 0 {
		// A record is its type, a spare byte, its length and its content.
		end := binary.NativeEndian.Uint16(records[2:])
		if records[0] == unix.FAN_EVENT_INFO_TYPE_FID {
			file = string(records[:end])
		} else {
			named = true
		}
		records = records[end:]
	}
	return file, named
}

// Close gives back the marks. Call it once.
func (l *Links) Close() error { return unix.Close(l.fd) }
