package review_test

import (
	"context"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/test/e2e"
)

const policy = `policy:
  default: allow
  commands: {ask: ["git push *", "touch *"], deny: ["sudo *"]}
`

// A site is a world with its review page, which the real program serves.
type site struct {
	*e2e.World
	t    *testing.T
	url  *url.URL
	stop func() // as Ctrl-C does
}

// newSite adds env to the environment of every program.
func newSite(t *testing.T, yaml string, env ...string) *site {
	t.Helper()
	w := e2e.New(t)
	w.Env = append(w.Env, env...)
	w.Configure(yaml)
	w.Put("a.txt", "one\ntwo\nthree\n")
	return openSite(t, w)
}

// openSite runs `ui` in a world.
func openSite(t *testing.T, w *e2e.World) *site {
	t.Helper()
	command := w.Command(context.Background(), "ui", "--json")
	stdout, err := command.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, command.Start())
	s := &site{World: w, t: t, stop: sync.OnceFunc(func() {
		assert.NoError(t, command.Process.Signal(os.Interrupt))
		assert.NoError(t, command.Wait())
	})}
	t.Cleanup(s.stop)
	var printed struct{ URL string }
	require.NoError(t, json.NewDecoder(stdout).Decode(&printed))
	s.url, err = url.Parse(printed.URL)
	require.NoError(t, err)
	return s
}

func (s *site) token() string { return s.url.Query().Get("token") }

// sh runs a line in the default sandbox, and returns its output.
func (s *site) sh(line string) string { return s.Run("exec", "--", line) }

// commitAll is a line that commits everything in a sandbox.
const commitAll = "git add -A && git -c user.name=Agent -c user.email=agent@example.com commit -qm "

type reply struct {
	status int
	header http.Header
	body   string
}

// request sends headers that are given as name, value, name, value.
func (s *site) request(method, path, body string, headers ...string) reply {
	s.t.Helper()
	request, err := http.NewRequestWithContext(s.t.Context(), method, "http://"+s.url.Host+path, strings.NewReader(body))
	require.NoError(s.t, err)
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	request.Host = request.Header.Get("Host")
	response, err := http.DefaultClient.Do(request)
	require.NoError(s.t, err)
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	require.NoError(s.t, err)
	return reply{response.StatusCode, response.Header, string(content)}
}

// call makes an operation on the default sandbox, unless the arguments name another or the operation takes none.
func call[R any](s *site, status int, operation string, arguments e2e.Args) (result R) {
	s.t.Helper()
	whole := e2e.Args{}
	if !slices.Contains([]string{"sandboxes", "approvals", "approve", "deny", "viewed", "mark"}, operation) {
		whole["sandbox"] = service.DefaultSandbox
	}
	maps.Copy(whole, arguments)
	body, err := json.Marshal(whole)
	require.NoError(s.t, err)
	got := s.request(http.MethodPost, "/api/"+operation, string(body), "Authorization", "Bearer "+s.token())
	require.Equal(s.t, status, got.status, got.body)
	require.NoError(s.t, json.Unmarshal([]byte(got.body), &result))
	return result
}

func (s *site) review(checkpoint string) service.ReviewResult {
	s.t.Helper()
	return call[service.ReviewResult](s, http.StatusOK, "review", e2e.Args{"checkpoint": checkpoint})
}

// files returns the unapplied changes by their paths.
func (s *site) files() map[string]service.FileReview {
	s.t.Helper()
	files := map[string]service.FileReview{}
	for _, file := range s.review("").Files {
		files[file.Path] = file
	}
	return files
}

// chosen names some of the unapplied changes as they are now.
func (s *site) chosen(paths ...string) (chosen []service.ChosenFile) {
	s.t.Helper()
	files := s.files()
	for _, path := range paths {
		require.Contains(s.t, files, path)
		chosen = append(chosen, service.ChosenFile{Key: files[path].Key, Path: path})
	}
	return chosen
}

// file returns both versions of an unapplied change.
func (s *site) file(path string) service.ReviewFileResult {
	s.t.Helper()
	return call[service.ReviewFileResult](s, http.StatusOK, "file", e2e.Args{"key": s.chosen(path)[0].Key})
}

// do makes an action that must succeed, and returns its checkpoint.
func (s *site) do(operation string, arguments e2e.Args) string {
	s.t.Helper()
	return call[struct{ Checkpoint string }](s, http.StatusOK, operation, arguments).Checkpoint
}

// refused makes an action that must be a conflict, and returns its message.
func (s *site) refused(operation string, arguments e2e.Args) string {
	s.t.Helper()
	return call[service.Failure](s, http.StatusConflict, operation, arguments).Message
}

func (s *site) timeline(arguments e2e.Args) service.TimelineResult {
	s.t.Helper()
	return call[service.TimelineResult](s, http.StatusOK, "timeline", arguments)
}
