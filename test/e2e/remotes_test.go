package e2e_test

import (
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// A remoteWorld is a project whose origin is the bare repository remote.git, which a colleague has cloned to other.
type remoteWorld struct {
	*e2e.World
	t      *testing.T
	remote string

	mu       sync.Mutex
	prompts  []string
	onPrompt func() (approve bool)
}

func withRemote(t *testing.T) *remoteWorld {
	t.Helper()
	w := &remoteWorld{World: repository(t), t: t}
	w.remote = filepath.Join(w.Root, "remote.git")
	w.Put(w.Home+"/.gitconfig", "[user]\nname = U\nemail = u@example.com\n[maintenance]\nauto = false\n")
	w.Env = append(w.Env, "TMPDIR="+w.Root+"/tmp")
	w.user(`mkdir ../tmp; git clone -q --bare . ../remote.git; git clone -q ../remote.git ../other
		git remote add origin ` + w.remote + `; git fetch -q; git branch -qu origin/main`)
	return w
}

// remoteShell defines ci, which commits a new file.
const remoteShell = `ci() { echo "$1" >"$1"; git add "$1"; git commit -qm "$1"; }; `

// user runs a script on the host, in the project.
func (w *remoteWorld) user(script string) string {
	w.t.Helper()
	shell := exec.Command("sh", "-ec", remoteShell+script)
	shell.Dir, shell.Env = w.Project, w.Env
	output, err := shell.CombinedOutput()
	require.NoError(w.t, err, "%s", output)
	return string(output)
}

func (w *remoteWorld) remoteLog(ref string) string {
	return w.user("git -C ../remote.git log --format=%s " + ref)
}

// agent returns a client whose user approves each prompt, unless onPrompt says no.
func (w *remoteWorld) agent() *e2e.Client {
	return w.ServeTo(e2e.ClientOptions{Elicit: func(question mcp.ElicitationParams) mcp.ElicitationResponse {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.prompts = append(w.prompts, question.Message)
		return mcp.ElicitationResponse{Action: mcp.ElicitationResponseActionAccept, Content: e2e.Args{"approve": w.onPrompt == nil || w.onPrompt()}}
	}})
}

func (w *remoteWorld) whenAsked(answer func() bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.onPrompt = answer
}

// asked returns the prompts since its last call.
func (w *remoteWorld) asked() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	all := strings.Join(w.prompts, "\n")
	w.prompts = nil
	return all
}

func gitWorks(c *e2e.Client, script string) string {
	return c.Sh("set -e; exec 2>&1; " + remoteShell + script)
}

func gitFails(t *testing.T, c *e2e.Client, script string) string {
	t.Helper()
	result := c.Exec(remoteShell + script)
	require.NotEqual(t, new(0), result.ExitCode, result.Text)
	return result.Stderr
}

// pullAndPush is a day's work with origin, whatever leads there.
func (w *remoteWorld) pullAndPush(c *e2e.Client, url string) {
	t := w.t
	w.user("cd ../other; ci theirs; git tag -am v1 v1; git push -q origin main v1")
	before := w.Fingerprint(".git")

	out := gitWorks(c, "ci mine; git pull --no-rebase; git log -1 --format=%s; git tag; git remote get-url origin")
	assert.Contains(t, out, "Merge branch 'main' of ")
	assert.True(t, strings.HasSuffix(out, "remote\nv1\n"+url+"\n"), out)
	assert.Empty(t, w.asked())

	out = gitWorks(c, "git switch -qc work; head -c 2000000 /dev/urandom >large; git add large; ci fix; git push -u origin work; git status -sb")
	assert.Contains(t, out, "[new branch]      work -> work")
	assert.Contains(t, out, "## work...origin/work\n")
	assert.Regexp(t, `(?s)^Push to origin .*\ncreate work \(\+3 commits\) at [^\n]*\nAdds: fix; .* fix\n.* mine`, w.asked())
	assert.Equal(t, "fix\n", w.remoteLog("-1 work"))
	assert.Equal(t, before, w.Fingerprint(".git"))
	w.Await("the mirrors are deleted", func() bool {
		left, _ := filepath.Glob(w.Root + "/tmp/sandbox-mcp-git-*")
		return len(left) == 0
	})
}

