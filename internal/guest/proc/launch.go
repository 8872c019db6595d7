package proc

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/files"
	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	maxArgument = 128<<10 - 1 // on Linux
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

// A program is what to execute for a request.
type program struct {
	path string
	argv []string
	dir  string
	env  []string
}

func (t *Table) prepare(request wire.ExecRequest) (program, error) {
	if err := validate(request); err != nil {
		return program{}, err
	}
	dir := request.Dir
	if home := lookupEnv(t.environ, "HOME"); home != "" && wire.InHome(dir) {
		dir = home + dir[1:]
	} else if !filepath.IsAbs(dir) {
		dir = filepath.Join(t.options.Root, dir)
	}
	p, own := program{dir: dir}, append([]string{"PWD=" + filepath.Clean(dir)}, request.Env...)
	if request.TTY {
		p.env = mergeEnv(t.environ, own)
	} else {
		p.env = envWithoutEditor(t.environ, own)
	}
	if request.TTY && lookupEnv(p.env, "TERM") == "" {
		p.env = mergeEnv(p.env, []string{"TERM=xterm-256color"})
	}
	if len(request.Argv) > 0 {
		return p.withArgv(t.shell, request.Argv)
	}
	if t.shell == "" {
		return program{}, errs.Unavailable.Errorf("the sandbox has neither bash nor sh; use an image with a shell")
	}
	p.path, p.argv = t.shell, shellArgv(filepath.Base(t.shell), request.Command)
	return p, nil
}

// withArgv has the shell start the program. Until its first exec, a child holds the guest's descriptors, and a program
// that is a link or has a #! line could reach them through /proc.
func (p program) withArgv(shell string, argv []string) (program, error) {
	path := lookPath(argv[0], p.dir, lookupEnv(p.env, "PATH"))
	if path == "" {
		return program{}, errs.NotFound.Errorf("%s: no such program in the sandbox; check its name, its mode and PATH", argv[0])
	}
	p.path, p.argv = path, argv
	if shell != "" {
		name := argv[0]
		if strings.HasPrefix(name, "-") {
			name = path
		}
		p.path, p.argv = shell, append([]string{filepath.Base(shell), "-c", `exec "$0" "$@"`, name}, argv[1:]...)
	}
	return p, nil
}

// withoutWrites returns a program that can write to no file from its first instruction on, and cannot lift that limit.
func (p program) withoutWrites(shell string) program {
	if shell != "" {
		p.path, p.argv = shell, append([]string{filepath.Base(shell), "-c", `ulimit -f 0 && exec "$0" "$@"`, p.path}, p.argv[1:]...)
	}
	return p
}

// openDir resolves links itself, so that one under /proc cannot lead to a folder that only the guest has open.
func openDir(dir string) (int, error) {
	resolved, err := filepath.EvalSymlinks(dir)
	fd := -1
	if err == nil {
		fd, err = files.OpenFolder(resolved)
	}
	switch {
	case err == nil:
		return fd, nil
	case errors.Is(err, fs.ErrNotExist):
		return -1, errs.NotFound.Errorf("the folder %s does not exist in the sandbox; give another cwd", dir)
	}
	return -1, errs.InvalidArgument.Errorf("a command cannot start in %s: %w; give another cwd", dir, err)
}

func validate(request wire.ExecRequest) error {
	if len(request.Command) > wire.MaxCommand {
		return errs.LimitExceeded.Errorf("the command is longer than the limit of %s; write it to a file and run that", text.Size(wire.MaxCommand))
	}
	if slices.ContainsFunc(slices.Concat(request.Argv, []string{request.Command, request.Dir}), hasNUL) {
		return errs.InvalidArgument.Errorf("the command or its cwd holds a NUL character; pass such data on stdin")
	}
	for _, entry := range request.Env {
		if name, _, ok := strings.Cut(entry, "="); !ok || name == "" || hasNUL(entry) {
			return errs.InvalidArgument.Errorf("env: %q needs a name, and a value without NUL", name)
		}
	}
	return nil
}

func hasNUL(s string) bool { return strings.IndexByte(s, 0) >= 0 }

// shellArgv passes a command that is too long for one argument as several, which the shell joins.
// That needs no file, descriptor or tool.
func shellArgv(shell, command string) []string {
	if len(command) <= maxArgument {
		if strings.HasPrefix(command, "-") || strings.HasPrefix(command, "+") {
			command = " " + command // not an option
		}
		return []string{shell, "-c", command}
	}
	var script strings.Builder
	var parts []string
	for command != "" {
		part := text.Head(command, maxArgument)
		parts, command = append(parts, part), command[len(part):]
		fmt.Fprintf(&script, "${%d}", len(parts))
	}
	return append([]string{shell, "-c", `eval "set --; ` + script.String() + `"`, shell}, parts...)
}

