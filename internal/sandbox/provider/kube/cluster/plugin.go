package cluster

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"
)

const (
	pluginTimeout = 30 * time.Second
	renewBefore   = 10 * time.Second
)

type pluginConfig struct {
	APIVersion string   `yaml:"apiVersion"`
	Command    string   `yaml:"command"`
	Args       []string `yaml:"args"`
	Env        []struct {
		Name  string `yaml:"name"`
		Value string `yaml:"value"`
	} `yaml:"env"`
	InstallHint string `yaml:"installHint"`
	WantsServer bool   `yaml:"provideClusterInfo"`
}

type pluginRequest struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Spec       struct {
		Interactive bool    `json:"interactive"`
		Cluster     *server `json:"cluster,omitempty"`
	} `json:"spec"`
}

type credential struct {
	Token   string    `json:"token"`
	Cert    string    `json:"clientCertificateData"`
	Key     string    `json:"clientKeyData"`
	Expires time.Time `json:"expirationTimestamp"`
}

// A plugin is a kubeconfig's program that prints credentials, as managed clusters use.
type plugin struct {
	config pluginConfig
	server server

	mu   sync.Mutex
	held *credential
}

func (p *plugin) credential(ctx context.Context) (*credential, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.held != nil && (p.held.Expires.IsZero() || time.Until(p.held.Expires) > renewBefore) {
		return p.held, nil
	}
	var err error
	p.held, err = p.run(ctx)
	return p.held, err
}

// run gives the program no input, since ours may be the MCP client's.
func (p *plugin) run(ctx context.Context) (*credential, error) {
	ctx, cancel := context.WithTimeout(ctx, pluginTimeout)
	defer cancel()
	request := pluginRequest{APIVersion: p.config.APIVersion, Kind: "ExecCredential"}
	if p.config.WantsServer {
		request.Spec.Cluster = &p.server
	}
	encoded, _ := json.Marshal(request) // It holds nothing that could fail.
	cmd := exec.CommandContext(ctx, p.config.Command, p.config.Args...)
	cmd.Env = append(os.Environ(), "KUBERNETES_EXEC_INFO="+string(encoded))
	for _, variable := range p.config.Env {
		cmd.Env = append(cmd.Env, variable.Name+"="+variable.Value)
	}
	var stderr bytes.Buffer
	cmd.Stderr, cmd.WaitDelay = &stderr, time.Second
	printed, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("the credential plugin %s failed: %w: %s", p.config.Command, err, strings.TrimSpace(stderr.String()+" "+p.config.InstallHint))
	}
	var answer struct {
		Status credential `json:"status"`
	}
	if json.Unmarshal(printed, &answer) != nil || answer.Status.Token == "" && answer.Status.Cert == "" {
		return nil, fmt.Errorf("the credential plugin %s printed no credential", p.config.Command)
	}
	return &answer.Status, nil
}

func (p *plugin) certificate() (*tls.Certificate, error) {
	c, err := p.credential(context.Background())
	if err != nil || c.Cert == "" {
		return nil, err
	}
	pair, err := tls.X509KeyPair([]byte(c.Cert), []byte(c.Key))
	return &pair, err
}

func (p *plugin) wrap(next http.RoundTripper) http.RoundTripper {
	return roundTripper(func(request *http.Request) (*http.Response, error) {
		c, err := p.credential(request.Context())
		if err != nil {
			return nil, err
		}
		if c.Token != "" {
			request = request.Clone(request.Context())
			request.Header.Set("Authorization", "Bearer "+c.Token)
		}
		response, err := next.RoundTrip(request)
		if err == nil && response.StatusCode == http.StatusUnauthorized {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.held = nil
		}
		return response, err
	})
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(request *http.Request) (*http.Response, error) { return f(request) }
