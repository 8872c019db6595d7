// Package testenv gives tests the real parts that they run on: programs, engines and the product's binary.
//
// A part that is missing is a visible skip, or a failure when CI=true, so that CI never passes by
// leaving a test out. With -short, the tests that call [Slow] or [NeedEnv] are skipped.
package testenv

import (
	"net"
	"os"
	"os/exec"
	"slices"
	"testing"
)

// Slow skips a test under -short. Call it in a test that needs a browser or another large program, and in
// one that takes more than about a second of processor time or several seconds of waiting.
func Slow(tb testing.TB) {
	tb.Helper()
	if testing.Short() {
		tb.Skip("this test is slow, and -short is set")
	}
}

// Missing ends a test that lacks something: it skips, or fails when CI=true.
func Missing(tb testing.TB, format string, args ...any) {
	tb.Helper()
	if os.Getenv("CI") == "true" {
		tb.Fatalf("CI must provide this: "+format, args...)
	} else {
		tb.Skipf(format, args...)
	}
}

// NeedProgram returns the path of a program on PATH.
func NeedProgram(tb testing.TB, name string) string {
	tb.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Missing(tb, "%s is not on PATH", name)
	}
	return path
}

// NeedEnv returns the variable through which a script in .ci names an engine, a database or a real client.
// It must not be empty. A test that needs one of those is [Slow].
func NeedEnv(tb testing.TB, name string) string {
	tb.Helper()
	Slow(tb)
	value := os.Getenv(name)
	if value == "" {
		Missing(tb, "%s is not set", name)
	}
	return value
}

// NeedRoot ends the test unless it runs as root.
func NeedRoot(tb testing.TB) {
	tb.Helper()
	if os.Geteuid() != 0 {
		Missing(tb, "this test needs root")
	}
}

// NeedNamespaces ends the test unless this user can make the namespaces of a native sandbox.
func NeedNamespaces(tb testing.TB) {
	tb.Helper()
	if err := probeNamespaces(); err != nil {
		Missing(tb, "this test needs Linux user namespaces: %v", err)
	}
}

// offlineVariable tells a test program that it is the copy which [GoOffline] started.
const offlineVariable = "SANDBOX_MCP_TEST_OFFLINE"

// NeedOffline ends the test unless [GoOffline] has left it no network but loopback.
func NeedOffline(tb testing.TB) {
	tb.Helper()
	NeedNamespaces(tb)
	interfaces, err := net.Interfaces()
	leadsOut := func(link net.Interface) bool { return link.Flags&net.FlagUp != 0 && link.Flags&net.FlagLoopback == 0 }
	if err != nil || os.Getenv(offlineVariable) == "" || slices.ContainsFunc(interfaces, leadsOut) {
		tb.Fatalf("this test may have no network but loopback, and has %v (%v); its TestMain must call GoOffline", interfaces, err)
	}
}
