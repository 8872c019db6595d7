package ngrok_test

import (
	"bytes"
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"sandbox-mcp/internal/bridge/ngrok"
	"sandbox-mcp/internal/bridge/ngrok/ngroktest"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

const timeout, poll = time.Minute, 5 * time.Millisecond

// The SDK's goroutines notice the end of their session only at their next timer. That of a pause before
// reconnecting is later than goleak waits, and the heartbeat's is too late to wait for.
func TestMain(m *testing.M) {
	testenv.GoOffline()
	const heartbeat = "golang.ngrok.com/muxado/v2.(*Heartbeat)."
	if m.Run() != 0 {
		return
	}
	for deadline := time.Now().Add(timeout); ; {
		err := goleak.Find(goleak.IgnoreTopFunction(heartbeat+"requester"), goleak.IgnoreTopFunction(heartbeat+"check"))
		if err == nil {
			return
		} else if time.Now().After(deadline) {
			log.Fatal(err)
		}
	}
}

// echo opens a tunnel to a server that sends each body back, and returns what ends that server.
func echo(t *testing.T, service *ngroktest.Service) (*ngrok.Tunnel, <-chan error) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel() // the tunnel must outlive it
	tunnel, err := ngrok.Open(ctx, service.Options())
	require.NoError(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_, _ = w.Write(body)
	})}
	ended := make(chan error, 1)
	go func() { ended <- server.Serve(tunnel) }()
	t.Cleanup(func() { _ = server.Close() })
	return tunnel, ended
}

func echoes(service *ngroktest.Service, url string, body []byte) bool {
	response, err := service.Client().Post(url, "text/plain", bytes.NewReader(body))
	if err != nil {
		return false
	}
	defer response.Body.Close()
	got, err := io.ReadAll(response.Body)
	return err == nil && bytes.Equal(got, body)
}

func requireGone(t *testing.T, service *ngroktest.Service) {
	t.Helper()
	require.Eventually(t, func() bool { sessions, online := service.State(); return sessions == 0 && !online }, timeout, poll)
}

func TestCarriesReconnectsAndCloses(t *testing.T) {
	t.Parallel()
	service := ngroktest.Start(t)
	tunnel, ended := echo(t, service)
	require.Equal(t, "https://"+ngroktest.Host, tunnel.URL())
	require.True(t, echoes(service, tunnel.URL(), bytes.Repeat([]byte("0123456789"), 200_000)))

	service.Drop()
	require.Eventually(t, func() bool { return echoes(service, tunnel.URL(), []byte("again")) }, timeout, poll)

	require.NoError(t, tunnel.Close())
	require.NoError(t, tunnel.Close())
	require.ErrorIs(t, <-ended, net.ErrClosed)
	requireGone(t, service)
}

func TestAFailedOpenLeavesNothing(t *testing.T) {
	t.Parallel()
	const brief = 500 * time.Millisecond
	for name, c := range map[string]struct {
		change func(*ngrok.Options)
		faults ngroktest.Faults
		class  errs.Class
		says   string
	}{
		"no token":     {change: func(o *ngrok.Options) { o.Token = " " }, class: errs.InvalidArgument, says: ngrok.TokenVariable},
		"bad token":    {change: func(o *ngrok.Options) { o.Token += "-typo" }, class: errs.Denied, says: "ERR_NGROK_107"},
		"URL is taken": {change: func(*ngrok.Options) {}, faults: ngroktest.Faults{RefuseBind: true}, class: errs.Unavailable, says: "ERR_NGROK_334"},
		"silent bind":  {change: func(o *ngrok.Options) { o.Timeout = brief }, faults: ngroktest.Faults{IgnoreBind: true}, class: errs.Unavailable, says: "no answer"},
		"wrong CA":     {change: func(o *ngrok.Options) { o.Timeout, o.CAFile = brief, "" }, class: errs.Unavailable, says: "no answer"},
		"no CA":        {change: func(o *ngrok.Options) { o.CAFile = os.DevNull }, class: errs.InvalidArgument, says: "connect_cas"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			service := ngroktest.Start(t)
			service.Set(c.faults)
			options := service.Options()
			options.Timeout = time.Hour
			c.change(&options)
			_, err := ngrok.Open(t.Context(), options)
			require.ErrorIs(t, err, c.class)
			require.ErrorContains(t, err, c.says)
			require.NotContains(t, err.Error(), ngroktest.Token)
			requireGone(t, service)
		})
	}
}

func TestTheServiceEndsIt(t *testing.T) {
	t.Parallel()
	service := ngroktest.Start(t)
	_, ended := echo(t, service)
	require.NoError(t, service.Stop("over the quota"))
	require.ErrorContains(t, <-ended, "over the quota")
	requireGone(t, service)
}

func TestARevokedTokenEndsIt(t *testing.T) {
	t.Parallel()
	service := ngroktest.Start(t)
	_, ended := echo(t, service)
	service.Set(ngroktest.Faults{Revoked: true})
	service.Drop()
	require.ErrorIs(t, <-ended, errs.Denied)
	requireGone(t, service)
}
