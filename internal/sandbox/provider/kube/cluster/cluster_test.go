package cluster

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"math/big"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/errs"
)

type seen struct {
	Authorization, As string
	Certificates      int
}

func echo(w http.ResponseWriter, r *http.Request) {
	s := seen{Authorization: r.Header.Get("Authorization"), As: r.Header.Get("Impersonate-User")}
	if r.TLS != nil {
		s.Certificates = len(r.TLS.PeerCertificates)
	}
	_ = json.NewEncoder(w).Encode(s)
}

// A fixture is a stand-in for an API server, and a folder for its kubeconfig.
type fixture struct {
	*httptest.Server
	t      *testing.T
	folder string
	ca     string
}

func newFixture(t *testing.T, handler http.HandlerFunc) fixture {
	f := fixture{Server: httptest.NewUnstartedServer(handler), t: t, folder: t.TempDir()}
	f.TLS = &tls.Config{ClientAuth: tls.RequestClientCert}
	f.StartTLS()
	t.Cleanup(f.Close)
	f.ca = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: f.Certificate().Raw}))
	f.write("ca.crt", f.ca)
	return f
}

func (f fixture) write(name, content string) string {
	path := filepath.Join(f.folder, name)
	require.NoError(f.t, os.WriteFile(path, []byte(content), 0o700))
	return path
}

func (f fixture) options(user string) Options {
	return Options{Files: []string{filepath.Join(f.folder, "absent"), f.write("config", fmt.Sprintf(`
current-context: main
contexts:
- {name: main, context: {cluster: main, user: me}}
- {name: inline, context: {cluster: inline}}
- {name: stranger, context: {cluster: main, user: nobody}}
- {name: nowhere, context: {cluster: absent}}
clusters:
- {name: main, cluster: {server: %[1]q, certificate-authority: ca.crt}}
- {name: inline, cluster: {server: %[1]q, certificate-authority-data: %[2]q}}
users:
- {name: me, user: %[3]s}
`, f.URL, base64.StdEncoding.EncodeToString([]byte(f.ca)), user))}}
}

func (f fixture) client(options Options) *Client {
	client, err := New(options)
	require.NoError(f.t, err)
	f.t.Cleanup(client.Close)
	return client
}

func (f fixture) ask(client *Client) (s seen) {
	require.NoError(f.t, client.Get(f.t.Context(), "/", &s))
	return s
}

func TestCredentials(t *testing.T) {
	f := newFixture(t, echo)
	der, err := x509.MarshalPKCS8PrivateKey(f.TLS.Certificates[0].PrivateKey)
	require.NoError(t, err)
	key := string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
	f.write("key", key)
	f.write("token", "from-file")
	f.write("answer", fmt.Sprintf(`{"status": {"clientCertificateData": %q, "clientKeyData": %q}}`, f.ca, key))
	for user, want := range map[string]seen{
		"{token: plain, as: other}":                     {Authorization: "Bearer plain", As: "other"},
		"{tokenFile: token}":                            {Authorization: "Bearer from-file"},
		"{client-certificate: ca.crt, client-key: key}": {Certificates: 1},
		fmt.Sprintf("{exec: {command: cat, args: [%q]}}", filepath.Join(f.folder, "answer")): {Certificates: 1},
	} {
		assert.Equal(t, want, f.ask(f.client(f.options(user))), user)
	}

	inPod := Options{Account: f.folder}
	inPod.Host, inPod.Port, _ = net.SplitHostPort(f.Listener.Addr().String())
	assert.Equal(t, "Bearer from-file", f.ask(f.client(inPod)).Authorization)

	plain := httptest.NewServer(http.HandlerFunc(echo))
	defer plain.Close()
	f.Server = plain
	assert.Zero(t, f.ask(f.client(f.options("{token: plain}"))), "credentials never travel in the clear")
}

func TestChoosingAContext(t *testing.T) {
	f := newFixture(t, echo)
	options := f.options("{token: mine}")
	for context, want := range map[string]string{"inline": "", f.URL + "/": "Bearer mine"} {
		options.Context = context
		assert.Equal(t, want, f.ask(f.client(options)).Authorization)
	}
	for context, says := range map[string]string{"https://other.invalid": `"inline" "main"`, "stranger": "nobody", "nowhere": "no server"} {
		options.Context = context
		_, err := New(options)
		require.ErrorContains(t, err, says)
	}
	for user, says := range map[string]string{"{auth-provider: {name: oidc}}": "exec plugin", "{client-key-data: '?'}": "damaged", "{token: CANARY": "not a kubeconfig"} {
		_, err := New(f.options(user))
		require.ErrorIs(t, err, errs.Unavailable)
		require.ErrorContains(t, err, says)
		assert.NotContains(t, err.Error(), "CANARY")
	}
	t.Setenv("KUBECONFIG", "")
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	_, err := New(FromEnvironment(f.folder, ""))
	require.ErrorContains(t, err, filepath.Join(f.folder, ".kube/config"))
}

