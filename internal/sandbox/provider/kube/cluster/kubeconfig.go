package cluster

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"go.yaml.in/yaml/v3"
	"k8s.io/client-go/transport"
)

// ServiceAccount is where a pod finds its credentials.
const ServiceAccount = "/var/run/secrets/kubernetes.io/serviceaccount"

// Options say which cluster to use.
type Options struct {
	Files   []string // kubeconfig files; the first to define a name wins, and a missing one is skipped
	Context string   // a context's name or its server's URL; empty is the current one

	// Host and Port are the API server as a pod sees it, and Account the folder of the pod's
	// credentials. They apply when no context is named or current.
	Host, Port, Account string
}

// FromEnvironment returns the options that kubectl would follow.
func FromEnvironment(home, context string) Options {
	return Options{
		Files: filepath.SplitList(cmp.Or(os.Getenv("KUBECONFIG"), filepath.Join(home, ".kube", "config"))), Context: context,
		Host: os.Getenv("KUBERNETES_SERVICE_HOST"), Port: os.Getenv("KUBERNETES_SERVICE_PORT"), Account: ServiceAccount,
	}
}

type kubeconfig struct {
	Current  string `yaml:"current-context"`
	Clusters []struct {
		Name    string `yaml:"name"`
		Cluster server `yaml:"cluster"`
	} `yaml:"clusters"`
	Users []struct {
		Name string `yaml:"name"`
		User user   `yaml:"user"`
	} `yaml:"users"`
	Contexts []struct {
		Name    string      `yaml:"name"`
		Context kubeContext `yaml:"context"`
	} `yaml:"contexts"`
}

type kubeContext struct {
	Cluster string `yaml:"cluster"`
	User    string `yaml:"user"`
}

// A server has this form both in a kubeconfig and for a credential plugin.
type server struct {
	URL      string `json:"server" yaml:"server"`
	Name     string `json:"tls-server-name,omitempty" yaml:"tls-server-name"`
	Insecure bool   `json:"insecure-skip-tls-verify,omitempty" yaml:"insecure-skip-tls-verify"`
	CAFile   string `json:"certificate-authority,omitempty" yaml:"certificate-authority"`
	CAData   string `json:"certificate-authority-data,omitempty" yaml:"certificate-authority-data"`
	Proxy    string `json:"proxy-url,omitempty" yaml:"proxy-url"`
}

type user struct {
	CertFile  string              `yaml:"client-certificate"`
	CertData  string              `yaml:"client-certificate-data"`
	KeyFile   string              `yaml:"client-key"`
	KeyData   string              `yaml:"client-key-data"`
	Token     string              `yaml:"token"`
	TokenFile string              `yaml:"tokenFile"`
	Username  string              `yaml:"username"`
	Password  string              `yaml:"password"`
	As        string              `yaml:"as"`
	AsUID     string              `yaml:"as-uid"`
	AsGroups  []string            `yaml:"as-groups"`
	AsExtra   map[string][]string `yaml:"as-user-extra"`
	Exec      *pluginConfig       `yaml:"exec"`
	Provider  struct {
		Name string `yaml:"name"`
	} `yaml:"auth-provider"`
}

// merged is the content of several kubeconfig files, with absolute paths.
type merged struct {
	current  string
	servers  map[string]server
	users    map[string]user
	contexts map[string]kubeContext
}

func (m *merged) add(path string) error {
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	var file kubeconfig
	if yaml.Unmarshal(content, &file) != nil { // The parser's error would quote the file, with its keys.
		return fmt.Errorf("%s is not a kubeconfig; `kubectl config view` says what is wrong", path)
	}
	if path, err = filepath.Abs(path); err != nil {
		return err
	}
	anchor := func(names ...*string) {
		for _, name := range names {
			if *name != "" && !filepath.IsAbs(*name) {
				*name = filepath.Join(filepath.Dir(path), *name)
			}
		}
	}
	m.current = cmp.Or(m.current, file.Current)
	for _, c := range file.Clusters {
		anchor(&c.Cluster.CAFile)
		keepFirst(m.servers, c.Name, c.Cluster)
	}
	for _, u := range file.Users {
		anchor(&u.User.CertFile, &u.User.KeyFile, &u.User.TokenFile)
		if u.User.Exec != nil && strings.Contains(u.User.Exec.Command, "/") {
			anchor(&u.User.Exec.Command)
		}
		keepFirst(m.users, u.Name, u.User)
	}
	for _, c := range file.Contexts {
		keepFirst(m.contexts, c.Name, c.Context)
	}
	return nil
}

