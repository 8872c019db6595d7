package hosted_test

import (
	"crypto/rand"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/daytona"
	"sandbox-mcp/internal/sandbox/provider/hosted"
	"sandbox-mcp/internal/sandbox/provider/hosted/hostedtest"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/internal/sandbox/provider/sprites"
	"sandbox-mcp/internal/sandbox/provider/vercel"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/test/testenv"
)

func (f *fixture) setToken(token string) {
	for name, value := range f.Variables() {
		if value == hostedtest.Token {
			f.variables[name] = token
		}
	}
}

func containing(requests []string, texts ...string) (count int) {
	for _, request := range requests {
		if slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(request, text) }) {
			count++
		}
	}
	return count
}

func TestUploadsTheGuestOnce(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	for _, vendor := range vendors {
		t.Run(vendor.Provider, func(t *testing.T) {
			t.Parallel()
			f := standIn(t, vendor, "")
			p, spec := f.open(t), newSpec()
			providertest.Start(t, p, spec).Sh("echo kept > file")
			require.NoError(t, p.Stop(t.Context(), spec.ID))
			assert.Equal(t, "kept\n", providertest.Connect(t, p, spec).Sh("cat file"))
			assert.Equal(t, 1, containing(f.Requests(), "fs/write", "files/upload"))
			left, _ := f.Shell(spec.ID, "ls /tmp")
			assert.Empty(t, left)
		})
	}
}

func TestBadTokens(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		for token, message := range map[string]string{"": "no token", "CANARY one": "has a space", "CANARY": "refused the token"} {
			f.setToken(token)
			p := f.open(t)
			for _, err := range []error{p.Check(t.Context(), provider.Spec{}), p.Create(t.Context(), newSpec())} {
				require.ErrorIs(t, err, errs.Unavailable)
				require.ErrorContains(t, err, message)
				assert.Contains(t, err.Error(), "set "+strings.ToUpper(f.vendor.Provider)+"_")
				assert.NotContains(t, err.Error(), "CANARY", "the stand-in quotes a wrong token")
			}
			assert.Equal(t, token == "CANARY", len(f.Requests()) > 0)
		}
		assert.Empty(t, f.Machines())
	})
}

func TestBadSettings(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		for _, address := range []string{strings.Replace(f.URL, "https", "http", 1), strings.Replace(f.URL, "//", "//me:CANARY@", 1), "CANARY"} {
			options := f.options
			options.Address = address
			_, err := hosted.New(f.vendor, options)
			require.ErrorIs(t, err, errs.InvalidArgument)
			assert.NotContains(t, err.Error(), "CANARY")
		}
		var long strings.Builder
		for range 500 {
			long.WriteString(rand.Text())
		}
		for _, spoil := range []func(*provider.Spec){
			func(spec *provider.Spec) { spec.Mounts = []string{"/usr"} },
			func(spec *provider.Spec) { spec.Image = "debian\nRUN true" },
			func(spec *provider.Spec) { spec.Labels = map[string]string{"long": long.String()} },
		} {
			spec := newSpec()
			spoil(&spec)
			require.ErrorIs(t, f.open(t).Create(t.Context(), spec), errs.InvalidArgument)
		}
		f.options.Roots = x509.NewCertPool()
		require.ErrorContains(t, f.open(t).Check(t.Context(), provider.Spec{}), "certificate")
		assert.Empty(t, f.Requests())

		f.options.Roots.AddCert(f.Certificate())
		f.options.Address += "/typo"
		require.ErrorContains(t, f.open(t).Create(t.Context(), newSpec()), "check its address")
	})
}