func TestAPluginRunsOnlyWhenItsTokenIsSpent(t *testing.T) {
	f := newFixture(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/spent" {
			http.Error(w, `{"kind": "Status", "code": 401, "message": "Unauthorized"}`, http.StatusUnauthorized)
			return
		}
		echo(w, r)
	})
	f.write("plugin", `#!/bin/sh
case $KUBERNETES_EXEC_INFO in *'"server":"https'*) ;; *) exit 1 ;; esac
printf '{"status": {"token": "%s", "expirationTimestamp": "%s-01-01T00:00:00Z"}}' $$ "$YEAR"`)
	const user = "{exec: {command: ./plugin, provideClusterInfo: true, env: [{name: YEAR, value: '%d'}]}}"
	client := f.client(f.options(fmt.Sprintf(user, 2999)))
	first := f.ask(client)
	assert.Equal(t, first, f.ask(client))
	require.ErrorContains(t, client.Get(t.Context(), "/spent", nil), "log in again")
	assert.NotEqual(t, first, f.ask(client))

	client = f.client(f.options(fmt.Sprintf(user, 2000)))
	first = f.ask(client)
	assert.NotEqual(t, first, f.ask(client))

	require.ErrorContains(t, f.client(f.options("{exec: {command: ./absent, installHint: get it here}}")).Get(t.Context(), "/", nil), "get it here")
	require.ErrorContains(t, f.client(f.options("{exec: {command: 'true'}}")).Get(t.Context(), "/", nil), "printed no credential")
}

func TestARotatedCertificateGetsANewConnection(t *testing.T) {
	f := newFixture(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.TLS.PeerCertificates[0].SerialNumber)
	})
	key := f.TLS.Certificates[0].PrivateKey
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	client := f.client(f.options(fmt.Sprintf("{exec: {command: cat, args: [%q]}}", filepath.Join(f.folder, "answer"))))
	for serial := range int64(3) {
		template := &x509.Certificate{SerialNumber: big.NewInt(serial)}
		cert, err := x509.CreateCertificate(rand.Reader, template, template, f.Certificate().PublicKey, key)
		require.NoError(t, err)
		f.write("answer", fmt.Sprintf(`{"status": {"clientCertificateData": %q, "clientKeyData": %q, "expirationTimestamp": "2000-01-01T00:00:00Z"}}`,
			pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})))
		var shown int64
		require.NoError(t, client.Get(t.Context(), "/", &shown))
		assert.Equal(t, serial, shown)
	}
}

func TestAQuietStreamIsPingedAndASilentOneDropped(t *testing.T) {
	const answered = 2 * maxUnanswered
	pings := make(chan int, 1)
	f := newFixture(t, func(w http.ResponseWriter, r *http.Request) {
		conn, err := (&websocket.Upgrader{Subprotocols: []string{protocol}}).Upgrade(w, r, nil)
		if !assert.NoError(t, err) {
			return
		}
		defer conn.Close()
		count, pong := 0, conn.PingHandler()
		conn.SetPingHandler(func(data string) error {
			if count++; count > answered {
				return nil
			}
			return pong(data)
		})
		_, _, _ = conn.ReadMessage()
		pings <- count
	})
	client := f.client(f.options("{}"))
	client.pingEvery = 50 * time.Millisecond
	stream, err := client.Exec(t.Context(), "/pod", "c", "sh")
	require.NoError(t, err)
	defer stream.Close()
	_, err = io.ReadAll(stream)
	require.ErrorContains(t, err, "gone silent")
	assert.Greater(t, <-pings, answered)
}

func TestOverloadIsRetriedAndRedirectsAreNot(t *testing.T) {
	var requests atomic.Int32
	f := newFixture(t, func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1) < maxAttempts {
			w.Header().Set("Retry-After", "0")
			w.WriteHeader(http.StatusTooManyRequests)
			return
		}
		http.Redirect(w, r, "/elsewhere", http.StatusFound)
	})
	require.ErrorContains(t, f.client(f.options("{}")).Post(t.Context(), "/", seen{}, nil), "302")
	assert.EqualValues(t, maxAttempts, requests.Load())
}

func TestExec(t *testing.T) {
	f := newFixture(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer mine" {
			http.Error(w, `{"kind": "Status", "code": 403, "message": "User cannot get resource pods/exec"}`, http.StatusForbidden)
			return
		}
		conn, err := (&websocket.Upgrader{Subprotocols: []string{protocol}}).Upgrade(w, r, nil)
		if !assert.NoError(t, err) {
			return
		}
		defer conn.Close()
		for {
			_, message, err := conn.ReadMessage()
			if err != nil || message[0] == closeChannel {
				break
			}
			message[0] = stdoutChannel
			_ = conn.WriteMessage(websocket.BinaryMessage, message)
		}
		for _, message := range []string{"", "\x03", "\x02" + strings.Repeat("e", 2*maxErrorText), "\x03" + r.URL.Query().Get("command")} {
			_ = conn.WriteMessage(websocket.BinaryMessage, []byte(message))
		}
	})
	client, sent := f.client(f.options("{token: mine}")), strings.Repeat("x", maxMessage+1)
	for outcome, says := range map[string]string{`{"status": "Success"}`: "", `{"message": "exit code 7"}`: "exit code 7", "": "connection to the pod ended"} {
		stream, err := client.Exec(t.Context(), "/pod", "c", outcome)
		require.NoError(t, err)
		_, err = io.WriteString(stream, sent)
		require.NoError(t, err)
		require.NoError(t, stream.CloseWrite())
		received, err := io.ReadAll(stream)
		if assert.Equal(t, sent, string(received)); says == "" {
			require.NoError(t, err)
		} else {
			require.ErrorContains(t, err, says)
			assert.Less(t, len(err.Error()), maxErrorText+200)
		}
		_ = stream.Close()
	}
	_, err := f.client(f.options("{}")).Exec(t.Context(), "/pod", "c", "sh")
	assert.True(t, Refused(err, http.StatusForbidden))
	require.ErrorContains(t, err, "RBAC")
	assert.Equal(t, "User cannot get resource pods/exec", Cause(err).Error())
}
