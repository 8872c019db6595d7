package review_test

import (
	"bufio"
	"encoding/json"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func TestOnlyThePageGetsIn(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	page, bearer, port := "/?token="+s.token(), "Bearer "+s.token(), s.url.Port()
	for name, c := range map[string]struct {
		status  int
		request string
		headers []string
	}{
		"the address":            {200, "GET " + page, nil},
		"localhost":              {200, "GET " + page, []string{"Host", "localhost:" + port}},
		"its own origin":         {200, "POST /api/approvals", []string{"Authorization", bearer, "Origin", "http://" + s.url.Host}},
		"no token":               {401, "GET /", nil},
		"a wrong token":          {401, "GET " + page + "x", nil},
		"no token on a call":     {401, "POST /api/approvals", nil},
		"a token that is a link": {401, "POST /api/approvals?token=" + s.token(), nil},
		"a rebound name":         {403, "GET " + page, []string{"Host", "example.test:" + port}},
		"no port":                {403, "GET " + page, []string{"Host", "127.0.0.1"}},
		"another site":           {403, "POST /api/approvals", []string{"Authorization", bearer, "Origin", "https://example.test"}},
		"a preview":              {403, "POST /api/approvals", []string{"Authorization", bearer, "Origin", "http://127.0.0.1:3000"}},
		"an opaque origin":       {403, "POST /api/approvals", []string{"Authorization", bearer, "Origin", "null"}},
		"a preflight":            {403, "OPTIONS /api/apply", []string{"Origin", "http://127.0.0.1:3000"}},
		"an action by GET":       {405, "GET /api/apply", []string{"Authorization", bearer}},
	} {
		method, path, _ := strings.Cut(c.request, " ")
		got := s.request(method, path, "{}", c.headers...)
		assert.Equal(t, c.status, got.status, name)
		assert.Contains(t, got.header.Get("Content-Security-Policy"), "default-src 'none'", name)
		assert.NotContains(t, got.header.Get("Content-Security-Policy"), "unsafe", name)
		assert.NotContains(t, got.body, s.token(), name)
		assert.Empty(t, got.header.Get("Set-Cookie")+got.header.Get("Access-Control-Allow-Origin"), name)
	}
}

func TestBadRequestsMakeNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	call[service.Failure](s, 400, "review", e2e.Args{"paths": "a"})
	call[service.Failure](s, 400, "review", e2e.Args{"sandbox": "../x"})
	call[service.Failure](s, 400, "review", e2e.Args{"checkpoint": strings.Repeat("x", 1<<15)})
	call[service.Failure](s, 400, "apply", nil)
	for _, operation := range []string{"timeline", "review", "capture", "restore", "apply", "approve", "deny"} {
		call[service.Failure](s, 404, operation, e2e.Args{"checkpoint": "none", "plan": "none", "approval": "none"})
	}
	assert.Empty(t, call[service.ListResult](s, 200, "sandboxes", nil).Sandboxes)
}

func TestLookingLeavesAStoppedSandboxAlone(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	s.sh("echo four >> a.txt")
	s.Run("stop")
	audited := s.Run("audit", "--json")

	assert.Equal(t, "@@ -1,3 +1,4 @@\n one\n two\n three\n+four\n", s.review("").Files[0].Hunks)
	assert.Equal(t, 1, s.review(s.timeline(nil).Head).Count)
	assert.Equal(t, service.StatusStopped, call[service.ListResult](s, 200, "sandboxes", nil).Sandboxes[0].Status)
	assert.Equal(t, audited, s.Run("audit", "--json"))
}

func TestLookingKeepsNoSandboxAlive(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s := newSite(t, policy)
	s.sh("echo four >> a.txt")
	call[service.ApplyResult](s, 200, "apply", e2e.Args{"plan": s.review("").Plan})
	s.Await("the guest ends, as nothing is connected", func() bool {
		s.review(s.timeline(nil).Head)
		return call[service.ListResult](s, 200, "sandboxes", nil).Sandboxes[0].Status == service.StatusStopped
	})
}

func TestThePageOpensOnASandboxWithWork(t *testing.T) {
	s := newSite(t, "")
	s.sh("true")
	s.Run("exec", "--sandbox", "default-2", "touch work")
	assert.Equal(t, "default-2", call[struct{ First string }](s, http.StatusOK, "sandboxes", nil).First)
}

