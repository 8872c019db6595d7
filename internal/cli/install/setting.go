package install

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/cli/install/splice"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider/onhost"
)

const ngrokToken = "NGROK_AUTHTOKEN"

// A setting is a request with its environment: where files are, and how the server is started.
type setting struct {
	Request
	env onhost.Variables
}

func newSetting(r Request) setting {
	return setting{r, onhost.ParseVariables(append([]string{}, r.Environ...))}
}

// folder returns the folder that a variable names, or else the usual one in the home folder.
func (s setting) folder(variable, usual string) string {
	if filepath.IsAbs(s.env[variable]) {
		return s.env[variable]
	}
	return filepath.Join(s.Places.Home, usual)
}

// pick returns the file for the scope.
func (s setting) pick(user, inProject string) string {
	if s.Scope == ScopeProject {
		return filepath.Join(s.Places.Project, inProject)
	}
	return user
}

// inEditor names the project in a project's file, since an editor may start a server in any folder.
func (s setting) inEditor() setting {
	s.PinProject = s.PinProject || s.Scope == ScopeProject
	return s
}

// arguments always name the state folder: the server and the user's shell must see the same
// sandboxes, whatever environment the client gives it.
func (s setting) arguments() splice.Strings {
	args := splice.Strings{"serve", "--state-dir", s.Places.StateDir}
	if s.Places.ConfigFile != "" {
		args = append(args, "--config", s.Places.ConfigFile)
	}
	if s.PinProject {
		args = append(args, "--project", s.Places.Project)
	}
	if s.Sandbox != "" {
		args = append(args, "--sandbox", s.Sandbox)
	}
	return args
}

// launch returns the keys that most clients have in common.
func (s setting) launch(env splice.Object) splice.Object {
	entry := splice.Object{{Key: "command", Value: splice.String(s.Binary)}, {Key: "args", Value: s.arguments()}}
	if len(env) > 0 {
		entry = append(entry, splice.Field{Key: "env", Value: env})
	}
	return entry
}

// pinned returns the one variable that is written by value. A server without it would miss the
// user's own policy, in silence.
func (s setting) pinned() splice.Object {
	const name = "XDG_CONFIG_HOME"
	if !filepath.IsAbs(s.env[name]) {
		return nil
	}
	return splice.Object{{Key: name, Value: splice.String(s.env[name])}}
}

// referring adds references, in a client's own form, to the secrets and to those of the server's
// variables that are set now. A reference to an unset one would come through as empty or as itself.
func (s setting) referring(form string) splice.Object {
	names := slices.DeleteFunc(s.serverNames(), func(name string) bool { return s.env[name] == "" })
	env := s.pinned()
	for _, name := range sortedSet(names, secretNames(s.Config)) {
		env = append(env, splice.Field{Key: name, Value: splice.String(fmt.Sprintf(form, name))})
	}
	return env
}

// everyName lists all that the server reads, for a client that passes on next to nothing but can be
// given names, set or not.
func (s setting) everyName() []string {
	forSandboxes := s.env.Harmless()
	delete(forSandboxes, "HOME")
	delete(forSandboxes, "PATH")
	xdg := []string{"XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"}
	return sortedSet(s.serverNames(), secretNames(s.Config), xdg, slices.Collect(maps.Keys(forSandboxes)))
}

// serverNames lists the variables that lead to engines, proxies, stores and the tunnel. Any of them
// may hold a password.
func (s setting) serverNames() []string {
	names := []string{
		ngrokToken, "SSH_AUTH_SOCK", "KUBECONFIG",
		"DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY",
	}
	for _, proxy := range []string{"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"} {
		names = append(names, proxy, strings.ToLower(proxy))
	}
	if s.Config.Store.Database != "" {
		names = append(names, "PGPASSWORD", "PGPASSFILE")
	}
	if s.Config.Store.Blobs != "" {
		names = append(names, "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION")
	}
	return names
}

// secretNames lists the variables that a configuration takes secrets from.
func secretNames(c config.Config) (names []string) {
	for _, secret := range c.Secrets() {
		if secret.Env != "" {
			names = append(names, secret.Env)
		}
	}
	return names
}

func sortedSet(lists ...[]string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(lists...))))
}
