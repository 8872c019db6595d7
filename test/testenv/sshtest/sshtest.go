// Package sshtest gives a test another machine to log in to: a real sshd, with a user and a home folder of its own.
//
// Each connection gets an sshd in new network and mount namespaces. So the machine can reach no network, its user is
// unknown outside, and nothing of the real user's ssh settings is read or changed.
package sshtest

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/test/testenv"
)

const (
	// Host is the machine's name for [Machine.SSH].
	Host = "far"
	// User is the account there.
	User = "builder"

	uid = 54321
)

// Options describe a machine. The zero value is an ordinary one.
type Options struct {
	Shell string // the login shell; by default /bin/sh

	// Prepare is shell code that root runs in the namespaces before each sshd, such as a mount. HOME is the user's.
	Prepare string

	// Relay, if set, gets the address of sshd, and returns the loopback address that ssh is to dial in its place.
	Relay func(address string) string
}

// A Machine accepts logins until the test ends.
type Machine struct {
	Home       string // the user's home folder
	SSH        string // a program named ssh: the real one, with only the settings in Config
	Config     string // ssh's settings, which end inside the block for [Host]
	KnownHosts string

	mu       sync.Mutex
	accepted []*net.TCPConn
}

// Start needs root.
func Start(tb testing.TB, options Options) *Machine {
	tb.Helper()
	testenv.Slow(tb)
	testenv.NeedRoot(tb)
	testenv.NeedNamespaces(tb)
	sshd, ssh := testenv.NeedProgram(tb, "/usr/sbin/sshd"), testenv.NeedProgram(tb, "ssh")

	// The folders of tb.TempDir are closed to other users.
	top, err := os.MkdirTemp("", "sshtest")
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, os.RemoveAll(top)) })
	require.NoError(tb, os.Chmod(top, 0o755))
	m := &Machine{Home: top + "/home", SSH: top + "/bin/ssh", Config: top + "/config", KnownHosts: top + "/known_hosts"}
	require.NoError(tb, os.Mkdir(top+"/bin", 0o755))
	require.NoError(tb, os.Mkdir(m.Home, 0o700))
	require.NoError(tb, os.Chown(m.Home, uid, uid))
	for _, key := range []string{"host", "user"} {
		output, err := exec.CommandContext(tb.Context(), "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", top+"/"+key).CombinedOutput()
		require.NoError(tb, err, "%s", output)
	}
	hostKey, err := os.ReadFile(top + "/host.pub")
	require.NoError(tb, err)
	accounts, err := os.ReadFile("/etc/passwd")
	require.NoError(tb, err)

	listener, err := new(net.ListenConfig).Listen(tb.Context(), "tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	address := listener.Addr().String()
	if options.Relay != nil {
		address = options.Relay(address)
	}
	host, port, err := net.SplitHostPort(address)
	require.NoError(tb, err)
	for name, content := range map[string]string{
		"passwd":      fmt.Sprintf("%s%s:*:%d:%[3]d::%s:%s\n", accounts, User, uid, m.Home, cmp.Or(options.Shell, "/bin/sh")),
		"known_hosts": Host + " " + string(hostKey),
		"sshd_config": fmt.Sprintf("HostKey %s/host\nAuthorizedKeysFile %[1]s/user.pub\nStrictModes no\nAllowUsers %s\nKexAlgorithms curve25519-sha256\n", top, User),
		// No other name leads anywhere.
		"config": fmt.Sprintf("Host * !%s\nProxyCommand false\nHost %[1]s\nHostName %s\nPort %s\nUser %s\nHostKeyAlias %[1]s\nIdentityFile %[5]s/user\nIdentitiesOnly yes\n"+
			"UserKnownHostsFile %[6]s\nGlobalKnownHostsFile none\n", Host, host, port, User, top, m.KnownHosts),
	} {
		require.NoError(tb, os.WriteFile(filepath.Join(top, name), []byte(content), 0o644))
	}
	testenv.WriteProgram(tb, m.SSH, fmt.Appendf(nil, "#!/bin/sh\nexec %s \"$@\"\n", text.Join([]string{ssh, "-F", m.Config})))

	script := "set -e; mount --bind passwd /etc/passwd; mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/sshd\n" +
		options.Prepare + "\nexec " + text.Join([]string{sshd, "-i", "-e", "-f", top + "/sshd_config"})
	var accepting, sessions sync.WaitGroup
	tb.Cleanup(func() {
		_ = listener.Close()
		accepting.Wait()
		m.Drop()
		sessions.Wait()
	})
	accepting.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			session := exec.Command("unshare", "--net", "--mount", "sh", "-c", script) //nolint:noctx // It ends with its connection.
			session.Dir, session.Env = top, []string{"HOME=" + m.Home, "PATH=/usr/sbin:/usr/bin:/sbin:/bin"}
			if err := m.serve(conn.(*net.TCPConn), session); err != nil {
				tb.Errorf("start sshd: %v", err)
				return
			}
			sessions.Go(func() {
				_ = session.Wait() // It fails whenever a client leaves without a word.
				_ = conn.Close()
			})
		}
	})
	return m
}

func (m *Machine) serve(conn *net.TCPConn, session *exec.Cmd) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.accepted = append(m.accepted, conn)
	socket, err := conn.File()
	if err != nil {
		return err
	}
	defer socket.Close()
	session.Stdin, session.Stdout = socket, socket
	return session.Start()
}

// Path returns a value for PATH on which ssh is [Machine.SSH].
func (m *Machine) Path() string { return filepath.Dir(m.SSH) + ":" + os.Getenv("PATH") }

// Put writes a file that anybody may run, below the user's home folder.
func (m *Machine) Put(tb testing.TB, name, content string) {
	tb.Helper()
	path := filepath.Join(m.Home, name)
	require.NoError(tb, os.MkdirAll(filepath.Dir(path), 0o755))
	testenv.WriteProgram(tb, path, []byte(content))
	for ; path != m.Home; path = filepath.Dir(path) {
		require.NoError(tb, os.Chown(path, uid, uid))
	}
}

// Connections counts the connections that there have been. Each costs a handshake.
func (m *Machine) Connections() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.accepted)
}

// Drop cuts every connection. New ones can be made.
func (m *Machine) Drop() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, conn := range m.accepted {
		_, _ = conn.CloseWrite(), conn.CloseRead() // It may have ended.
	}
}
