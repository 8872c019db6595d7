package hosted_test

import (
	"crypto/x509"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/daytona"
	"sandbox-mcp/internal/sandbox/provider/hosted"
	"sandbox-mcp/internal/sandbox/provider/hosted/hostedtest"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/internal/sandbox/provider/sprites"
	"sandbox-mcp/internal/sandbox/provider/vercel"
	"sandbox-mcp/test/testenv"
)

const (
	image   = "debian:bookworm"
	timeout = time.Minute
	tick    = 20 * time.Millisecond
)

var vendors = []hosted.Vendor{sprites.Vendor, daytona.Vendor, vercel.Vendor}

// A fixture is a stand-in, and the options that lead to it and nowhere else.
type fixture struct {
	*hostedtest.Server
	vendor    hosted.Vendor
	variables map[string]string
	options   hosted.Options
}

// standIn starts one whose machines have a guest already, unless that is "".
func standIn(t *testing.T, vendor hosted.Vendor, guest string) *fixture {
	testenv.NeedRoot(t)
	testenv.NeedNamespaces(t)
	testenv.NeedProgram(t, "ip")
	server, err := hostedtest.Start(hostedtest.Options{Provider: vendor.Provider, Guest: guest})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, server.Close()) })
	f := &fixture{Server: server, vendor: vendor, variables: server.Variables()}
	f.options = hosted.Options{
		Address: server.URL, Binary: testenv.Binary(t), Roots: x509.NewCertPool(), Arch: runtime.GOARCH,
		Getenv: func(name string) string { return f.variables[name] },
	}
	f.options.Roots.AddCert(server.Certificate())
	return f
}

// each runs a test against each vendor's stand-in.
func each(t *testing.T, test func(*testing.T, *fixture)) {
	testenv.Slow(t)
	t.Parallel()
	for _, vendor := range vendors {
		t.Run(vendor.Provider, func(t *testing.T) {
			t.Parallel()
			test(t, standIn(t, vendor, testenv.Binary(t)))
		})
	}
}

func (f *fixture) open(t *testing.T) provider.Provider {
	p, err := hosted.New(f.vendor, f.options)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p
}

// awaitOff lets time pass for a machine until it is off.
func (f *fixture) awaitOff(t *testing.T, id string) {
	require.Eventually(t, func() bool {
		f.Age(id, hosted.OffAfter)
		return !f.Machines()[id]
	}, timeout, tick)
}

func newSpec() provider.Spec {
	return provider.Spec{ID: providertest.NewID(), Image: image, Root: "/workspace"}
}

func TestConformance(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		providertest.Run(t, providertest.Subject{
			New: f.open, Properties: f.vendor.Kind().Properties, Image: image, NoNetwork: true,
			LeaveIdle: func(t *testing.T, brief, lingering string) {
				f.Age(lingering, 2*hosted.OffAfter)
				f.awaitOff(t, brief)
			},
		})
	})
}

// TestRealService runs only when it is asked for, since it needs an account and costs money.
func TestRealService(t *testing.T) {
	for _, vendor := range vendors {
		if os.Getenv("SANDBOX_MCP_TEST_HOSTED") != vendor.Provider {
			continue
		}
		f := &fixture{vendor: vendor, options: hosted.Options{Binary: testenv.Binary(t), Getenv: os.Getenv}}
		providertest.Run(t, providertest.Subject{
			New: f.open, Properties: vendor.Kind().Properties, Image: image, NoNetwork: true, Serial: true,
			LeaveIdle: func(*testing.T, string, string) { time.Sleep(hosted.OffAfter + 2*time.Minute) },
		})
		return
	}
	t.Skip("SANDBOX_MCP_TEST_HOSTED names no service")
}