func TestTimeline(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	s.sh("echo of an earlier sandbox")
	s.Run("rm", "--force")
	for range 2 {
		s.sh("echo same > b.txt")
	}
	s.Try("exec", "--", "sudo true")
	s.Run("snapshot", "good")

	all := s.timeline(nil)
	require.Len(t, all.Moments, 5)
	assert.Equal(t, "good", all.Moments[0].Saved.Label)
	assert.Equal(t, "deny", all.Moments[1].Entry.Decision)
	assert.Empty(t, all.Moments[2].Saved.ID, "the second run changed nothing")
	assert.Equal(t, "echo same > b.txt", all.Moments[3].Entry.Subject)
	assert.Equal(t, "b.txt", s.review(all.Moments[3].Saved.ID).Files[0].Path)
	assert.Zero(t, s.review(all.Moments[4].Saved.ID).Count)
	assert.Empty(t, s.timeline(e2e.Args{"known": all.Version}).Moments)
	assert.True(t, s.timeline(e2e.Args{"limit": 2}).Truncated)
}

func TestReviewSaysWhatLinesCannot(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	s.Put(".gitignore", "*.log\n")
	s.Commit("start")
	s.sh(`chmod 755 a.txt; ln -s /etc link; printf '\0' > binary; printf 'caf\351\n' > latin; seq 100000 > long
		echo x > .envrc; echo x > ignored.log; echo x > run; chmod +x run`)
	review, files := s.review(""), map[string]service.FileReview{}
	for _, file := range review.Files {
		files[file.Path] = file
	}
	assert.Equal(t, "mode 0644 to 0755", files["a.txt"].Remark)
	assert.Equal(t, "link", files["link"].Remark)
	assert.Equal(t, "executable", files["run"].Remark)
	assert.True(t, files["binary"].Binary)
	assert.Contains(t, files["latin"].Hunks, `+caf\xe9`)
	assert.True(t, files["long"].Cut)
	assert.Equal(t, 100000, files["long"].Added)
	assert.NotContains(t, files, "ignored.log")
	assert.Equal(t, []string{".envrc", "link"}, review.Steering)
}

func TestSecretsAreMasked(t *testing.T) {
	t.Setenv("UI_TEST_SECRET", "made-up-value")
	s := newSite(t, policy+"workspace: {secrets: {KEY: {env: UI_TEST_SECRET}}}\n")
	s.Env = append(s.Env, "UI_TEST_SECRET=made-up-value")
	s.sh("echo key $KEY > key.txt")
	hunks := s.review("").Files[0].Hunks
	assert.Contains(t, hunks, "+key ")
	assert.NotContains(t, hunks, "made-up-value")
}

func TestApplyWritesOnlyWhatWasShown(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy+"lifecycle: {snapshot: none}\n")
	s.Put(".gitignore", "*.log\n")
	s.Commit("start")
	s.sh("echo shown > a.txt")
	call[service.SnapshotResult](s, 200, "capture", nil)
	shown, before := s.review(""), s.Fingerprint(".")

	s.sh("echo unseen > a.txt") // in no checkpoint
	refused := call[service.Failure](s, 409, "apply", e2e.Args{"plan": shown.Plan})
	assert.Equal(t, errs.Conflict, refused.Code)
	assert.Equal(t, before, s.Fingerprint("."))

	shown = s.review("")
	assert.Contains(t, shown.Files[0].Hunks, "+unseen")
	s.sh("date > noise.log")
	assert.Equal(t, 1, call[service.ApplyResult](s, 200, "apply", e2e.Args{"plan": shown.Plan}).ChangedCount)
	assert.Equal(t, "unseen\n", s.Get("a.txt"))
	assert.Zero(t, s.review("").Count)
}

func TestNoApplyWithoutAProject(t *testing.T) {
	t.Parallel()
	for _, workspace := range []string{"{strategy: none}", "{source: {empty: true}}"} {
		s := newSite(t, policy+"workspace: "+workspace+"\n")
		s.sh("echo new > b.txt")
		review := s.review(s.timeline(nil).Head)
		assert.Equal(t, "b.txt", review.Files[0].Path, workspace)
		assert.False(t, s.review("").CanApply, workspace)
	}
}

func TestCommand(t *testing.T) {
	t.Parallel()
	w := e2e.New(t)
	command := w.Command(t.Context(), "ui", "--json")
	stdout, err := command.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, command.Start())
	line, err := bufio.NewReader(stdout).ReadBytes('\n')
	require.NoError(t, err)
	var printed struct{ URL string }
	require.NoError(t, json.Unmarshal(line, &printed))
	s := &site{World: w, t: t}
	s.url, err = url.Parse(printed.URL)
	require.NoError(t, err)
	assert.Equal(t, "127.0.0.1", s.url.Hostname())
	assert.Equal(t, http.StatusOK, s.request(http.MethodGet, s.url.RequestURI(), "").status)

	assert.Contains(t, w.Try("ui", "--port", s.url.Port()).Stderr, "choose another with --port")
	require.NoError(t, command.Process.Signal(os.Interrupt))
	_ = command.Wait()
	assert.True(t, command.ProcessState.Exited())
}
