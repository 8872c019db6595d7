package gitserver

import (
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/test/testenv/gittest"
)

// openGate allows everything.
type openGate struct{}

func (openGate) Turn(ctx context.Context) (context.Context, func(), error) {
	return ctx, func() {}, nil
}

func (openGate) Read(_ context.Context, _ Request, _ string, run func() error) error { return run() }

func (openGate) Push(_ context.Context, _ Request, _ *gitrepo.Push, run func() (gitrepo.Pushed, error)) (gitrepo.Pushed, error) {
	return run()
}

func TestBadRequestsChangeNothing(t *testing.T) {
	root := gittest.Isolate(t)
	head := gittest.Sh(t, root, `git init -q project; cd project; git commit -q --allow-empty -m start; git clone -q --bare . ../remote.git
		git remote add origin ../remote.git; git remote add self .; git rev-parse HEAD`)
	settings, err := gitrepo.LoadSettings(t.Context(), root+"/project")
	require.NoError(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := &Server{Remotes: func() gitrepo.Remotes { return settings.Remotes }, Key: "key", Gate: openGate{}, Log: slog.New(slog.DiscardHandler)}
	ended := make(chan error)
	go func() { ended <- server.Serve(listener) }()
	t.Cleanup(func() { _ = listener.Close(); <-ended })

	packets := func(lines ...string) string {
		var out strings.Builder
		writePackets(&out, lines...)
		return out.String()
	}
	zero, absent := strings.Repeat("0", 40), strings.Repeat("1", 40)
	create := zero + " " + head + " "
	good := packets(create + "refs/heads/x")
	for _, c := range []struct{ key, name, url, service, body, answer string }{
		{"wrong", "origin", "../remote.git", receivePack, good, "serves only"},
		{"key", "origin", "../remote.git", "git-upload-archive", good, "serves only"},
		{"key", "origin", root + "/project", receivePack, good, "has no remote"},
		{"key", "--push", "../remote.git", receivePack, good, "has no remote"},
		{"key", "self", ".", receivePack, good, "has no remote"},
		{"key", "origin", "../remote.git", receivePack, "zzzz", "not in git's protocol"},
		{"key", "origin", "../remote.git", receivePack, packets(create + "--mirror"), "bad or repeated ref"},
		{"key", "origin", "../remote.git", receivePack, packets(create + "refs/heads/*"), "bad or repeated ref"},
		{"key", "origin", "../remote.git", receivePack, packets(zero + " HEAD refs/heads/x"), "bad or repeated ref"},
		{"key", "origin", "../remote.git", receivePack, packets(create+"refs/heads/x", create+"refs/heads/x"), "bad or repeated ref"},
		{"key", "origin", "../remote.git", receivePack, packets(create+"refs/heads/x\x00push-options") + packets("a\nb"), "must be one line"},
		{"key", "origin", "../remote.git", receivePack, packets(create + "refs/heads/main"), "not where the push expects"},
		{"key", "origin", "../remote.git", receivePack, packets(zero + " " + absent + " refs/heads/x"), "did not pass git's checks"},
		{"key", "origin", "../remote.git", receivePack, good + "PACK broken", "did not pass git's checks"},
		{"key", "origin", "../remote.git", uploadPack, packets("command=fetch", "want +refs/*:refs/*"), "whole names"},
		{"key", "origin", "../remote.git", uploadPack, packets("command=object-info"), "not in git's protocol"},
	} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+listener.Addr().String()+"/"+c.service, strings.NewReader(c.body))
		require.NoError(t, err)
		request.Header = http.Header{
			gitrepo.RemoteKeyHeader: {c.key}, gitrepo.RemoteNameHeader: {c.name}, gitrepo.RemoteURLHeader: {c.url}, "Git-Protocol": {"version=2"},
		}
		response, err := http.DefaultClient.Do(request)
		require.NoError(t, err)
		answer, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		assert.Contains(t, string(answer), c.answer, "%+v", c)
	}
	assert.Equal(t, "* main\n* main", gittest.Sh(t, root, "git -C remote.git branch; git -C project branch -a"))
}
