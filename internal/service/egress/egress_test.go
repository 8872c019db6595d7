package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/net/http/httpproxy"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A world stands in for DNS and the gate, and records what they were asked.
type world struct {
	*Proxy
	t testing.TB

	mu       sync.Mutex
	rules    policy.Rules
	names    map[string][]string
	approved string
	looked   []string
	judged   []string
}

// newWorld allows these hosts, and asks about other public ones.
func newWorld(t testing.TB, allow ...string) *world {
	w := &world{t: t, rules: policy.Rules{Hosts: policy.Lists{Allow: allow}}, names: map[string][]string{}}
	w.Proxy = New(Options{Policy: w.policy, Judge: w.decide, Resolver: w, StateDir: t.TempDir(), Upstream: &httpproxy.Config{}})
	return w
}

func (w *world) through(address, except string) *world {
	w.upstream = newUpstream(&httpproxy.Config{HTTPProxy: address, HTTPSProxy: address, NoProxy: except})
	return w
}

func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

func (w *world) policy(context.Context) (p *policy.Policy, err error) {
	w.locked(func() { p, err = policy.New(policy.Spec{Rules: w.rules}) })
	return p, err
}

func (w *world) decide(_ context.Context, r Request) error {
	w.locked(func() { w.judged = append(w.judged, fmt.Sprint(r.Verdict.Decision, " ", r.Subject())) })
	switch {
	case r.Verdict.Decision == policy.Deny:
		return errs.Denied.Errorf("%s", r.Verdict.Deciding()[0].Reason)
	case r.Verdict.Decision == policy.Ask && r.Subject() != w.approved:
		return errs.ApprovalRequired.Errorf("run approve")
	}
	return nil
}

func (w *world) LookupNetIP(_ context.Context, _, host string) (addresses []netip.Addr, err error) {
	w.locked(func() {
		w.looked = append(w.looked, host)
		for _, address := range w.names[host] {
			addresses = append(addresses, netip.MustParseAddr(address))
		}
	})
	if addresses == nil {
		err = errors.New("no such host")
	}
	return addresses, err
}

// ask makes the decision on a host and port, and dials nothing.
func (w *world) ask(hostPort string) (route, error) {
	to, err := targetOf(&url.URL{Host: hostPort})
	if err != nil {
		return route{}, err
	}
	return w.admit(w.t.Context(), "https", to)
}

func (w *world) refuses(hostPort string, class errs.Class) {
	w.t.Helper()
	_, err := w.ask(hostPort)
	require.ErrorIs(w.t, err, class, hostPort)
}

func (w *world) admits(hostPort string) route {
	w.t.Helper()
	way, err := w.ask(hostPort)
	require.NoError(w.t, err, hostPort)
	return way
}

func TestANameIsResolvedOnlyOnceItMayPass(t *testing.T) {
	w := newWorld(t, "good.test", "gone.test")
	w.rules.Hosts.Deny = []string{"*.bad.test"}
	w.names = map[string][]string{"good.test": {"192.0.2.1"}, "other.test": {"192.0.2.2"}}
	w.refuses("secret.BAD.test.:443", errs.Denied)
	w.refuses("other.test:443", errs.ApprovalRequired)
	assert.Empty(t, w.looked)

	w.approved = "other.test:443"
	w.admits("other.test:443")
	w.admits("good.test:80")
	w.refuses("gone.test:80", errs.Unavailable)
	assert.Equal(t, []string{
		"deny secret.bad.test:443", "ask other.test:443", "ask other.test:443", "allow good.test:80", "allow gone.test:80",
	}, w.judged)
}

func TestPrivateAddressesNeedARuleThatNamesThem(t *testing.T) {
	w := newWorld(t, "*")
	w.rules.Default = policy.Allow
	for _, address := range []string{
		"127.0.0.1", "127.9.9.9", "::1", "0.0.0.0", "::", "10.1.2.3", "192.168.0.1", "100.64.0.1", "169.254.1.1", "fe80::1", "fd00::1",
		"::ffff:127.0.0.1", "64:ff9b::7f00:1", "2002:a00:1::", "224.0.0.1",
	} {
		w.names["name.test"] = []string{address}
		w.refuses("name.test:80", errs.Denied)
		w.refuses(net.JoinHostPort(address, "80"), errs.Denied)
	}
	for _, host := range []string{"localhost", "a.LOCALHOST.", "2130706433", "127.1", "0177.0.0.1", "0x7f.1", "0X7F000001", "0", "１２７.０.０.１", "127.0.0.1."} {
		w.refuses(host+":80", errs.Denied)
	}
	for _, hostPort := range []string{"a", "a:0", "a:65536", ":80", "a..b:80", "a*:80", "1.2.3.4.5:80", "256.0.0.1:80", "08.0.0.1:80", "a.1:80", "[fe80::1%lo]:80"} {
		w.refuses(hostPort, errs.InvalidArgument)
	}
}

