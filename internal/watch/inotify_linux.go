package watch

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	goneEvents    = unix.IN_DELETE | unix.IN_DELETE_SELF | unix.IN_MOVED_FROM | unix.IN_MOVE_SELF
	createEvents  = unix.IN_CREATE | unix.IN_MOVED_TO
	changeEvents  = unix.IN_MODIFY | unix.IN_ATTRIB
	watchedEvents = goneEvents | createEvents | changeEvents | unix.IN_CLOSE_WRITE
)

// An inotify is one instance of the kernel's. It is used directly because fsnotify does not offer
// IN_CLOSE_WRITE, which is the only event that a write through a mapping ever causes.
type inotify struct {
	file *os.File
	raw  syscall.RawConn

	mu      sync.Mutex
	paths   map[int32]string
	watches map[string]int32
}

func newInotify() (*inotify, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, err
	}
	in := &inotify{file: os.NewFile(uintptr(fd), "inotify"), paths: map[int32]string{}, watches: map[string]int32{}}
	in.raw, err = in.file.SyscallConn()
	return in, err
}

// add watches path. If its folder is watched under an older name, the watch takes the new one.
func (in *inotify) add(path string) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	var (
		watch  int
		errAdd error
	)
	err := in.raw.Control(func(fd uintptr) { watch, errAdd = unix.InotifyAddWatch(int(fd), path, watchedEvents) })
	if err := cmp.Or(err, errAdd); err != nil {
		return err
	}
	delete(in.watches, in.paths[int32(watch)])
	in.paths[int32(watch)], in.watches[path] = path, int32(watch)
	return nil
}

func (in *inotify) remove(path string) {
	in.mu.Lock()
	defer in.mu.Unlock()
	watch, ok := in.watches[path]
	if !ok {
		return
	}
	delete(in.watches, path)
	delete(in.paths, watch)
	// It fails only if the watch has already gone with its folder.
	_ = in.raw.Control(func(fd uintptr) { _, _ = unix.InotifyRmWatch(int(fd), uint32(watch)) })
}

// read reports events until the instance is closed. It calls lost when the kernel has dropped some.
func (in *inotify) read(record func(path string, m mark), lost func()) {
	buffer := make([]byte, 64<<10)
	for {
		n, err := in.file.Read(buffer)
		if err != nil {
			return
		}
		for events := buffer[:n]; len(events) >= unix.SizeofInotifyEvent; {
			// An event is its watch, its mask, a cookie and the length of the name that follows.
			watch, mask := int32(binary.NativeEndian.Uint32(events)), binary.NativeEndian.Uint32(events[4:])
			end := unix.SizeofInotifyEvent + int(binary.NativeEndian.Uint32(events[12:]))
			name := bytes.TrimRight(events[unix.SizeofInotifyEvent:end], "\x00")
			events = events[end:]

			in.mu.Lock()
			path, known := in.paths[watch]
			in.mu.Unlock()
			switch {
			case mask&(unix.IN_Q_OVERFLOW|unix.IN_UNMOUNT) != 0:
				lost()
			case !known || mask&watchedEvents == 0:
			case len(name) == 0:
				record(path, markOf(mask))
			default:
				record(path+"/"+string(name), markOf(mask))
			}
		}
	}
}

func markOf(mask uint32) mark {
	switch {
	case mask&unix.IN_DELETE != 0:
		return removed | deleted
	case mask&goneEvents != 0:
		return removed
	case mask&createEvents != 0:
		return created
	case mask&changeEvents != 0:
		return changed
	default:
		return closed
	}
}

func (in *inotify) close() error { return in.file.Close() }

const (
	// spareInstances are left for the user's other programs, out of the 128 that Linux gives by default.
	// It is low enough that three processes can count at once without seeing each other as a shortage.
	spareInstances = 32
	// leastWatches is the lowest limit that a kernel sets by itself.
	leastWatches = 8192
)

func newBarrier() (*os.File, error) {
	fd, err := unix.MemfdCreate("watch-barrier", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "watch-barrier"), nil
}

// watchLimit returns how many folders a new tracker of root may watch, which is half of the user's limit.
func watchLimit(root string) (int, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(root, &stat); err != nil {
		return 0, fmt.Errorf("watch %s: %w", root, err)
	}
	switch uint32(stat.Type) {
	case unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.V9FS_MAGIC,
		unix.FUSE_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, unix.AFS_SUPER_MAGIC:
		// On a network file system, the kernel has no events for what other machines write.
		return 0, ErrUnsupported
	}
	if !instancesFree(spareInstances + 1) {
		return 0, ErrExhausted
	}
	text, _ := os.ReadFile("/proc/sys/fs/inotify/max_user_watches")
	if most, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil {
		return most / 2, nil
	}
	return leastWatches / 2, nil
}

// instancesFree reports whether n more instances can be made, by making them and closing them again. The kernel
// shows the count in no other way, especially to a process in a namespace.
func instancesFree(n int) bool {
	if n == 0 {
		return true
	}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return instancesFree(n - 1)
}
