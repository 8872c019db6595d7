package kube

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/kube/cluster"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

// standIn returns a provider whose API server is handler, for states that a real cluster reaches only slowly.
func standIn(t *testing.T, handler http.HandlerFunc) (*Provider, *httptest.Server) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	file := filepath.Join(t.TempDir(), "kubeconfig")
	require.NoError(t, os.WriteFile(file, fmt.Appendf(nil,
		"{current-context: c, contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: %q}}]}", server.URL), 0o600))
	p, err := New(Options{Kubernetes: config.Kubernetes{Namespace: "n"}, Cluster: cluster.Options{Files: []string{file}}, Binary: testenv.Binary(t)})
	require.NoError(t, err)
	return p, server
}

func TestConnectByState(t *testing.T) {
	const installed = `"initContainerStatuses": [{"name": "install", "state": {"terminated": {}}}], `
	for says, c := range map[string]struct {
		status string
		class  errs.Class
	}{
		"low on ephemeral-storage": {`"phase": "Failed", "message": "The node was low on ephemeral-storage"`, errs.NotFound},
		"OOMKilled": {installed + `"containerStatuses": [{"name": "sandbox", "state": {"waiting": {"reason": "CrashLoopBackOff"}},
			"lastState": {"terminated": {"reason": "OOMKilled", "exitCode": 137}}}]`, errs.Unavailable},
		"no space": {installed + `"containerStatuses": [{"name": "sandbox", "state": {"waiting": {"reason": "CreateContainerError", "message": "no space"}}}]`, errs.Unavailable},
	} {
		p, _ := standIn(t, func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprintf(w, `{"metadata": {"labels": {%q: %q}}, "status": {%s}}`, labelManager, product, c.status)
		})
		_, err := p.Connect(t.Context(), newSpec())
		require.ErrorContains(t, err, says)
		assert.Equal(t, c.class, errs.ClassOf(err), says)
	}
}

func TestWhichObstaclesAreWaitedOut(t *testing.T) {
	waiting := func(reason, message string) string {
		return fmt.Sprintf(`"initContainerStatuses": [{"name": "install", "state": {"waiting": {"reason": %q, "message": %q}}}]`, reason, message)
	}
	const running = `"podIP": "192.0.2.1", "initContainerStatuses": [{"name": "install", "state": {"running": {}}}]`
	for first, passes := range map[string]bool{
		"": true, // The API server does not answer.
		`"conditions": [{"type": "PodScheduled", "status": "False"}]`:                      true,
		waiting("ErrImagePull", "pull QPS exceeded"):                                       true,
		waiting("ErrImagePull", "unexpected status: 503 Service Unavailable"):              true,
		waiting("ImagePullBackOff", `Back-off pulling image "i"`):                          true,
		waiting("CreateContainerError", "context deadline exceeded"):                       true,
		waiting("ErrImagePull", "docker.io/library/i: not found"):                          false,
		waiting("ImagePullBackOff", `Back-off pulling image "i": ErrImagePull: not found`): false,
		waiting("InvalidImageName", "invalid reference format"):                            false,
	} {
		var asked atomic.Bool
		p, _ := standIn(t, func(w http.ResponseWriter, _ *http.Request) {
			status := first
			if asked.Swap(true) {
				status = running
			} else if first == "" {
				w.WriteHeader(http.StatusBadGateway)
			}
			fmt.Fprintf(w, `{"metadata": {"labels": {%q: %q}}, "status": {%s}}`, labelManager, product, status)
		})
		_, err := p.await(t.Context(), "pod", installer, newSpec())
		assert.Equal(t, passes, err == nil, "%s: %v", first, err)
	}
}

func TestWhatEventsAdd(t *testing.T) {
	failed := event{"FailedCreatePodSandBox", "failed to assign an IP address to container"}
	met := obstacleInEvents([]event{failed})
	require.ErrorContains(t, met.err, failed.Message)
	assert.False(t, met.final, "the kubelet tries again")
	assert.Zero(t, obstacleInEvents([]event{failed, {Reason: "Pulled"}}))

	for reason, promised := range map[string]bool{"TriggeredScaleUp": true, "Nominated": true, "NotTriggerScaleUp": false} {
		p, _ := standIn(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintf(w, `{"items": [{"reason": %q}]}`, reason) })
		unscheduled := parse[pod](t, `{"status": {"conditions": [{"type": "PodScheduled", "status": "False"}]}}`)
		assert.Equal(t, promised, p.obstacleOf(t.Context(), &unscheduled, testImage, true).nodePromised, reason)
	}
}

func TestARaceForTheQuotaIsRetried(t *testing.T) {
	var posts atomic.Int32
	p, _ := standIn(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost && posts.Add(1) == 1 {
			http.Error(w, `{"kind": "Status", "code": 409, "message": "Operation cannot be fulfilled on resourcequotas"}`, http.StatusConflict)
			return
		}
		fmt.Fprint(w, "{}")
	})
	require.NoError(t, p.submit(t.Context(), p.manifestOf(newSpec(), nil), ""))
	assert.EqualValues(t, 2, posts.Load())
}

func TestAClusterThatIsDownHasLostNoPod(t *testing.T) {
	p, server := standIn(t, http.NotFound) // as a proxy with no route answers
	for _, says := range []string{"404 Not Found", "connection refused"} {
		ctx, spec := t.Context(), newSpec()
		_, errConnect := p.Connect(ctx, spec)
		_, errList := p.List(ctx)
		for _, err := range []error{errConnect, errList, p.Check(ctx, newSpec()), p.Create(ctx, spec), p.Destroy(ctx, spec.ID)} {
			require.ErrorContains(t, err, says)
			require.ErrorContains(t, err, server.URL)
			require.NotErrorIs(t, err, errs.NotFound)
			assert.Equal(t, errs.Unavailable, errs.ClassOf(err))
		}
		server.Close()
	}
}

func TestListReadsEveryPage(t *testing.T) {
	p, _ := standIn(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Get("continue") == "" {
			fmt.Fprint(w, `{"metadata": {"continue": "next"}, "items": [{"metadata": {"name": "a"}}]}`)
			return
		}
		fmt.Fprint(w, `{"items": [{"metadata": {"name": "b"}}, {"metadata": {"name": "c", "deletionTimestamp": "2026-01-01T00:00:00Z"}}]}`)
	})
	all, err := p.List(t.Context())
	require.NoError(t, err)
	assert.Equal(t, []provider.Environment{{ID: "a"}, {ID: "b"}}, all)
}

func TestSpecsThatNoPodFits(t *testing.T) {
	for _, spec := range []provider.Spec{
		{Root: "/w"}, {Image: "i", Root: "/w", Mounts: []string{"/data"}},
		{Image: "i", Root: "/"}, {Image: "i", Root: "w"}, {Image: "i", Root: guestFolder}, {Image: "i", Root: "/w/.."},
	} {
		require.ErrorIs(t, checkSpec(spec), errs.InvalidArgument, "%+v", spec)
	}
}

func TestNothingIsMountedInTheWorkspace(t *testing.T) {
	for _, root := range []string{"/workspace", "/workspace/app", "/tmp", "/home", usualHome} {
		var inside []string
		for _, m := range mountsFor(root) {
			if tree.Within(m.Path, root) {
				inside = append(inside, m.SubPath)
			}
		}
		assert.Equal(t, []string{"workspace"}, inside, root)
	}
}