func TestGitReachesARemoteByItsPath(t *testing.T) {
	t.Parallel()
	for _, provider := range []string{"native", "local"} {
		t.Run(provider, func(t *testing.T) {
			w := withRemote(t)
			w.Configure("provider: " + provider + "\n" + e2e.OpenPolicy)
			w.pullAndPush(w.agent(), w.remote)
		})
	}
}

func TestGitReachesARemoteOverHTTPS(t *testing.T) {
	w := withRemote(t)
	backend := &cgi.Handler{
		Path: testenv.NeedProgram(t, "git"), Args: []string{"http-backend"},
		Env: []string{"GIT_PROJECT_ROOT=" + w.Root, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=u"},
	}
	server := httptest.NewTLSServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "HUSH1234" {
			rw.Header().Set("WWW-Authenticate", "Basic")
			rw.WriteHeader(http.StatusUnauthorized)
			return
		}
		backend.ServeHTTP(rw, r)
	}))
	t.Cleanup(server.Close)
	w.Put(w.Root+"/ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	putProgram(t, w.World, w.Root+"/askpass", "touch "+w.Root+"/prompted")
	// Go's CGI takes no chunked request, so git must send each in one piece.
	w.user(fmt.Sprintf(`git remote set-url origin work:remote; git config --global url.%s/.insteadOf work:
		git config --global http.sslCAInfo %s/ca.pem; git config --global core.askPass %[2]s/askpass; git config http.postBuffer 10000000`, server.URL, w.Root))

	c := w.agent()
	assert.Contains(t, gitFails(t, c, "git fetch"), "work without a prompt, with a credential helper")
	assert.NoFileExists(t, w.Root+"/prompted")

	w.user(`git config credential.helper '!f() { echo username=u; echo password=HUSH1234; }; f'`)
	c.Sh("true")
	w.user("cd ../other; ci first; git push -q")
	gitWorks(c, "git pull -q --rebase")
	w.pullAndPush(c, "work:remote")
	assert.NotContains(t, c.Sh("env; git config --list; cat .git/config"), "HUSH")
	assert.NotContains(t, w.Run("audit", "--json"), "HUSH")
}

func TestGitReachesARemoteOverSSH(t *testing.T) {
	w := withRemote(t)
	sshd := testenv.NeedProgram(t, "/usr/sbin/sshd")
	if os.Geteuid() == 0 {
		require.NoError(t, os.MkdirAll("/run/sshd", 0o755))
	}
	me, err := user.Current()
	require.NoError(t, err)
	w.user(`for key in host user; do ssh-keygen -q -t ed25519 -N '' -f ../$key; done`)
	settings := w.Put(w.Root+"/sshd_config", fmt.Sprintf("HostKey %s/host\nAuthorizedKeysFile %[1]s/user.pub\nStrictModes no\nPasswordAuthentication no\n", w.Root))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var sessions sync.WaitGroup
	t.Cleanup(func() { _ = listener.Close(); sessions.Wait() })
	sessions.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			socket, _ := conn.(*net.TCPConn).File()
			session := exec.Command(sshd, "-i", "-e", "-f", settings)
			session.Stdin, session.Stdout = socket, socket
			started := session.Start()
			_, _ = conn.Close(), socket.Close()
			if started != nil {
				t.Errorf("start sshd: %v", started)
				return
			}
			sessions.Go(func() { _ = session.Wait() }) // It fails whenever a client leaves without a word.
		}
	})
	agent := exec.CommandContext(t.Context(), testenv.NeedProgram(t, "ssh-agent"), "-D", "-a", w.Root+"/agent")
	require.NoError(t, agent.Start())
	t.Cleanup(func() { _ = agent.Wait() })
	w.Env = append(w.Env, "SSH_AUTH_SOCK="+w.Root+"/agent")
	w.Await("the agent answers", func() bool { _, err := os.Stat(w.Root + "/agent"); return err == nil })

	url := fmt.Sprintf("ssh://%s@%s%s", me.Username, listener.Addr(), w.remote)
	w.user(fmt.Sprintf(`git remote set-url origin %s; git config core.sshCommand 'ssh -F none -o IdentityFile=none -o UserKnownHostsFile=%s/known'`, url, w.Root))
	c := w.agent()
	assert.Contains(t, gitFails(t, c, "git fetch"), "Host key verification failed")

	w.user(fmt.Sprintf(`ssh-add -q ../user; rm ../user; echo "[127.0.0.1]:%d $(cat ../host.pub)" >../known`, listener.Addr().(*net.TCPAddr).Port))
	w.pullAndPush(c, url)
}

