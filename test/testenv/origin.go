package testenv

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
)

// A new network namespace picks free ports below firstUnpicked.
const firstUnpicked, lastPort = 61000, 65535

// Origin serves HTTP on loopback until the test ends. Use it for a port that a policy forwards into a
// sandbox: the one that httptest picks may be taken there, by the proxy, the bridge or a client.
func Origin(tb testing.TB, handler http.Handler) *httptest.Server {
	tb.Helper()
	for port := firstUnpicked; ; port++ {
		listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)) //nolint:noctx // It does not wait.
		if err == nil {
			server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: handler}} //nolint:gosec // Its clients are the test's.
			server.Start()
			tb.Cleanup(server.Close)
			return server
		}
		if port == lastPort {
			tb.Fatalf("no port from %d up is free: %v", firstUnpicked, err)
		}
	}
}