func TestFailedCreateLeavesNothing(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		p := f.open(t)
		f.FailNext(map[string]string{"sprites": "/exec", "daytona": "/execute", "vercel": "/cmd"}[f.vendor.Provider], http.StatusGone)
		require.ErrorContains(t, p.Create(t.Context(), newSpec()), "410 Gone: not now")

		f.Requests()
		f.FailNext("POST", http.StatusBadGateway)
		require.ErrorIs(t, p.Create(t.Context(), newSpec()), errs.Unavailable)
		assert.Equal(t, 1, containing(f.Requests(), "POST"), "a request that may have made a machine is not repeated")

		if spec := newSpec(); f.vendor.RunsImage {
			spec.Image = hostedtest.MissingImage
			require.ErrorContains(t, p.Create(t.Context(), spec), "pull access denied")
		}
		assert.Empty(t, f.Machines())
	})
}

func TestRefusesAnOpenNetwork(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		p, spec := f.open(t), newSpec()
		providertest.Create(t, p, spec)
		f.OpenNetworks()
		f.Requests()
		_, err := p.Connect(t.Context(), spec)
		require.ErrorContains(t, err, "does not confirm that the network")
		require.ErrorContains(t, p.Create(t.Context(), newSpec()), "does not confirm that the network")
		assert.Zero(t, containing(f.Requests(), "/exec", "/cmd"))
		assert.Len(t, f.Machines(), 1, "the old one keeps its work")
	})
}

func TestPagesAndRateLimits(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		p := f.open(t)
		var made, listed []string
		f.FailNext("POST", http.StatusTooManyRequests)
		for range 3 {
			spec := newSpec()
			providertest.Create(t, p, spec)
			made = append(made, spec.ID)
		}
		f.Requests()
		f.FailNext("GET", http.StatusServiceUnavailable)
		all, err := p.List(t.Context())
		require.NoError(t, err)
		for _, environment := range all {
			listed = append(listed, environment.ID)
		}
		assert.ElementsMatch(t, made, listed)
		assert.Len(t, f.Requests(), 3, "one failure and two pages, and no use of a machine")
	})
}

func TestCommandsReachNothingOfTheMachine(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		spec := newSpec()
		box := providertest.Start(t, f.open(t), spec)
		box.Sh(`test ! -e "$HOME/` + hosted.Folder + `/guest"`)
		assert.NotContains(t, box.Sh("env; cat /proc/[0-9]*/cmdline; true"), hostedtest.Token)
		found, _ := f.Shell(spec.ID, `cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; grep -rI '' "$HOME"`)
		assert.NotContains(t, found, hostedtest.Token)
		if f.vendor.Provider == sprites.Vendor.Provider {
			return // It has no port.
		}
		listening := fmt.Sprintf(`grep -q ':%04X ' /proc/net/tcp*`, hosted.Port)
		_, exitCode := f.Shell(spec.ID, listening)
		assert.Zero(t, exitCode)
		assert.NotZero(t, box.Try(listening).ExitCode, "the port is in another network")
	})
}

func TestPublicPortNeedsASecret(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f, spec := standIn(t, vercel.Vendor, testenv.Binary(t)), newSpec()
	providertest.Start(t, f.open(t), spec)
	for _, secret := range []string{"", "guess", hostedtest.Token} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, f.PortURL(spec.ID, strconv.Itoa(hosted.Port)), nil)
		require.NoError(t, err)
		request.Header.Set("X-Sandbox-Mcp-Secret", secret)
		response, err := f.Client().Do(request)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		assert.Equal(t, http.StatusLocked, response.StatusCode)
	}
	unused, _ := f.Shell(spec.ID, `ls "$HOME/`+hosted.Folder+`/secrets"`)
	assert.Empty(t, unused, "a secret opens one stream")
}

func TestIdleSandboxStopsWhileConnected(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		f.options.RenewEvery, f.options.IdleAfter = 200*time.Millisecond, 2*time.Second
		p, spec := f.open(t), newSpec()
		box := providertest.Start(t, p, spec)
		box.Sh("echo kept > file")
		require.Eventually(t, func() bool { return poll.Closed(box.Done()) }, timeout, tick)
		require.EventuallyWithT(t, func(c *assert.CollectT) {
			all, err := p.List(t.Context())
			require.NoError(c, err)
			assert.False(c, all[0].Running)
		}, timeout, tick)
		f.awaitOff(t, spec.ID)
		assert.Equal(t, "kept\n", providertest.Connect(t, p, spec).Sh("cat file"))
	})
}