func TestAPushDoesWhatWasApproved(t *testing.T) {
	w := withRemote(t)
	w.user("git config --global push.followTags true; git tag -am private private")
	putProgram(t, w.World, ".git/hooks/pre-push", `test ! -e stop || { echo the hook says no; exit 1; }; touch hooked`)
	putProgram(t, w.World, w.remote+"/hooks/pre-receive", `echo "options: $GIT_PUSH_OPTION_0"; ! grep -q locked`)
	w.user("git -C ../remote.git config receive.advertisePushOptions true")
	c := w.agent()

	assert.Contains(t, gitWorks(c, "ci one; git push --dry-run; touch stop; ! git push; rm stop"), "the hook says no")
	assert.Empty(t, w.asked())
	assert.Contains(t, gitWorks(c, "git push -o ci.skip origin main main:spare"), "remote: options: ci.skip")
	assert.Regexp(t, `(?s)update main \(\+1 commit\).*create spare.*Option for the remote: ci.skip`, w.asked())
	assert.NoFileExists(t, w.Path("hooked"))
	assert.Empty(t, w.user("git -C ../remote.git tag"))

	assert.Contains(t, gitFails(t, c, "git push origin main:locked"), "! [remote rejected] main -> locked (pre-receive hook declined)")
	assert.Contains(t, gitFails(t, c, "git commit -q --amend -m two; git push"), "non-fast-forward")
	w.asked()
	gitWorks(c, "git tag -am v2 v2; git push --force-with-lease origin main :spare v2")
	assert.Regexp(t, `(?s)\nFORCE main \(\+1 commit, drops 1\), DELETE spare.*create tag v2.*main loses:\n  \w+ one\n`, w.asked())
	assert.Equal(t, "refs/heads/main\nrefs/tags/v2\n", w.user("git -C ../remote.git for-each-ref --format='%(refname)'"))

	// A colleague pushes while the user reads the question.
	w.whenAsked(func() bool { w.user("cd ../other; git pull -q; ci theirs; git push -q"); return true })
	assert.Contains(t, gitFails(t, c, "git commit -q --amend -m three; git push --force"), "stale info")
	assert.Equal(t, "theirs\n", w.remoteLog("-1"))
	w.whenAsked(func() bool { return false })
	assert.Contains(t, gitFails(t, c, "git push --force-with-lease"), "stale info")
	assert.Contains(t, gitFails(t, c, "git push --force"), "the user refused")
	assert.Contains(t, w.asked(), " theirs")

	broken := `git push origin $(printf 'tree %s\nauthor nobody\n\nx\n' $(git write-tree) | git hash-object -t commit -w --literally --stdin):refs/heads/broken`
	assert.Contains(t, gitFails(t, c, broken), "did not pass git's checks")
	assert.Contains(t, gitFails(t, c, "git remote set-url origin "+w.Root+"/other; git push origin HEAD:x"), "the project has no remote")
	assert.Empty(t, w.asked())
	assert.Equal(t, "theirs\n", w.remoteLog("-1"))
}

