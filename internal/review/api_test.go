package review_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/service"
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
		"a script":               {200, "GET /page/js/main.js", nil},
		"a script for a preview": {403, "GET /page/js/main.js", []string{"Origin", "http://127.0.0.1:3000"}},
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
	call[service.Failure](s, 400, "pull", e2e.Args{"on_conflict": "project"})
	for _, operation := range []string{"apply", "discard", "undo-apply"} {
		call[service.Failure](s, 400, operation, nil)
	}
	none := []service.ChosenFile{{Key: "none"}}
	for operation, arguments := range map[string]e2e.Args{
		"timeline": nil, "output": nil, "review": nil, "file": nil, "page": nil, "capture": nil, "pull": nil, "approve": nil, "deny": nil,
		"restore": {"checkpoint": "none"}, "undo-step": {"checkpoint": "none"}, "undo-apply": {"checkpoint": "none"},
		"apply": {"plan": "none"}, "discard": {"chosen": none},
	} {
		call[service.Failure](s, 404, operation, arguments)
	}
	assert.Empty(t, call[service.ListResult](s, 200, "sandboxes", nil).Sandboxes)
}

func TestLookingLeavesAStoppedSandboxAlone(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	s.sh("echo four >> a.txt")
	s.Run("stop")
	audited := s.Run("audit", "--json")

	file := s.file("a.txt")
	assert.Equal(t, "one\ntwo\nthree\nfour\n", file.After.FirstPage)
	assert.Equal(t, []merge.LineChange{{OldFrom: 3, OldTo: 3, NewFrom: 3, NewTo: 4}}, file.Changes)
	assert.Len(t, s.review(s.timeline(nil).Head).Files, 1)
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
	t.Parallel()
	s := newSite(t, "")
	s.sh("true")
	s.Run("exec", "--sandbox", "default-2", "touch work")
	assert.Equal(t, "default-2", call[struct{ First string }](s, http.StatusOK, "sandboxes", nil).First)
}

func TestTimeline(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	s.sh("echo of an earlier sandbox")
	s.Try("exec", "--", "sudo in the earlier sandbox")
	s.Run("rm", "--force")
	s.Try("exec", "--", "sudo before the first checkpoint")
	for range 2 {
		s.sh("echo same > b.txt; echo out; echo err >&2")
	}
	s.Try("exec", "--", "sudo true")
	s.Run("snapshot", "good")

	all := s.timeline(nil)
	require.Len(t, all.Moments, 6)
	assert.Equal(t, "good", all.Moments[0].Saved.Label)
	assert.Equal(t, "deny", all.Moments[1].Entry.Decision)
	assert.Empty(t, all.Moments[2].Saved.ID, "the second run changed nothing")
	assert.Equal(t, "b.txt", s.review(all.Moments[3].Saved.ID).Files[0].Path)
	assert.Equal(t, "out\nerr\n", s.output(all.Moments[3]))
	assert.Empty(t, s.review(all.Moments[4].Saved.ID).Files)
	assert.Equal(t, "sudo before the first checkpoint", all.Moments[5].Entry.Subject)
	assert.Empty(t, s.timeline(e2e.Args{"known": all.Version}).Moments)
	assert.True(t, s.timeline(e2e.Args{"limit": 2}).Truncated)
	assert.NotContains(t, s.Run("audit", "--json"), `out\n`)
}

func (s *site) output(moment service.Moment) string {
	s.t.Helper()
	require.True(s.t, moment.HasOutput)
	return call[service.OutputResult](s, http.StatusOK, "output", e2e.Args{"seq": moment.Entry.Seq}).Output
}

func TestTheOutputOfALongCommandIsKeptInPart(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	agent := s.Serve()
	started := agent.Call("exec", e2e.Args{"command": "read go; seq 100000", "background": true})
	agent.Call("process", e2e.Args{"action": "input", "process": started.Process, "input": "go\n", "wait_seconds": 0})
	agent.Call("process", e2e.Args{"action": "wait", "process": started.Process})
	output := s.output(s.timeline(nil).Moments[0])
	assert.Less(t, len(output), 8<<10)
	assert.Contains(t, output, "the middle of the output is not kept")
	assert.Contains(t, output, "99999\n100000")
}

func TestReviewSaysWhatLinesCannot(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	s.Put(".gitignore", "*.log\n")
	s.Put("old", "a file that moves\n")
	s.Commit("start")
	s.sh(`chmod 755 a.txt; ln -s /etc link; printf '\0' > binary; printf 'caf\351\n' > latin; mv old new
		echo x > .envrc; echo x > ignored.log; echo x > run; chmod +x run`)
	files := s.files()
	assert.Equal(t, "mode 0644 to 0755", files["a.txt"].Remark)
	assert.Equal(t, "link", files["link"].Remark)
	assert.Equal(t, "executable", files["run"].Remark)
	assert.True(t, files["binary"].Binary)
	assert.Equal(t, `caf\xe9`+"\n", s.file("latin").After.FirstPage)
	assert.Equal(t, "old", files["new"].From)
	assert.NotContains(t, files, "old")
	assert.NotContains(t, files, "ignored.log")
	assert.Equal(t, []bool{true, true, false}, []bool{files[".envrc"].Steers, files["link"].Steers, files["run"].Steers})
}

