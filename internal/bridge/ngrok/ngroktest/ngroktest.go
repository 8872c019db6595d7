// Package ngroktest is a stand-in for the ngrok service, on loopback, against which the real SDK runs.
//
// It speaks as much of the agent protocol as one HTTPS endpoint needs. That protocol is known from the
// SDK alone, so a test that passes here has not shown that the real service agrees.
package ngroktest

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.ngrok.com/muxado/v2"

	"sandbox-mcp/internal/bridge/ngrok"
)

const (
	// Token is the only authtoken that the stand-in takes.
	Token = "made-up-authtoken"
	// Host is the public name, which the edge's test certificate covers. Only [Service.Client] leads
	// it to the stand-in.
	Host = "example.com"

	endpointID = "endpoint"
)

// The types of stream.
const (
	streamAuth   muxado.StreamType = 0
	streamBind   muxado.StreamType = 1
	streamUnbind muxado.StreamType = 2
	streamProxy  muxado.StreamType = 3
	streamStop   muxado.StreamType = 9
)

// Faults are the ways in which the service misbehaves.
type Faults struct {
	RefuseBind bool // the URL is taken
	IgnoreBind bool // no answer comes
	Revoked    bool // even Token is refused
}

// A Service ends with its test.
type Service struct {
	edge    *httptest.Server
	agents  net.Listener
	caFile  string
	workers sync.WaitGroup

	mu       sync.Mutex
	faults   Faults
	sessions map[muxado.TypedStreamSession]net.Conn
	bound    muxado.TypedStreamSession
}

// Start starts a service.
func Start(t testing.TB) *Service {
	s := &Service{caFile: filepath.Join(t.TempDir(), "ca.pem"), sessions: map[muxado.TypedStreamSession]net.Conn{}}
	proxy := &httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "http", r.In.Host },
		Transport: &http.Transport{DialContext: s.dialAgent, DisableKeepAlives: true}, FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
	}
	s.edge = httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex()
		proxy.ServeHTTP(w, r)
	}))
	require.NoError(t, os.WriteFile(s.caFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.edge.Certificate().Raw}), 0o600))
	var err error
	s.agents, err = tls.Listen("tcp", "127.0.0.1:0", &tls.Config{Certificates: s.edge.TLS.Certificates})
	require.NoError(t, err)
	s.workers.Go(s.accept)
	t.Cleanup(func() {
		_ = s.agents.Close()
		s.Drop()
		s.edge.Close()
		s.workers.Wait()
	})
	return s
}

// Options lead the SDK to this service, and let it dial nothing else.
func (s *Service) Options() ngrok.Options {
	return ngrok.Options{Token: Token, Address: s.agents.Addr().String(), CAFile: s.caFile}
}

// Setting is the same as a key of the configuration's bridge.
func (s *Service) Setting() string {
	return fmt.Sprintf("ngrok: {connect_url: %q, connect_cas: %q}", s.agents.Addr(), s.caFile)
}

// Client is a caller on the internet: it reaches the public URL, and nothing else.
func (s *Service) Client() *http.Client {
	pool := x509.NewCertPool()
	pool.AddCert(s.edge.Certificate())
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		if address != Host+":443" {
			return nil, fmt.Errorf("a test may not dial %s", address)
		}
		return new(net.Dialer).DialContext(ctx, network, s.edge.Listener.Addr().String())
	}
	return &http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: pool}}}
}

// Set changes how later requests are answered.
func (s *Service) Set(faults Faults) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.faults = faults
}

// State returns how many agents are connected, and whether the endpoint is online.
func (s *Service) State() (sessions int, online bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.sessions), s.bound != nil
}

// Drop breaks every agent's connection, as a network would.
func (s *Service) Drop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.bound = nil
	for _, conn := range s.sessions {
		_ = conn.Close()
	}
}

// Stop ends the endpoint from the service's side.
func (s *Service) Stop(message string) error {
	stream, err := s.open(streamStop)
	if err != nil {
		return err
	}
	defer stream.Close()
	return json.NewEncoder(stream).Encode(map[string]string{"Id": endpointID, "Message": message, "ErrorCode": "ERR_NGROK_727"})
}

func (s *Service) open(kind muxado.StreamType) (net.Conn, error) {
	s.mu.Lock()
	bound := s.bound
	s.mu.Unlock()
	if bound == nil {
		return nil, errors.New("the endpoint is offline")
	}
	return bound.OpenTypedStream(kind)
}

func (s *Service) dialAgent(context.Context, string, string) (net.Conn, error) {
	stream, err := s.open(streamProxy)
	if err != nil {
		return nil, err
	}
	header := `{"Id":"` + endpointID + `","ClientAddr":"192.0.2.1:4000","Proto":"https","EdgeType":"3"}`
	_, err = stream.Write(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...))
	return stream, err
}

func (s *Service) accept() {
	for {
		conn, err := s.agents.Accept()
		if err != nil {
			return
		}
		session := muxado.NewTypedStreamSession(muxado.Server(conn, nil))
		s.mu.Lock()
		s.sessions[session] = conn
		s.mu.Unlock()
		s.workers.Go(func() { s.serve(session) })
	}
}

func (s *Service) serve(session muxado.TypedStreamSession) {
	for {
		stream, err := session.AcceptTypedStream()
		if err != nil {
			break
		}
		s.workers.Go(func() { s.answer(session, stream) })
	}
	_ = session.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.sessions, session)
	if s.bound == session {
		s.bound = nil
	}
}

// A message has the fields of every request and reply that matter here.
type message struct {
	ID      string          `json:"Id,omitempty"`
	Version json.RawMessage `json:",omitempty"`
	URL     string          `json:",omitempty"`
	Proto   string          `json:",omitempty"`
	Opts    json.RawMessage `json:",omitempty"`
	Error   string          `json:",omitempty"`
	Extra   struct {
		Authtoken string `json:",omitempty"`
	}
}

func (s *Service) answer(session muxado.TypedStreamSession, stream muxado.TypedStream) {
	defer stream.Close()
	if stream.StreamType() > streamStop { // the heartbeat
		_, _ = io.Copy(stream, stream)
		return
	}
	var request message
	if json.NewDecoder(stream).Decode(&request) != nil {
		return
	}
	if reply := s.reply(session, stream.StreamType(), request); reply != nil {
		_ = json.NewEncoder(stream).Encode(reply)
	}
	_, _ = io.Copy(io.Discard, stream)
}

func (s *Service) reply(session muxado.TypedStreamSession, kind muxado.StreamType, request message) *message {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case kind == streamAuth && (request.Extra.Authtoken != Token || s.faults.Revoked):
		return &message{Error: "No account has the authtoken " + request.Extra.Authtoken + ".\r\n\r\nERR_NGROK_107\r\n"}
	case kind == streamAuth:
		return &message{Version: json.RawMessage(`"3"`)}
	case kind == streamBind && s.faults.IgnoreBind:
		return nil
	case kind == streamBind && s.faults.RefuseBind:
		return &message{Error: "Another agent of " + Token + " has this URL.\r\n\r\nERR_NGROK_334\r\n"}
	case kind == streamBind:
		s.bound = session
		return &message{ID: endpointID, URL: "https://" + Host, Proto: request.Proto, Opts: request.Opts}
	case kind == streamUnbind && s.bound == session:
		s.bound = nil
	}
	return &message{}
}
