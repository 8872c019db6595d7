package docker

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/docker/docker/client"
	"github.com/docker/go-connections/tlsconfig"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/hostcmd"
)

const (
	defaultSocket  = "/var/run/docker.sock"
	defaultContext = "default"
	idleTimeout    = 30 * time.Second
)

// An endpoint says how to reach an engine.
type endpoint struct {
	host    string
	context string             // the name of the one that it came from, or ""
	origin  string             // where the host came from, for errors
	tls     *tlsconfig.Options // nil for none
}

// local reports whether paths of this machine mean the same to the engine.
func (e endpoint) local() bool { return strings.HasPrefix(e.host, "unix://") }

// clientConfig is what matters here of the docker command's config.json.
type clientConfig struct {
	CurrentContext string                 `json:"currentContext"`
	Auths          map[string]storedLogin `json:"auths"`
	CredsStore     string                 `json:"credsStore"`
	CredHelpers    map[string]string      `json:"credHelpers"`
}

func configFolder(getenv func(string) string) string {
	// With no home, a relative path would read the project's files as the user's own.
	return cmp.Or(getenv("DOCKER_CONFIG"), filepath.Join("/", getenv("HOME"), ".docker"))
}

func readConfig(getenv func(string) string) (config clientConfig, err error) {
	path := filepath.Join(configFolder(getenv), "config.json")
	content, err := os.ReadFile(path)
	if err == nil && strings.TrimSpace(string(content)) != "" {
		err = json.Unmarshal(content, &config)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return config, errs.Unavailable.Errorf("cannot read %s: %w; mend it, or set DOCKER_CONFIG to another folder", path, err)
	}
	return config, nil
}

// locate chooses an engine in the docker command's order, after the pool's own address.
func locate(address string, getenv func(string) string) (endpoint, error) {
	if strings.Contains(address, "://") {
		return fromURL(address, "the pool's address", getenv), nil
	}
	if host := getenv("DOCKER_HOST"); host != "" && (address == "" || address == defaultContext) {
		return fromURL(host, "DOCKER_HOST", getenv), nil
	}
	name := cmp.Or(address, getenv("DOCKER_CONTEXT"))
	if name == "" {
		config, err := readConfig(getenv)
		if err != nil {
			return endpoint{}, err
		}
		name = config.CurrentContext
	}
	if name != "" && name != defaultContext {
		return fromContext(name, configFolder(getenv))
	}
	return endpoint{host: "unix://" + chooseSocket(usualSockets(runtime.GOOS, getenv)), origin: "the default"}, nil
}

// present returns path, or "" if nothing is there.
func present(path string) string {
	if _, err := os.Stat(path); err != nil {
		return ""
	}
	return path
}

func fromURL(host, origin string, getenv func(string) string) endpoint {
	if !strings.Contains(host, "://") {
		host = "tcp://" + host
	}
	e := endpoint{host: host, origin: origin}
	verify := getenv("DOCKER_TLS_VERIFY") != ""
	if strings.HasPrefix(host, "tcp://") && (verify || getenv("DOCKER_TLS") != "") {
		e.tls = certificatesIn(cmp.Or(getenv("DOCKER_CERT_PATH"), configFolder(getenv)), verify)
	}
	return e
}

func certificatesIn(folder string, verify bool) *tlsconfig.Options {
	return &tlsconfig.Options{
		CAFile: present(filepath.Join(folder, "ca.pem")), ExclusiveRootPools: true, InsecureSkipVerify: !verify,
		CertFile: present(filepath.Join(folder, "cert.pem")), KeyFile: present(filepath.Join(folder, "key.pem")),
	}
}

func fromContext(name, folder string) (endpoint, error) {
	var meta struct {
		Endpoints struct {
			Docker struct {
				Host          string
				SkipTLSVerify bool
			}
		}
	}
	digest := fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
	content, err := os.ReadFile(filepath.Join(folder, "contexts/meta", digest, "meta.json"))
	if err == nil {
		err = json.Unmarshal(content, &meta)
	}
	stored := meta.Endpoints.Docker
	if err != nil || stored.Host == "" {
		return endpoint{}, errs.Unavailable.Errorf("%s has no usable Docker context %q; see `docker context ls`, or give an address such as unix://%s", folder, name, defaultSocket)
	}
	e := endpoint{host: stored.Host, context: name, origin: fmt.Sprintf("the context %q", name)}
	certificates := filepath.Join(folder, "contexts/tls", digest, "docker")
	if strings.HasPrefix(e.host, "tcp://") && (present(certificates) != "" || stored.SkipTLSVerify) {
		e.tls = certificatesIn(certificates, !stored.SkipTLSVerify)
	}
	return e, nil
}

func (e endpoint) client() (*client.Client, error) {
	address, err := url.Parse(e.host)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	var secure *tls.Config
	if e.tls != nil {
		if secure, err = tlsconfig.Client(*e.tls); err != nil {
			return nil, err
		}
	}
	transport := &http.Transport{TLSClientConfig: secure, IdleConnTimeout: idleTimeout}
	options := []client.Opt{client.WithHTTPClient(&http.Client{Transport: transport, CheckRedirect: client.CheckRedirect}), client.WithAPIVersionNegotiation()}
	switch address.Scheme {
	case "unix":
		options = append(options, client.WithHost(e.host))
	case "tcp":
		if address.Port() == "" {
			address.Host += map[bool]string{false: ":2375", true: ":2376"}[secure != nil]
		}
		options = append(options, client.WithHost(address.String()))
	case "ssh":
		dial, err := sshDialer(address)
		if err != nil {
			return nil, err
		}
		// The client sends requests for a socket to no proxy, and this one's path is never used.
		options = append(options, client.WithHost("unix:///ssh"), client.WithDialContext(dial))
	default:
		return nil, errors.New("an address must start with unix://, tcp:// or ssh://")
	}
	return client.NewClientWithOpts(options...)
}

const maxErrorText = 300

// sshDialer reaches an engine as the docker command does: through that command on the other machine.
func sshDialer(address *url.URL) (func(context.Context, string, string) (net.Conn, error), error) {
	if _, hasPassword := address.User.Password(); hasPassword || address.Hostname() == "" {
		return nil, errors.New("write it as ssh://[USER@]HOST[:PORT][/SOCKET], and log in with a key")
	}
	// Nobody is there to answer a prompt, and a dead peer must end the connection.
	args := []string{"-T", "-o", "BatchMode=yes", "-o", "ServerAliveInterval=15"}
	if user := address.User.Username(); user != "" {
		args = append(args, "-l", user)
	}
	if port := address.Port(); port != "" {
		args = append(args, "-p", port)
	}
	args = append(args, "--", address.Hostname(), "docker")
	if strings.Trim(address.Path, "/") != "" {
		args = append(args, "--host", "'unix://"+strings.ReplaceAll(address.Path, "'", `'\''`)+"'")
	}
	args = append(args, "system", "dial-stdio")
	return func(context.Context, string, string) (net.Conn, error) {
		stream, err := hostcmd.Start(func(ctx context.Context) *exec.Cmd {
			return hostcmd.New(ctx, syscall.SIGKILL, append([]string{"ssh"}, args...))
		})
		if err != nil {
			return nil, err
		}
		return stream, nil
	}, nil
}