func TestRenewsABusyMachine(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f, spec := standIn(t, daytona.Vendor, testenv.Binary(t)), newSpec()
	f.options.RenewEvery = 200 * time.Millisecond
	box := providertest.Start(t, f.open(t), spec)
	for range 2 {
		f.Age(spec.ID, hosted.OffAfter*3/4)
		f.Requests()
		require.Eventually(t, func() bool { return containing(f.Requests(), "last-activity") > 0 }, timeout, tick)
	}
	box.Sh("true")
}

func TestLingersOnlyForItsIdleTimeout(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	for _, vendor := range []hosted.Vendor{daytona.Vendor, vercel.Vendor} {
		f, spec := standIn(t, vendor, testenv.Binary(t)), newSpec()
		spec.Linger, spec.IdleTimeout = true, 20*time.Minute
		require.NoError(t, providertest.Start(t, f.open(t), spec).Close())
		f.Age(spec.ID, 15*time.Minute)
		assert.True(t, f.Machines()[spec.ID], vendor.Provider)
		f.Age(spec.ID, 6*time.Minute)
		assert.False(t, f.Machines()[spec.ID], vendor.Provider)
	}
}

func TestSpriteThatNoLongerLingersMaySleep(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f, spec := standIn(t, sprites.Vendor, testenv.Binary(t)), newSpec()
	p := f.open(t)
	providertest.Create(t, p, spec)
	for _, spec.Linger = range []bool{true, false} {
		providertest.Connect(t, p, spec)
		_, exitCode := f.Shell(spec.ID, `test -e "$HOME/`+hosted.Folder+`/awake"`)
		assert.Equal(t, spec.Linger, exitCode == 0)
	}
}

func TestTimeLimitKeepsTheFiles(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f, spec := standIn(t, vercel.Vendor, testenv.Binary(t)), newSpec()
	spec.Linger = true
	p := f.open(t)
	box := providertest.Start(t, p, spec)
	box.Sh(`echo kept > file; echo too > "$HOME/file"`)
	f.Age(spec.ID, hostedtest.SessionLimit-4*time.Minute)
	box.Sh("true")
	f.Age(spec.ID, 4*time.Minute)
	_, err := wire.Info.Call(t.Context(), box.Session, wire.None{})
	require.ErrorIs(t, err, wire.ErrLost)
	assert.Equal(t, "kept\ntoo\n", providertest.Connect(t, p, spec).Sh(`cat file "$HOME/file"`))
}

func TestVercelOwner(t *testing.T) {
	t.Parallel()
	oidc := "head." + base64.RawURLEncoding.EncodeToString([]byte(`{"owner_id":"team","project_id":"project"}`)) + ".signature"
	for _, c := range []struct {
		variables map[string]string
		token     string // "" if it is unusable
	}{
		{map[string]string{"VERCEL_OIDC_TOKEN": oidc}, oidc},
		{map[string]string{"VERCEL_OIDC_TOKEN": oidc, "VERCEL_TOKEN": "own"}, oidc},
		{map[string]string{"VERCEL_OIDC_TOKEN": oidc, "VERCEL_TOKEN": "own", "VERCEL_TEAM_ID": "t", "VERCEL_PROJECT_ID": "p"}, "own"},
		{map[string]string{"VERCEL_OIDC_TOKEN": "damaged"}, ""},
		{map[string]string{"VERCEL_TOKEN": "own", "VERCEL_TEAM_ID": "t"}, ""},
	} {
		account := vercel.Vendor.Account(func(name string) string { return c.variables[name] })
		if c.token == "" {
			require.ErrorContains(t, account.Unusable, "VERCEL_PROJECT_ID")
		} else {
			require.NoError(t, account.Unusable)
			assert.Equal(t, c.token, account.Token)
		}
	}
}
