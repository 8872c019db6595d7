package onhost

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/fxamacker/cbor/v2"
	"golang.org/x/sys/unix"
)

// The descriptors of a child.
const (
	controlFD = 3 + iota
	socketFD
	aliveFD
	logFD
	firstFreeFD
)

const (
	maxDescriptors = 64

	// handoverVariable says that the descriptors are in place, and the settings on standard input.
	handoverVariable = "SANDBOX_MCP_HANDOVER"

	// trimDelay postpones the freeing of memory after the start, so that it does not slow the first command.
	trimDelay = 300 * time.Millisecond

	usualGCPercent = 100
)

// QuickStart is a variable that makes a guest collect little garbage while it starts. [Ready] undoes it after a moment.
// Commands must not inherit it.
const QuickStart = "GOGC=400"

// HandedOver reports whether this process has replaced an earlier one that called [Inherit].
func HandedOver() bool { return os.Getenv(handoverVariable) != "" }

// Inherit is how the process of [Driver.Command] waits for its environment. It marks that as running,
// and gives the results of [Driver.Settings].
func Inherit(settings any) (extra []int, err error) {
	var source io.Reader = os.Stdin
	if !HandedOver() {
		if extra, err = receiveDescriptors(); err != nil {
			return nil, fmt.Errorf("wait for a sandbox (only sandbox-mcp itself runs this command): %w", err)
		}
		source = controlReader{}
		openCoverage()
	}
	if err := unix.FcntlFlock(aliveFD, unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}); err != nil {
		return nil, fmt.Errorf("lock the sandbox: %w", err)
	}
	// Paths may hold any bytes.
	mode, err := cbor.DecOptions{UTF8: cbor.UTF8DecodeInvalid}.DecMode()
	if err != nil {
		return nil, err
	}
	encoded, err := io.ReadAll(source)
	if err != nil {
		return nil, err
	}
	return extra, mode.Unmarshal(encoded, settings)
}

// A controlReader does not own its descriptor, as an os.File would.
type controlReader struct{}

func (controlReader) Read(p []byte) (int, error) {
	n, err := unix.Read(controlFD, p)
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return max(n, 0), err
}

func receiveDescriptors() (extra []int, err error) {
	control := make([]byte, unix.CmsgSpace(4*maxDescriptors))
	_, size, _, _, err := unix.Recvmsg(controlFD, make([]byte, 1), control, 0)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:size])
	if err != nil || len(messages) != 1 {
		return nil, errors.Join(io.ErrUnexpectedEOF, err)
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	const fixed = firstFreeFD - socketFD
	if err != nil || len(fds) < fixed {
		return nil, errors.Join(io.ErrUnexpectedEOF, err)
	}
	for i, fd := range fds[:fixed] {
		if err := errors.Join(unix.Dup2(fd, socketFD+i), unix.Close(fd)); err != nil {
			return nil, err
		}
	}
	return fds[fixed:], nil
}

// Ready tells the host that the start succeeded, and returns the socket to serve. From here on,
// standard error goes to the environment's log, and no child inherits a descriptor of the start.
func Ready() (net.Listener, error) {
	unix.CloseOnExec(controlFD)
	unix.CloseOnExec(aliveFD)
	closeInherited()
	writeCoverage()
	socket := os.NewFile(socketFD, "socket")
	listener, err := net.FileListener(socket)
	if err = errors.Join(err, socket.Close(), unix.Dup2(logFD, unix.Stderr), unix.Close(logFD)); err != nil {
		return nil, err
	}
	// If the host has died, the guest serves the next one.
	_, _ = unix.Write(controlFD, []byte(readyMark))
	time.AfterFunc(trimDelay, func() {
		debug.SetGCPercent(usualGCPercent)
		trimMemory()
	})
	return listener, nil
}

// closeInherited closes the descriptors that the server inherited from its own parent, and would pass on to commands.
func closeInherited() {
	dir, err := os.Open("/dev/fd")
	if err != nil {
		return
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(-1)
	for _, name := range names {
		fd, _ := strconv.Atoi(name)
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); fd >= firstFreeFD && err == nil && flags&unix.FD_CLOEXEC == 0 {
			_ = unix.Close(fd)
		}
	}
}

// Exit reports the error of such a process, if any, and returns its exit code.
func Exit(err error) int {
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, err)
	return 1
}

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Variables are an environment, by name.
type Variables map[string]string

// ParseVariables reads NAME=value pairs, or with nil this process's environment.
func ParseVariables(environ []string) Variables {
	if environ == nil {
		environ = os.Environ()
	}
	variables := make(Variables, len(environ))
	for _, pair := range environ {
		if name, value, ok := strings.Cut(pair, "="); ok {
			variables[name] = value
		}
	}
	return variables
}

// Harmless returns the variables that may enter a sandbox: PATH, the user's name, the locale, the
// terminal, and where toolchains are and which version of them to use.
func (v Variables) Harmless() Variables {
	kept := Variables{"PATH": defaultPath}
	for name, value := range v {
		if value != "" && harmless(name) {
			kept[name] = value
		}
	}
	return kept
}

// harmless lists every name. A pattern such as LC_* would be unsafe, because ssh users carry secrets in such variables.
func harmless(name string) bool {
	switch name {
	case "PATH", "HOME", "USER", "LOGNAME", "SHELL", "TZ", "TERM", "COLORTERM",
		"LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME",
		"LOCALE_ARCHIVE", "SSL_CERT_FILE", "SSL_CERT_DIR", "NIX_SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS",
		"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT",
		"GOROOT", "GOPATH", "GOMODCACHE", "GOCACHE",
		"CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN",
		"NVM_DIR", "VOLTA_HOME", "PNPM_HOME", "FNM_DIR", "PLAYWRIGHT_BROWSERS_PATH",
		"PYENV_ROOT", "PYENV_VERSION", "VIRTUAL_ENV", "CONDA_PREFIX", "PIPX_HOME", "PIP_CACHE_DIR",
		"UV_CACHE_DIR", "UV_PYTHON_INSTALL_DIR", "UV_TOOL_DIR",
		"JAVA_HOME", "MAVEN_HOME", "M2_HOME", "GRADLE_HOME", "GRADLE_USER_HOME", "SDKMAN_DIR", "ANDROID_HOME",
		"RBENV_ROOT", "RBENV_VERSION", "DOTNET_ROOT", "ASDF_DIR", "ASDF_DATA_DIR", "MISE_DATA_DIR", "MISE_STATE_DIR",
		"HOMEBREW_PREFIX", "DEVELOPER_DIR", "SDKROOT":
		return true
	}
	return false
}

// Environ returns sorted NAME=value pairs.
func (v Variables) Environ() []string {
	pairs := make([]string, 0, len(v))
	for _, name := range slices.Sorted(maps.Keys(v)) {
		pairs = append(pairs, name+"="+v[name])
	}
	return pairs
}
