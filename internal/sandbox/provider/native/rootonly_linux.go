package native

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/sandbox/provider/onhost"
)

// When root runs a sandbox, its commands own the system's files, and so can read them all without any capability. An
// id-mapped mount takes that ownership away from a whole tree at once. Where the file system does not support such
// mounts, the likely folders are searched for files to hide.

const (
	nobody = 65534

	// optEntries bounds the search of /opt, which can hold whole SDKs.
	optEntries = 2000
	etcEntries = 100_000
)

// An idMapper makes id-mapped mounts, with a user namespace in which root has no id.
type idMapper struct {
	mutex     sync.Mutex
	namespace *os.File
	refused   map[string]error
}

// mount returns a detached copy of a tree in which root owns nothing.
func (s *idMapper) mount(binary, path string) (tree *os.File, err error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if err := s.refused[path]; err != nil {
		return nil, err
	}
	if tree, err = s.clone(binary, path); err == unix.EPERM || err == unix.EINVAL { //nolint:errorlint // Only a bare errno is the mount's own answer.
		if s.refused == nil {
			s.refused = map[string]error{}
		}
		s.refused[path] = err
	}
	return tree, err
}

func (s *idMapper) clone(binary, path string) (*os.File, error) {
	fd, err := cloneTree(unix.AT_FDCWD, path)
	if err != nil {
		return nil, err
	}
	tree := os.NewFile(uintptr(fd), path)
	if s.namespace == nil {
		s.namespace, err = newUserNamespace(binary)
	}
	if err == nil {
		attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(s.namespace.Fd()), Propagation: unix.MS_PRIVATE}
		err = unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attr)
	}
	if err != nil {
		_ = tree.Close()
		return nil, err
	}
	return tree, nil
}

// newUserNamespace needs a process for a moment, as only a process can make a namespace.
func newUserNamespace(binary string) (*os.File, error) {
	cmd, err := onhost.Command(binary, InitCommand, nil)
	if err != nil {
		return nil, err
	}
	ids := []syscall.SysProcIDMap{{ContainerID: nobody, HostID: nobody, Size: 1}}
	cmd.Args = append(cmd.Args, probeArgument)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS, UidMappings: ids, GidMappings: ids}
	if _, err := cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	defer func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}()
	return os.Open(fmt.Sprintf("/proc/%d/ns/user", cmd.Process.Pid))
}

func (s *idMapper) close() error {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.namespace == nil {
		return nil
	}
	defer func() { s.namespace = nil }()
	return s.namespace.Close()
}

// hideRootOnly searches those of the likely folders that lie in the given folders.
func (plan *mountPlan) hideRootOnly(folders []string) {
	for path, budget := range map[string]int{"/etc": etcEntries, "/usr/local/etc": etcEntries, "/opt": optEntries} {
		path = realPath(path)
		if withinAny(path, folders...) {
			plan.forbidden = append(plan.forbidden, findRootOnly(path, budget)...)
		}
	}
	plan.notes = append(plan.notes, "no id-mapped mounts for "+strings.Join(folders, ", ")+
		": files that only root may read are hidden just in /etc, /usr/local/etc and the top of /opt; run as an ordinary user to hide all")
}

// findRootOnly goes level by level, so that a budget of entries cuts off the deepest.
func findRootOnly(top string, budget int) (found []string) {
	for queue := []string{top}; len(queue) > 0 && budget > 0; queue = queue[1:] {
		entries, _ := os.ReadDir(queue[0])
		budget -= len(entries)
		for _, entry := range entries {
			if entry.Type() == fs.ModeSymlink {
				continue
			}
			path := filepath.Join(queue[0], entry.Name())
			if info, err := entry.Info(); err == nil && rootOnly(info) {
				found = append(found, path)
			} else if entry.IsDir() {
				queue = append(queue, path)
			}
		}
	}
	return found
}

func rootOnly(info fs.FileInfo) bool {
	if info.IsDir() {
		return info.Mode()&0o005 != 0o005
	}
	return info.Mode()&0o004 == 0
}
