package e2e_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// proxiedOnly allows the host's loopback by a rule without a port. Nothing is then forwarded, so only the proxy leads there.
const proxiedOnly = "policy: {default: allow, hosts: {allow: [127.0.0.1, 127.0.0.2]}}\n"

func helloServer(t *testing.T) (port int, hits *atomic.Int32) {
	t.Helper()
	hits = new(atomic.Int32)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello") }))
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			hits.Add(1)
		}
	}
	server.Start()
	t.Cleanup(server.Close)
	return server.Listener.Addr().(*net.TCPAddr).Port, hits
}

func TestNodeFetchUsesTheProxy(t *testing.T) {
	t.Parallel()
	node := testenv.NeedEnv(t, "SANDBOX_MCP_TEST_NODE")
	port, _ := helloServer(t)
	w := e2e.New(t)
	w.Env = append(w.Env, "PATH="+filepath.Dir(node)+":"+os.Getenv("PATH"))
	w.Configure(proxiedOnly)
	c := w.Serve()
	fetched := c.Exec(fmt.Sprintf(`NO_PROXY= no_proxy= node -e 'fetch("http://127.0.0.1:%d").then(r => r.text()).then(console.log)'`, port))
	assert.Equal(t, "hello\n", fetched.Stdout, fetched.Text)
	assert.Empty(t, fetched.Stderr)
	assert.Equal(t, "own\n", c.Sh(`node -e 'const s = http.createServer((q, r) => r.end("own")).listen(0, async () => {
		console.log(await (await fetch("http://localhost:" + s.address().port)).text()); process.exit() })'`))
}

func TestMavenStartsAndUsesTheProxy(t *testing.T) {
	t.Parallel()
	testenv.Slow(t)
	testenv.NeedProgram(t, "mvn")
	const parent = "<groupId>shop</groupId><artifactId>parent</artifactId><version>1</version>"
	repository := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !strings.HasSuffix(r.URL.Path, "/parent-1.pom") {
			http.NotFound(w, r)
			return
		}
		fmt.Fprint(w, "<project><modelVersion>4.0.0</modelVersion>"+parent+"<packaging>pom</packaging></project>")
	}))
	defer repository.Close()
	w := e2e.New(t)
	w.Configure(proxiedOnly)
	w.Put(w.Home+"/.m2/settings.xml", "<settings><mirrors><mirror><id>own</id><mirrorOf>*</mirrorOf><url>"+repository.URL+"</url></mirror></mirrors></settings>")
	w.Put("pom.xml", "<project><modelVersion>4.0.0</modelVersion><parent>"+parent+"</parent><artifactId>app</artifactId><packaging>pom</packaging></project>")
	c := w.Serve()
	built := c.Call("exec", e2e.Args{"command": "MAVEN_OPTS=-Dhttp.nonProxyHosts= mvn -B validate && ls ~/.m2/repository/shop/parent/1", "wait_seconds": 100})
	assert.Contains(t, built.Stdout, "BUILD SUCCESS", built.Text)
	assert.Contains(t, built.Stdout, "\nparent-1.pom\n")
}

