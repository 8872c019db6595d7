package team

import (
	"crypto/tls"
	"log/slog"
	"net"
	"os"
	"sync"

	"sandbox-mcp/internal/support/errs"
)

// tlsConfig returns what puts TLS on a listener, if the options ask for it.
func (s *Server) tlsConfig() (func(net.Listener) net.Listener, error) {
	if s.options.TLSCert == "" {
		return func(plain net.Listener) net.Listener { return plain }, nil
	}
	c := &certificate{files: [2]string{s.options.TLSCert, s.options.TLSKey}, log: s.log}
	if _, err := c.current(nil); err != nil {
		return nil, errs.InvalidArgument.Errorf("read --tls-cert and --tls-key: %w; both must be PEM, and belong together", err)
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, NextProtos: []string{"http/1.1"}, GetCertificate: c.current}
	return func(plain net.Listener) net.Listener { return tls.NewListener(plain, config) }, nil
}

// A certificate follows its files, so that a renewal needs no restart.
type certificate struct {
	files [2]string
	log   *slog.Logger

	mu     sync.Mutex
	stamps [2]stamp
	loaded *tls.Certificate
}

type stamp struct{ size, modified int64 }

func (c *certificate) current(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var stamps [2]stamp
	for i, file := range c.files {
		if info, err := os.Stat(file); err == nil {
			stamps[i] = stamp{info.Size(), info.ModTime().UnixNano()}
		}
	}
	if c.loaded != nil && stamps == c.stamps {
		return c.loaded, nil
	}
	c.stamps = stamps
	switch pair, err := tls.LoadX509KeyPair(c.files[0], c.files[1]); {
	case err == nil:
		c.loaded = &pair
	case c.loaded == nil:
		return nil, err
	default:
		c.log.Warn("the changed certificate cannot be used, so the last one stays", "error", err)
	}
	return c.loaded, nil
}