func TestAnApprovedNameDoesNotOpenAPrivateAddress(t *testing.T) {
	w := newWorld(t)
	w.approved, w.names["name.test"] = "name.test:80", []string{"127.0.0.1"}
	w.refuses("name.test:80", errs.Denied)
	assert.Equal(t, []string{"ask name.test:80", "deny name.test:80"}, w.judged)

	w.options.Judge = func(context.Context, Request) error { return nil }
	w.refuses("name.test:80", errs.Denied)
}

func TestOnlyTheAllowedAddressesAreDialled(t *testing.T) {
	w := newWorld(t, "name.test", "127.0.0.1:5432")
	w.names["name.test"] = []string{"10.0.0.1", "::ffff:192.0.2.1", "::1", "192.0.2.2"}
	assert.Equal(t, "[192.0.2.1 192.0.2.2]", fmt.Sprint(w.admits("name.test:80").addresses))
	assert.Equal(t, "[127.0.0.1]", fmt.Sprint(w.admits("localhost:5432").addresses))
	w.through("http://upstream.test", "").refuses("name.test:80", errs.Denied)
}

func TestUpstreamChoice(t *testing.T) {
	w := newWorld(t, "*.test", "localhost").through("upstream.test:3128", ".near.test")
	w.names["a.near.test"] = []string{"192.0.2.1"}
	assert.Equal(t, "upstream.test:3128", w.admits("unknown.test:443").via.Host)
	assert.Nil(t, w.admits("a.near.test:443").via)
	assert.Nil(t, w.admits("a.localhost:443").via)
	w.through("ftp://upstream.test", "").refuses("unknown.test:443", errs.Unavailable)

	for _, name := range []string{"HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy", "all_proxy"} {
		t.Setenv(name, "")
	}
	t.Setenv("ALL_PROXY", "socks5://all.test:1080")
	w.upstream = newUpstream(nil)
	assert.Equal(t, "all.test:1080", w.admits("unknown.test:443").via.Host)
}

func TestOurOwnListenersAreRefused(t *testing.T) {
	w := newWorld(t, "127.0.0.0/8", "*")
	listener, err := Listen(w.options.StateDir, "127.0.0.1:0")
	require.NoError(t, err)
	port := fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
	w.names["name.test"] = []string{"127.0.0.1"}
	hosts := []string{"127.0.0.1", "127.0.0.2", "localhost", "0.0.0.0", "::ffff:127.0.0.1", "name.test"}
	interfaces, err := net.InterfaceAddrs()
	require.NoError(t, err)
	for _, own := range interfaces {
		hosts = append(hosts, own.(*net.IPNet).IP.String())
	}
	for _, host := range hosts {
		_, err := w.ask(net.JoinHostPort(host, port))
		require.ErrorContains(t, err, "sandbox-mcp itself", host)
	}
	w.admits("203.0.113.77:" + port)
	require.NoError(t, listener.Close())
	w.admits("127.0.0.1:" + port)

	leftover := filepath.Join(w.options.StateDir, listenersFolder, port+"-1")
	require.NoError(t, os.WriteFile(leftover, nil, 0o600))
	w.admits("127.0.0.1:" + port)
	assert.NoFileExists(t, leftover)

	w.options.StateDir = os.DevNull
	w.refuses("127.0.0.1:"+port, errs.Denied)
	_, err = Listen(os.DevNull, "127.0.0.1:0")
	require.ErrorIs(t, err, errs.Unavailable)
}

func TestEnv(t *testing.T) {
	env := Env(3128, map[string]string{"no_proxy": "db", "JAVA_TOOL_OPTIONS": "-Xmx1g"})
	for _, name := range []string{"HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy"} {
		assert.Equal(t, "http://127.0.0.1:3128", env[name])
	}
	assert.Regexp(t, "^localhost,.*127.0.0.1.*,db$", env["NO_PROXY"])
	assert.Regexp(t, "-Dhttps.proxyPort=3128 .* -Xmx1g$", env["JAVA_TOOL_OPTIONS"])
}
