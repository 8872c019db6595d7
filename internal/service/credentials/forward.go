package credentials

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"strings"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/service/egress"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/maskhttp"
)

const (
	handshakeTimeout = 30 * time.Second
	maxHeaderBytes   = 1 << 20
)

// A tunnel serves one connection of a client.
type tunnel struct {
	*Sandbox
	host        string
	port        int
	certificate *tls.Certificate
	transport   *http.Transport
}

// Intercept is [egress.Options.Intercept].
func (s *Sandbox) Intercept(ctx context.Context, host string, port int, dial egress.Dial) (egress.Interception, error) {
	_, at, found, err := s.siteAt(host, port)
	if !found {
		return nil, err
	}
	roots, err := rootsWith(at.CAFile)
	if err != nil {
		return nil, err
	}
	ca, err := s.authority(ctx, s.Tenant, host)
	if err != nil {
		return nil, err
	}
	certificate, err := ca.issue(host)
	if err != nil {
		return nil, fmt.Errorf("make a certificate for %s: %w", host, err)
	}
	return &tunnel{Sandbox: s, host: host, port: port, certificate: certificate, transport: &http.Transport{
		DialContext:            func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
		TLSClientConfig:        &tls.Config{RootCAs: roots},
		TLSHandshakeTimeout:    handshakeTimeout,
		MaxResponseHeaderBytes: maxHeaderBytes,
	}}, nil
}

// rootsWith returns the host's roots and those in a file. Without a file it returns nil, which stands for the host's.
func rootsWith(file string) (*x509.CertPool, error) {
	if file == "" {
		return nil, nil
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, err
	}
	content, err := os.ReadFile(file)
	if err != nil || !roots.AppendCertsFromPEM(content) {
		return nil, errs.Unavailable.Errorf("its ca_file cannot be read, or holds no certificate in PEM; the user must check credentials in the configuration")
	}
	return roots, nil
}

func (t *tunnel) Certificate() *tls.Certificate { return t.certificate }

func (t *tunnel) Close() { t.transport.CloseIdleConnections() }

func (t *tunnel) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	err := t.serve(w, r)
	if err == nil {
		return
	}
	status := http.StatusBadGateway
	if class := errs.ClassOf(err); class == errs.Denied || class == errs.ApprovalRequired {
		status = http.StatusForbidden
	}
	w.Header().Set("Connection", "close") // The next connection follows the configuration as it is then.
	http.Error(w, "sandbox-mcp: "+err.Error(), status)
}

// serve has written nothing if it fails.
func (t *tunnel) serve(w http.ResponseWriter, incoming *http.Request) error {
	loaded, at, found, err := t.siteAt(t.host, t.port)
	if err != nil || !found {
		return errs.Unavailable.Errorf("the configuration no longer has a credential for %s; try again", t.host)
	}
	r, err := readRequest(incoming)
	if err != nil {
		return fmt.Errorf("read the request: %w", err)
	}
	return t.Use(r.Context(), loaded, r.RemoteAddr, at.action(r), func() error {
		return (&exchange{tunnel: t, loaded: loaded, site: at, request: r}).forward(w)
	})
}

// An exchange is an allowed request on its way to the server, and its answer.
type exchange struct {
	tunnel  *tunnel
	loaded  *config.Loaded
	site    site
	request *request
	masker  *mask.Masker // hides each form in which a value was sent
}

func (e *exchange) forward(w http.ResponseWriter) (failure error) {
	// An answer may start before the request has ended. Where this fails, that is so already.
	_ = http.NewResponseController(w).EnableFullDuplex()
	w.Header()["Content-Type"] = nil // or the server would guess one that the origin did not send
	proxy := httputil.ReverseProxy{
		Transport: e, FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.Scheme, p.Out.URL.Host, p.Out.URL.User = "https", e.site.address, nil
			p.Out.URL.RawQuery, p.Out.Host, p.Out.Trailer = p.In.URL.RawQuery, strings.TrimSuffix(e.site.address, ":443"), nil
			p.Out.Header.Del("Expect")
			maskhttp.Request(p.Out.Header)
		},
		ModifyResponse: func(response *http.Response) error { return maskhttp.Response(response, e.masker) },
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			remedy := ""
			if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
				remedy = "; the secret was not sent. If a private authority signs for this server, the user can name it in the credential's ca_file"
			}
			failure = errs.Unavailable.Errorf("%s%s", e.masker.Mask(err.Error()), remedy)
		},
	}
	proxy.ServeHTTP(maskhttp.Writer(w), e.request.Request)
	return failure
}

// RoundTrip sends the request with the value. After a 401 it gets the value anew, and tries once more if it can.
func (e *exchange) RoundTrip(out *http.Request) (*http.Response, error) {
	value, err := e.tunnel.value(e.loaded, e.site.Credential, "")
	if err != nil {
		return nil, err
	}
	response, err := e.send(out, value)
	if err != nil || response.StatusCode != http.StatusUnauthorized {
		return response, err
	}
	if fresh, err := e.tunnel.value(e.loaded, e.site.Credential, value); err == nil && fresh != value && e.request.whole {
		response.Body.Close()
		return e.send(out, fresh)
	}
	return response, nil
}

// send replaces the client's own credential, so that a sandbox cannot act under another account either.
func (e *exchange) send(out *http.Request, value string) (*http.Response, error) {
	at := e.site
	user := at.User
	// A client that logs in with the placeholder as its password keeps its user name.
	if name, password, _ := e.request.BasicAuth(); user == "" && password == Placeholder && strings.EqualFold(at.Header, "Authorization") {
		user = name
	}
	if user == "" && at.servesGit(out.URL.Path) {
		user = "x-access-token"
	}
	scheme, sent := at.Scheme, value
	if user != "" {
		scheme, sent = "Basic", base64.StdEncoding.EncodeToString([]byte(user+":"+value))
	}
	e.masker = e.masker.With(spellings(value, sent)...)
	if !strings.EqualFold(scheme, config.SchemeNone) {
		sent = scheme + " " + sent
	}
	out = out.Clone(out.Context())
	out.Header.Del("Authorization")
	out.Header.Set(at.Header, sent)
	out.Body = e.request.body()
	if e.request.whole { // The transport can then repeat it, if the server has closed an idle connection.
		out.GetBody = func() (io.ReadCloser, error) { return e.request.body(), nil }
	}
	return e.tunnel.transport.RoundTrip(out)
}

// spellings returns the forms in which a server may send a value back: as it was sent, within any base64, as that of
// Basic authentication under another name, and each of those with the escaped slashes of some JSON.
func spellings(value, sent string) []string {
	const minEncoded = 12 // A shorter piece of base64 would turn up in other data.
	forms := []string{value, sent}
	for lead := range 3 {
		// Only whole groups of three bytes are encoded the same whatever stands around them.
		rest := value[min(lead, len(value)):]
		if encoded := base64.StdEncoding.EncodeToString([]byte(rest[:len(rest)/3*3])); len(encoded) >= minEncoded {
			forms = append(forms, encoded)
		}
	}
	for _, form := range forms {
		forms = append(forms, strings.ReplaceAll(form, "/", `\/`))
	}
	return forms
}