// sshServer runs a real sshd for each connection to an address that ssh does not take for the sandbox's own.
func sshServer(t *testing.T, w *e2e.World, authorized string) (port int) {
	t.Helper()
	sshd, hostKey := testenv.NeedProgram(t, "/usr/sbin/sshd"), filepath.Join(w.Root, "host-key")
	require.NoError(t, exec.Command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", hostKey).Run())
	_ = os.MkdirAll("/run/sshd", 0o755) // Only root's sshd needs it.
	config := w.Put(w.Root+"/sshd_config", "HostKey "+hostKey+"\nAuthorizedKeysFile "+authorized+"\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n")
	listener, err := net.Listen("tcp", "127.0.0.2:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			socket, _ := conn.(*net.TCPConn).File()
			server := exec.CommandContext(t.Context(), sshd, "-i", "-e", "-f", config)
			server.Stdin, server.Stdout, server.Stderr = socket, socket, io.Discard
			_ = server.Run() // The client reports a failure.
			socket.Close()
			conn.Close()
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port
}

func TestSSHReachesAnAllowedHost(t *testing.T) {
	t.Parallel()
	testenv.NeedProgram(t, "ssh")
	me, err := user.Current()
	require.NoError(t, err)
	w := e2e.New(t)
	w.Configure(proxiedOnly)
	usersKey := w.Home + "/.ssh/id_ed25519"
	require.NoError(t, os.Mkdir(filepath.Dir(usersKey), 0o700))
	require.NoError(t, exec.Command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", usersKey).Run())
	w.Env = append(w.Env, "SSH_AUTH_SOCK="+w.Root+"/agent")
	authorized := w.Put(w.Root+"/authorized", w.Get(usersKey+".pub"))
	ssh := fmt.Sprintf("ssh -p %d %s@127.0.0.2 ", sshServer(t, w, authorized), me.Username)
	c := w.Serve()

	assert.Empty(t, c.Sh("printf %s $SSH_AUTH_SOCK; ! test -e ~/.ssh"))
	withoutKey := c.Exec(ssh + "true")
	assert.Contains(t, withoutKey.Stderr, "Permission denied (publickey)")
	assert.Contains(t, withoutKey.Text, "never enter a sandbox")

	w.Put(authorized, c.Sh("ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519 && cat ~/.ssh/id_ed25519.pub"))
	assert.Equal(t, "1000000\n", c.Sh("head -c 1000000 /dev/zero | "+ssh+"wc -c"))

	w.Configure("policy: {default: allow}\n")
	w.Await("the host is refused", func() bool {
		return strings.Contains(c.Exec(ssh+"true").Stderr, "sandbox-mcp refused the connection to 127.0.0.2")
	})
}

// checkForkKeepsCaches needs only a shell in the sandbox.
func checkForkKeepsCaches(t *testing.T, c *e2e.Client) {
	t.Helper()
	const each = "for d in .cache/go-build go/pkg/mod .npm/_cacache .cache/pip .m2/repository .cargo/registry; do cd; "
	in := func(sandbox, command string) string {
		result := c.Call("exec", e2e.Args{"sandbox": sandbox, "command": "set -e; " + each + command + "; done"})
		require.Zero(t, *result.ExitCode, result.Text)
		return result.Stdout
	}
	in("default", "mkdir -p $d/x; cd $d; echo a > x/f; ln -s x/f link; chmod 555 x")
	c.Sh("echo private > ~/.netrc; mkfifo ~/.cache/uv ~/.cache/pip/pipe")
	assert.Empty(t, c.Call("sandbox", e2e.Args{"action": "fork", "name": "child"}).Notices)
	in("default", "echo parent >> $d/x/f")
	in("child", "echo child >> $d/x/f; test ! -e .netrc; test $(stat -c %a $d/x) = 555")
	c.Call("sandbox", e2e.Args{"action": "fork", "sandbox": "child", "name": "grandchild"})
	assert.Equal(t, strings.Repeat("a\nparent\n", 6), in("default", "cat $d/link"))
	assert.Equal(t, strings.Repeat("a\nchild\n", 6), in("grandchild", "cat $d/link"))
}

func TestForkKeepsCachesInAContainer(t *testing.T) {
	t.Parallel()
	testenv.NeedEnv(t, "DOCKER_HOST")
	w := e2e.New(t)
	w.Configure(onBusybox)
	checkForkKeepsCaches(t, w.Serve())
}

// The image has no ssh, so this runs the command that its settings name.
func TestSSHSettingsInAContainer(t *testing.T) {
	t.Parallel()
	testenv.NeedEnv(t, "DOCKER_HOST")
	port, _ := helloServer(t)
	w := e2e.New(t)
	w.Configure(onBusybox + proxiedOnly)
	assert.Contains(t, w.Serve().Sh(fmt.Sprintf(`printf 'GET / HTTP/1.0\r\n\r\n' |
		sh -c "$(sed -n 's/%%h/127.0.0.1/; s/%%p/%d/; s/ProxyCommand//p' /etc/ssh/ssh_config.d/*.conf)"`, port)), "hello")
}

func TestForkKeepsCaches(t *testing.T) {
	t.Parallel()
	w := e2e.New(t)
	// These two are overlays, and the others are in the sandbox's own home folder.
	w.Put(w.Home+"/.cache/go-build/hosts", "host\n")
	w.Put(w.Home+"/go/pkg/mod/gone/file", "")
	w.Put(w.Home+"/go/pkg/mod/replaced/old", "")
	before := w.Fingerprint(w.Home)
	c := w.Serve()
	c.Sh("cd ~/go/pkg/mod; rm -r gone replaced; mkdir replaced; touch replaced/new")
	checkForkKeepsCaches(t, c)
	seen := c.Call("exec", e2e.Args{"sandbox": "grandchild", "command": "cat ~/.cache/go-build/hosts; cd ~/go/pkg/mod; echo * replaced/*"})
	assert.Equal(t, "host\nlink replaced x replaced/new\n", seen.Stdout)
	assert.Equal(t, before, w.Fingerprint(w.Home))
}