func keepFirst[T any](all map[string]T, name string, value T) {
	if _, taken := all[name]; !taken {
		all[name] = value
	}
}

// find takes a URL only if a context has it, so that credentials never go to another server.
func (m *merged) find(wanted string) (kubeContext, error) {
	if context, ok := m.contexts[wanted]; ok {
		return context, nil
	}
	names := slices.Sorted(maps.Keys(m.contexts))
	for _, name := range append([]string{m.current}, names...) {
		if context, ok := m.contexts[name]; ok && strings.TrimSuffix(m.servers[context.Cluster].URL, "/") == strings.TrimSuffix(wanted, "/") {
			return context, nil
		}
	}
	return kubeContext{}, fmt.Errorf("the kubeconfig has no context for %q; set kubernetes.context, or the pool's address, to one of %q", wanted, names)
}

func (o Options) choose() (server, user, error) {
	all := merged{servers: map[string]server{}, users: map[string]user{}, contexts: map[string]kubeContext{}}
	for _, path := range o.Files {
		if err := all.add(path); err != nil {
			return server{}, user{}, err
		}
	}
	wanted := cmp.Or(o.Context, all.current)
	switch {
	case wanted == "" && o.Host != "":
		return server{URL: "https://" + net.JoinHostPort(o.Host, o.Port), CAFile: filepath.Join(o.Account, "ca.crt")},
			user{TokenFile: filepath.Join(o.Account, "token")}, nil
	case wanted == "":
		return server{}, user{}, fmt.Errorf("there is no current context in %s; set KUBECONFIG or kubernetes.context", strings.Join(o.Files, " or "))
	}
	context, err := all.find(wanted)
	if _, known := all.users[context.User]; err == nil && !known && context.User != "" {
		err = fmt.Errorf("the context %q names the user %q, whom the kubeconfig lacks", wanted, context.User)
	}
	return all.servers[context.Cluster], all.users[context.User], err
}

// transportFor translates a context for client-go. Rotated is called when a plugin gives another certificate.
func transportFor(s server, u user, rotated func()) (*transport.Config, error) {
	if u.Provider.Name != "" {
		return nil, fmt.Errorf("the kubeconfig uses the auth-provider %q, which is not supported; use its exec plugin", u.Provider.Name)
	}
	ca, errCA := base64.StdEncoding.DecodeString(s.CAData)
	cert, errCert := base64.StdEncoding.DecodeString(u.CertData)
	key, errKey := base64.StdEncoding.DecodeString(u.KeyData)
	if err := cmp.Or(errCA, errCert, errKey); err != nil {
		return nil, fmt.Errorf("a certificate or key in the kubeconfig is damaged: %w", err)
	}
	config := &transport.Config{
		UserAgent: "sandbox-mcp", Proxy: http.ProxyFromEnvironment,
		TLS: transport.TLSConfig{ServerName: s.Name, Insecure: s.Insecure, CAFile: s.CAFile, CAData: ca},
	}
	if s.Proxy != "" {
		proxy, err := url.Parse(s.Proxy)
		if err != nil {
			return nil, errors.New("the kubeconfig's proxy-url is not a URL")
		}
		config.Proxy = http.ProxyURL(proxy)
	}
	if !strings.HasPrefix(s.URL, "https://") {
		return config, nil // As with kubectl, credentials never travel in the clear.
	}
	config.TLS.CertFile, config.TLS.CertData, config.TLS.KeyFile, config.TLS.KeyData = u.CertFile, cert, u.KeyFile, key
	config.BearerToken, config.BearerTokenFile, config.Username, config.Password = u.Token, u.TokenFile, u.Username, u.Password
	config.Impersonate = transport.ImpersonationConfig{UserName: u.As, UID: u.AsUID, Groups: u.AsGroups, Extra: u.AsExtra}
	if u.Exec != nil && !config.HasTokenAuth() && !config.HasBasicAuth() && !config.HasCertAuth() {
		p := &plugin{config: *u.Exec, server: s, rotated: rotated}
		config.WrapTransport, config.TLS.GetCertHolder = p.wrap, &transport.GetCertHolder{GetCert: p.certificate}
	}
	return config, nil
}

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
	config  pluginConfig
	server  server
	rotated func()

	mu   sync.Mutex
	held *credential
	cert string // the last that it gave
}

func (p *plugin) credential(ctx context.Context) (*credential, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.held != nil && (p.held.Expires.IsZero() || time.Until(p.held.Expires) > renewBefore) {
		return p.held, nil
	}
	var err error
	if p.held, err = p.run(ctx); err == nil && p.held.Cert != p.cert {
		p.cert = p.held.Cert
		p.rotated()
	}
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