func TestAPushWaitsForApproveIfNobodyCanBeAsked(t *testing.T) {
	w := withRemote(t)
	c := w.Serve()
	result := c.Exec(remoteShell + "ci one; git push")
	require.Len(t, result.Approvals, 1, result.Text)
	assert.Contains(t, result.Stderr, "sandbox-mcp approve "+result.Approvals[0].ID)
	w.Run("approve", result.Approvals[0].ID)

	assert.Contains(t, gitFails(t, c, "ci two; git push"), "needs approval")
	gitWorks(c, "git push origin HEAD~:main")
	assert.Equal(t, "one\n", w.remoteLog("-1"))
	assert.Regexp(t, `push.*update main \(\+1 commit\)`, w.Run("audit"))
	assert.Contains(t, w.Try("exec", "--", "git push").Stderr, "sandbox-mcp: The push to origin ")
}

func TestThePolicyHoldsForAScriptThatUsesARemote(t *testing.T) {
	w := withRemote(t)
	w.user("git remote add far https://127.0.0.1:1/x.git; git remote add closed ../other")
	w.Configure(`policy: {default: allow, hosts: {deny: ["127.0.0.1:1"]}, commands: {deny: ["git push --force *", "git push origin main", "git fetch closed"]}}`)
	c := w.agent()
	gitWorks(c, "ci one; git push origin HEAD:work; git commit -q --amend -m two")
	require.NotEmpty(t, w.asked())
	for _, line := range []string{"git push", "git push origin +HEAD:work", "git fetch far", "git push far", "git fetch closed"} {
		c.Call("write", e2e.Args{"path": "script", "content": line})
		assert.Contains(t, gitFails(t, c, "sh script"), "the policy denies", line)
	}
	assert.Empty(t, w.asked())
}

func TestSeveralRemotesAndSubmodules(t *testing.T) {
	w := withRemote(t)
	w.user(`for name in a b lib; do git clone -q --bare . ../$name.git; done
		git remote add both ../a.git; git remote set-url --push both ../a.git; git remote set-url --add --push both ../b.git
		git -c protocol.file.allow=always submodule -q add ` + w.Root + `/lib.git lib; git commit -qm lib
		cd ../other; ci newer; git push -q ../lib.git main`)
	c := w.agent()
	gitWorks(c, "git fetch -q --all; git push both main")
	assert.Equal(t, 2, strings.Count(w.asked(), "Push to both"))
	assert.Equal(t, "lib\nlib\n", w.user("for name in a b; do git -C ../$name.git log -1 --format=%s; done"))

	gitWorks(c, "git submodule update --remote; cd lib; test -e newer; ci inner; git push origin HEAD:main")
	assert.Equal(t, "inner\n", w.user("git -C ../lib.git log -1 --format=%s"))
	assert.Contains(t, gitWorks(c, "git worktree add -q /tmp/second; git -C /tmp/second ls-remote origin"), "refs/heads/main")
	// Another repository's origin is its own business.
	gitWorks(c, "git clone -q . /tmp/copy; git -C /tmp/copy fetch")
}

func TestShallowAndPartialClones(t *testing.T) {
	t.Parallel()
	for option, script := range map[string]string{
		"--depth=1": `git pull -q; test $(git rev-list --count HEAD) = 2; ci mine; git push -q
			git fetch -q --deepen=1; test $(git rev-list --count HEAD) = 4; git fetch -q --unshallow; git show HEAD~4:one`,
		"--filter=blob:none": "git pull -q; ci mine; git push -q; git show HEAD~4:one",
	} {
		t.Run(option, func(t *testing.T) {
			w := withRemote(t)
			w.user(`git -C ../remote.git config uploadpack.allowFilter true
				cd ../other; ci one; git rm -q one; ci two; ci three; git push -q
				find ../project -mindepth 1 -delete; git clone -q ` + option + ` file://` + w.remote + ` ../project; ci four; git push -q`)
			before := w.Fingerprint(".git")
			assert.Equal(t, "one\n", gitWorks(w.agent(), script))
			assert.Equal(t, "mine\n", w.remoteLog("-1"))
			assert.Equal(t, before, w.Fingerprint(".git"))
		})
	}
}