func mergeEnv(layers ...[]string) []string {
	var merged []string
	index := map[string]int{}
	for _, entry := range slices.Concat(layers...) {
		name, _, _ := strings.Cut(entry, "=")
		if i, ok := index[name]; ok {
			merged[i] = entry
		} else {
			index[name], merged = len(merged), append(merged, entry)
		}
	}
	return merged
}

func lookupEnv(env []string, name string) string {
	for _, entry := range env {
		if key, value, _ := strings.Cut(entry, "="); key == name {
			return value
		}
	}
	return ""
}

// findShell prefers the system's, which commands are least likely to be able to replace.
func findShell(env []string) string {
	path := defaultPath + ":" + lookupEnv(env, "PATH")
	return cmp.Or(lookPath("bash", "/", path), lookPath("sh", "/", path))
}

func lookPath(name, dir, path string) string {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	folders := filepath.SplitList(cmp.Or(path, defaultPath))
	if strings.Contains(name, "/") {
		folders = []string{""}
	}
	for _, folder := range folders {
		candidate := filepath.Join(folder, name)
		if !filepath.IsAbs(candidate) {
			candidate = filepath.Join(dir, candidate)
		}
		if info, err := os.Stat(candidate); err == nil && info.Mode().IsRegular() && unix.Access(candidate, unix.X_OK) == nil {
			return candidate
		}
	}
	return ""
}

// fork starts the program in a session of its own.
func (p program) fork(stdio [3]*os.File, tty bool, mark tag) (pid int, tagged bool, err error) {
	dir, err := openDir(p.dir)
	if err != nil {
		return 0, false, err
	}
	defer unix.Close(dir)
	attributes := &syscall.ProcAttr{
		Dir:   pinnedPath(dir, p.dir),
		Env:   p.env,
		Files: []uintptr{stdio[0].Fd(), stdio[1].Fd(), stdio[2].Fd()},
		Sys:   &syscall.SysProcAttr{Setsid: true, Setctty: tty},
	}
	tagged = withTag(mark, func() { pid, err = syscall.ForkExec(p.path, p.argv, attributes) })
	if err != nil {
		return 0, false, explainStart(p.argv[0], err)
	}
	preferForOOM(pid)
	return pid, tagged, nil
}

func explainStart(name string, err error) error {
	switch {
	case errors.Is(err, syscall.EAGAIN):
		return errs.LimitExceeded.Errorf("the sandbox is at its PID limit; end processes with the process tool, or raise resources.pids")
	case errors.Is(err, syscall.ENOMEM):
		return errs.LimitExceeded.Errorf("the sandbox is at its memory limit; end processes with the process tool, or raise resources.memory")
	case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE):
		return errs.LimitExceeded.Errorf("the sandbox is at its limit of open files; end processes with the process tool")
	case errors.Is(err, syscall.E2BIG):
		return errs.LimitExceeded.Errorf("the arguments and environment are over the system's limit (128 KiB each); pass long values in a file or on stdin")
	case errors.Is(err, fs.ErrNotExist):
		return errs.NotFound.Errorf("start %s: %w", name, err)
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.ENOEXEC):
		return errs.InvalidArgument.Errorf("start %s: %w; check the modes of the program and of cwd", name, err)
	}
	return errs.Unavailable.Errorf("start %s: %w", name, err)
}

// editorSettings override git's configuration files, and are overridden by `git -c`. GIT_EDITOR and GIT_SEQUENCE_EDITOR
// would override that too, so they are not used. Each setting runs the editor that git would choose next, so a command
// can still name its own editor in any of the usual ways.
const editorSettings = `'core.editor=eval "${VISUAL:-${EDITOR:-true}} \"\$@\"" #' 'sequence.editor=eval "$(git var GIT_EDITOR) \"\$@\"" #'`

// gitSettingsVariable is where every version of git keeps what -c was given. The last value of a key wins.
const gitSettingsVariable = "GIT_CONFIG_PARAMETERS"

// envWithoutEditor returns the environment of a command without a terminal, where `git rebase --continue` and the like
// would fail or hang in an editor. Only the command's own variables can choose an editor. Pagers need no such care,
// because git starts none without a terminal.
func envWithoutEditor(inherited, own []string) []string {
	env := mergeEnv(slices.DeleteFunc(slices.Clone(inherited), wire.NamesEditor), []string{"EDITOR=true"}, own)
	settings := strings.TrimSpace(editorSettings + " " + lookupEnv(env, gitSettingsVariable))
	return mergeEnv(env, []string{gitSettingsVariable + "=" + settings})
}
