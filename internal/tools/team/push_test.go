package team

import (
	"fmt"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider/kube/kubetest"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

const sourceToken = "HUSH1234"

// A gitSource is a repository behind git http-backend. The deployment's project is a colleague's clone of it.
type gitSource struct {
	d        *deployment
	url, dir string
}

func newGitSource(t *testing.T, d *deployment) gitSource {
	backend := &cgi.Handler{
		Path: testenv.NeedProgram(t, "git"), Args: []string{"http-backend"},
		Env: []string{"GIT_PROJECT_ROOT=" + d.Root, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=server"},
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != sourceToken {
			w.Header().Set("WWW-Authenticate", "Basic")
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		backend.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	s := gitSource{d, server.URL + "/source.git", filepath.Join(d.Root, "source.git")}
	s.commit("first")
	s.commit("second")
	d.Git("clone", "-q", "--bare", ".", s.dir)
	d.Put(d.Root+"/token", sourceToken+"\n")
	return s
}

func (s gitSource) yaml(more string) string {
	return fmt.Sprintf("workspace: {source: {git: %q, token: {file: %q}, %s}}\n", s.url, s.d.Root+"/token", more)
}

func (s gitSource) commit(name string) {
	s.d.Put(name, name)
	s.d.Commit(name)
}

func (s gitSource) log(ref string) string {
	return strings.Join(strings.Fields(s.d.Git("-C", s.dir, "log", "--format=%s", ref)), " ")
}

// gitShell defines ci, which commits a new file.
const gitShell = `set -e; exec 2>&1; ci() { echo "$1" >"$1"; git add "$1"; git commit -qm "$1"; }; `

func gitFails(t *testing.T, c *e2e.Client, script string) string {
	t.Helper()
	result := c.Exec(gitShell + script)
	require.NotEqual(t, new(0), result.ExitCode, result.Text)
	return result.Stdout
}

// approving returns a client whose user agrees to everything, and counts the questions.
func approving(secret string, asked *atomic.Int32, replicas ...*replica) *e2e.Client {
	return connect(secret, e2e.ClientOptions{Revision: e2e.Legacy, Elicit: func(mcp.ElicitationParams) mcp.ElicitationResponse {
		asked.Add(1)
		return mcp.ElicitationResponse{Action: mcp.ElicitationResponseActionAccept, Content: e2e.Args{"approve": true}}
	}}, replicas...)
}

// pushAndPull has ann work on two replicas, where the operator approves her pushes.
func (s gitSource) pushAndPull(t *testing.T, here, there *e2e.Client) {
	refusal := gitFails(t, here, "git switch -qc work; ci mine; git push -u origin work")
	require.Contains(t, refusal, "operator")
	require.Empty(t, s.d.Git("-C", s.dir, "branch", "--list", "work"))
	require.Regexp(t, `(?s)for the user: ann\n.*create work \(\+1 commit\)`, s.d.Run("approvals"))
	require.NotContains(t, s.d.Run("approvals", "--user", "bob"), "work")
	s.d.Run("approve", regexp.MustCompile(`approve (\w+)`).FindStringSubmatch(refusal)[1])
	there.Sh(gitShell + "git push -u origin work")
	require.Equal(t, "mine second first", s.log("work"))
	require.Equal(t, "ann", strings.TrimSpace(s.d.Git("-C", s.dir, "log", "-1", "--format=%an", "work")))

	s.commit("theirs")
	s.d.Git("push", "-q", s.dir, "main")
	require.Equal(t, "theirs", here.Sh(gitShell+"git pull -q --no-rebase origin main; cat theirs"))
	require.Contains(t, gitFails(t, here, "git push"), "needs approval", "the approval is used up, and the branch is hers on each replica")
	require.NotContains(t, there.Sh("env; git config --list; cat .git/FETCH_HEAD"), sourceToken)
}

func TestATenantPushesOnceTheOperatorApproves(t *testing.T) {
	testenv.Slow(t)
	onEachStore(t, func(t *testing.T, d *deployment) {
		source := newGitSource(t, d)
		d.configure(source.yaml("depth: 1"))
		var asked atomic.Int32
		ann := d.token("ann")
		here, there := approving(ann, &asked, d.replica(Options{})), approving(ann, &asked, d.replica(Options{}))
		source.pushAndPull(t, here, there)
		require.Zero(t, asked.Load())
		require.Contains(t, there.Sh(gitShell+"git fetch -q --unshallow; git log --format=%s"), "first")
		require.Contains(t, here.Hello.Instructions, "git push")
		require.Contains(t, here.Try("apply", e2e.Args{}).Text, "git push")
		require.Contains(t, here.Try("pull", e2e.Args{}).Text, "git pull")
	})
}

func TestATenantPushesFromKubernetes(t *testing.T) {
	t.Parallel()
	testenv.Slow(t)
	cluster, d := kubetest.New(t), shared(t)
	source := newGitSource(t, d)
	d.Env = append(d.Env, "KUBECONFIG="+cluster.Account+":"+cluster.Admin)
	d.configure(fmt.Sprintf(`provider: kubernetes
image: %s
kubernetes: {namespace: %s, allow_open_network: true}
lifecycle: {policy: longrunning}
workspace:
  source: {git: %q, token: {file: %q}}
  env: {PATH: "/tmp/git/bin:/bin", GIT_EXEC_PATH: /tmp/git/bin}
`, kubetest.Image, cluster.Name, source.url, d.Root+"/token"))
	ann := d.token("ann")
	start := func() *e2e.Client {
		return d.process("--state-dir", filepath.Join(t.TempDir(), "state"), "--project", t.TempDir()).as(ann)
	}
	here, there := start(), start()
	here.Sh("true")

	// The image has no git, so the pod gets this machine's.
	pack := exec.Command("sh", "-ec", `mkdir bin lib
		for name in git git-remote-http; do
			cp "$(git --exec-path)/$name" $(ldd "$(git --exec-path)/$name" | grep -o '/[^ ]*') lib
			printf '#!/bin/sh\nexec /tmp/git/lib/ld-linux* --library-path /tmp/git/lib /tmp/git/lib/%s "$@"\n' $name >bin/$name
		done; chmod +x bin/*; tar c .`)
	pack.Dir = t.TempDir()
	archive, err := pack.Output()
	require.NoError(t, err)
	key := here.Call("sandbox", e2e.Args{"action": "info"}).Key
	cluster.Kubectl(string(archive), "exec", "-i", key, "-c", "sandbox", "--", "sh", "-c", "mkdir /tmp/git && tar x -C /tmp/git")
	source.pushAndPull(t, here, there)
}

func TestATenantChangesOnlyItsOwnBranches(t *testing.T) {
	t.Parallel()
	testenv.Slow(t)
	d := embedded(t)
	source := newGitSource(t, d)
	d.Git("push", "-q", source.dir, "main:release", "main:refs/tags/v1")
	source.commit("hidden")
	d.Git("push", "-q", source.dir, "main:refs/pull/1/head")
	d.configure(source.yaml(`pushers: ["acme/*"]`))
	var asked atomic.Int32
	r := d.replica(Options{})
	ann, bob := approving(d.token("ann", "--org", "acme"), &asked, r), approving(d.token("bob", "--org", "acme"), &asked, r)

	ann.Sh(gitShell + "git switch -qc work; ci one; git push -u origin work; git reset -q --hard @~; ci two; git push -f; git push origin @:gone; git push origin :gone")
	require.Equal(t, "two second first", source.log("work"))
	require.EqualValues(t, 4, asked.Swap(0))

	before := d.Git("-C", source.dir, "for-each-ref")
	bob.Sh(gitShell + "git pull -q origin work; ci his")
	for command, reason := range map[string]string{
		"git push origin main":                                               "main line",
		"git push origin @:release":                                          "did not make",
		"git push origin @:work":                                             "did not make",
		"git push origin :work":                                              "did not make",
		"git push origin @:refs/heads/v1":                                    "of a tag",
		"git push origin @:refs/heads/tags/v2":                               "something else",
		"git push origin @:new @:refs/tags/v2":                               "only branches",
		"git fetch origin refs/pull/1/head":                                  "couldn't find",
		"git fetch origin " + strings.TrimSpace(d.Git("rev-parse", "HEAD")):  "no branch or tag",
		"git -c remote.origin.pushurl=" + source.url + "2 push origin @:new": "set its URL back",
		"git push -o merge_request.create origin @:new":                      "push options",
	} {
		assert.Contains(t, gitFails(t, bob, command), reason, command)
	}
	require.Equal(t, before, d.Git("-C", source.dir, "for-each-ref"))
	require.Zero(t, asked.Load())

	// What a colleague adds to her branch stays there.
	d.Git("fetch", "-q", source.dir, "work:work")
	d.Git("checkout", "-q", "work")
	source.commit("review")
	d.Git("push", "-q", source.dir, "work")
	assert.Contains(t, gitFails(t, ann, "git push -f"), "someone else has pushed")
	ann.Sh(gitShell + "git pull -q; ci three; git push")
	assert.Contains(t, gitFails(t, ann, "git push origin :work"), "someone else has pushed")
	require.Equal(t, "three review two second first", source.log("work"))

	d.Put(d.Root+"/token", "expired")
	assert.Contains(t, gitFails(t, ann, "git fetch"), "tell its operator")
}
