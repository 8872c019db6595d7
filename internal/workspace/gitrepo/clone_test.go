package gitrepo_test

import (
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/test/testenv"
)

func TestCloneRefs(t *testing.T) {
	w := newWorld(t)
	second := w.sh("main", "commit two; git tag v1; git branch side; git update-ref refs/pull/1/head HEAD; git rev-parse HEAD; commit three")
	for _, c := range []struct {
		ref   string
		depth int
		want  string
	}{
		{"", 0, "three two start"}, {"", 1, "three"}, {"side", 1, "two"}, {"v1", 0, "two start"},
		{second, 1, "two"}, {second[:10], 1, "two start"}, {"refs/pull/1/head", 0, "two start"},
	} {
		dir := t.TempDir()
		require.NoError(t, gitrepo.Clone(t.Context(), gitrepo.Source{URL: w.path("main"), Ref: c.ref, Depth: c.depth}, dir))
		assert.Equal(t, c.want, w.sh(dir, "echo $(git log --format=%s; git status --short)"), c.ref)
	}
	for source, class := range map[gitrepo.Source]error{
		{}:                                    errs.InvalidArgument,
		{URL: w.path("main"), Ref: "--help"}:  errs.InvalidArgument,
		{URL: "https://127.0.0.1/a?token=x"}:  errs.InvalidArgument,
		{URL: w.path("main"), Ref: "missing"}: errs.NotFound,
		{URL: w.path("missing")}:              errs.NotFound,
	} {
		require.ErrorIs(t, gitrepo.Clone(t.Context(), source, t.TempDir()), class, "%v", source)
	}
}

func TestCloneKeepsTheTokenToItself(t *testing.T) {
	w := newWorld(t)
	w.sh("", "git config --global credential.helper store")
	t.Setenv("no_proxy", "127.0.0.1")
	backend := &cgi.Handler{
		Path: testenv.NeedProgram(t, "git"), Args: []string{"http-backend"},
		Env: []string{"GIT_PROJECT_ROOT=" + w.dir, "GIT_HTTP_EXPORT_ALL=1"},
	}
	server := httptest.NewServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "HUSH-right" {
			rw.Header().Set("WWW-Authenticate", `Basic realm="git"`)
			http.Error(rw, "no entry with "+password, http.StatusUnauthorized)
			return
		}
		backend.ServeHTTP(rw, r)
	}))
	defer server.Close()
	address := server.URL + "/main/.git"
	inURL := func(user string) string { return strings.Replace(address, "://", "://"+user+"@", 1) }

	for _, source := range []gitrepo.Source{{URL: address, Token: "HUSH-right\n"}, {URL: inURL("me:HUSH-right")}, {URL: inURL("HUSH-right"), Ref: "refs/heads/main"}} {
		dir := filepath.Join(t.TempDir(), "clone")
		require.NoError(t, gitrepo.Clone(t.Context(), source, dir))
		assert.Equal(t, "start", w.sh(dir, `cat start; grep -r HUSH . "$HOME" || :`))
	}
	for _, source := range []gitrepo.Source{{URL: address}, {URL: address, Token: "HUSH-wrong"}, {URL: inURL("me:HUSH-wrong")}} {
		err := gitrepo.Clone(t.Context(), source, t.TempDir())
		require.ErrorIs(t, err, errs.Denied)
		assert.NotContains(t, err.Error(), "HUSH")
	}
}