func TestThePagesOfAFileAddUpToAllOfIt(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	whole := s.sh("seq 100000 | tee long")
	key, version := s.chosen("long")[0].Key, s.file("long").After
	require.Greater(t, len(version.PageStarts), 2)
	var read strings.Builder
	for page, start := range version.PageStarts {
		assert.Equal(t, start, strings.Count(read.String(), "\n"))
		read.WriteString(call[service.ReviewPageResult](s, 200, "page", e2e.Args{"key": key, "after": true, "page": page}).Text)
	}
	assert.Equal(t, whole, read.String())
	call[service.Failure](s, 400, "page", e2e.Args{"key": key, "after": true, "page": len(version.PageStarts)})
	call[service.Failure](s, 409, "file", e2e.Args{"key": "none"})
}

func TestContentThatIsInNoCheckpointCanBeRead(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	s.Commit("start")
	s.sh("git switch -qc side && echo aside > side.txt && " + commitAll + "side && git switch -q main && echo four >> a.txt")
	known := s.review("").Version
	assert.Empty(t, call[service.ReviewResult](s, 200, "review", e2e.Args{"known": known}).Files)

	s.Put("a.txt", "mine\ntwo\nthree\n")
	assert.NotEmpty(t, call[service.ReviewResult](s, 200, "review", e2e.Args{"known": known}).Files, "a change of the project is noticed")
	assert.Equal(t, "mine\ntwo\nthree\nfour\n", s.file("a.txt").After.FirstPage)
	assert.Equal(t, "side", s.files()["side.txt"].Branch)
	assert.Equal(t, "aside\n", s.file("side.txt").After.FirstPage)
}

func TestSecretsAreMasked(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy+"workspace: {secrets: {KEY: {env: UI_TEST_SECRET}}}\n", "UI_TEST_SECRET=made-up-value")
	s.sh(`echo key $KEY | tee key.svg "named-$KEY"`)
	version := s.file("key.svg").After
	assert.Equal(t, "key ***\n", version.FirstPage)
	assert.Equal(t, "key ***\n", string(version.Image))
	assert.Equal(t, "key ***\n", s.output(s.timeline(nil).Moments[0]))

	s.do("apply", e2e.Args{"chosen": s.chosen("named-***")})
	assert.FileExists(t, s.Path("named-made-up-value"))
}

func TestASecretThatACommandMakesIsNotKeptInItsOutput(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	s.Put(".gitignore", "*.env\n")
	s.Commit("start")
	agent := s.Serve()
	const makeSecret = "echo API_TOKEN=made-up-$(cksum < %s | tr -d ' ') | tee %s.env"
	agent.Sh(fmt.Sprintf(makeSecret, "a.txt", "first"))
	assert.Equal(t, "API_TOKEN=***\n", s.output(s.timeline(nil).Moments[0]))

	started := agent.Call("exec", e2e.Args{"command": "read go; " + fmt.Sprintf(makeSecret, ".gitignore", "second"), "background": true})
	agent.Call("process", e2e.Args{"action": "input", "process": started.Process, "input": "go\n", "wait_seconds": 0})
	agent.Call("process", e2e.Args{"action": "wait", "process": started.Process})
	for _, moment := range s.timeline(nil).Moments {
		if moment.HasOutput {
			assert.Equal(t, "API_TOKEN=***\n", s.output(moment))
		}
	}
}

func TestViewedMarksOutlastThePort(t *testing.T) {
	t.Parallel()
	s := newSite(t, policy)
	assert.Empty(t, call[[]string](s, http.StatusOK, "viewed", nil))
	for _, key := range []string{"aa", "bb", "cc", "aa"} {
		s.do("mark", e2e.Args{"key": key, "viewed": true})
	}
	s.do("mark", e2e.Args{"key": "bb"})
	for _, key := range []string{"", "aa\nbb", strings.Repeat("aa", 100)} {
		call[service.Failure](s, http.StatusBadRequest, "mark", e2e.Args{"key": key, "viewed": true})
	}
	assert.Equal(t, []string{"cc", "aa"}, call[[]string](openSite(t, s.World), http.StatusOK, "viewed", nil))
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
	s := newSite(t, "")
	assert.Equal(t, "127.0.0.1", s.url.Hostname())
	assert.Contains(t, s.Try("ui", "--port", s.url.Port()).Stderr, "choose another with --port")
	assert.Contains(t, s.Try("ui", "--sandbox", "mistyped").Stderr, `there is no sandbox "mistyped"`)
}
