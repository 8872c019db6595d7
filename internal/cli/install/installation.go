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

// An installation is a request with the user's variables. From these follow where a client's files are, and how
// it starts the server.
type installation struct {
	Request
	env onhost.Variables
}

func newInstallation(r Request) installation {
	return installation{r, onhost.ParseVariables(append([]string{}, r.Environ...))}
}

// folder returns the folder that a variable names, or else the usual one in the home folder.
func (in installation) folder(variable, usual string) string {
	if filepath.IsAbs(in.env[variable]) {
		return in.env[variable]
	}
	return filepath.Join(in.Places.Home, usual)
}

// fileForScope returns the file for the scope.
func (in installation) fileForScope(user, inProject string) string {
	if in.Scope == ScopeProject {
		return filepath.Join(in.Places.Project, inProject)
	}
	return user
}

// inEditor names the project in a project's file, since an editor may start a server in any folder.
func (in installation) inEditor() installation {
	in.PinProject = in.PinProject || in.Scope == ScopeProject
	return in
}

// arguments returns the server's arguments. They always name the state folder: the server and the
// user's shell must see the same sandboxes, whatever environment the client gives it.
func (in installation) arguments() splice.Strings {
	args := splice.Strings{"serve", "--state-dir", in.Places.StateDir}
	if in.Places.ConfigFile != "" {
		args = append(args, "--config", in.Places.ConfigFile)
	}
	if in.PinProject {
		args = append(args, "--project", in.Places.Project)
	}
	if in.Sandbox != "" {
		args = append(args, "--sandbox", in.Sandbox)
	}
	if scratch := in.scratchFolder(); scratch != "" {
		args = append(args, "--scratch", scratch)
	}
	return args
}

// scratchFolder returns the folder that stands in for a project where a client with no tools of its own is
// started outside one, or "" if that cannot happen.
func (in installation) scratchFolder() string {
	if !in.Exclusive || in.Scope == ScopeProject || in.PinProject {
		return ""
	}
	return filepath.Join(in.folder("XDG_DATA_HOME", ".local/share"), "sandbox-mcp-scratch")
}

// commandFields returns the keys that start the server, in the form that most clients use.
func (in installation) commandFields(env splice.Object) splice.Object {
	entry := splice.Object{{Key: "command", Value: splice.String(in.Binary)}, {Key: "args", Value: in.arguments()}}
	if len(env) > 0 {
		entry = append(entry, splice.Field{Key: "env", Value: env})
	}
	return entry
}

// pinnedEnv returns the one variable that is written by value. A server without it would miss the
// user's own policy, in silence.
func (in installation) pinnedEnv() splice.Object {
	const name = "XDG_CONFIG_HOME"
	if !filepath.IsAbs(in.env[name]) {
		return nil
	}
	return splice.Object{{Key: name, Value: splice.String(in.env[name])}}
}

// envReferences returns the pinned variable, and references in the client's own form to the secrets and to
// those of the server's variables that are set now. A reference to an unset variable would reach the
// server as an empty value, or unexpanded.
func (in installation) envReferences(form string) splice.Object {
	names := slices.DeleteFunc(serverVariableNames(), func(name string) bool { return in.env[name] == "" })
	env := in.pinnedEnv()
	for _, name := range sortedSet(names, secretNames(in.Config)) {
		env = append(env, splice.Field{Key: name, Value: splice.String(fmt.Sprintf(form, name))})
	}
	return env
}

// allVariableNames lists every variable that the server reads. It is for a client that passes on almost none by
// default, but takes a list of names, which need not be set.
func (in installation) allVariableNames() []string {
	forSandboxes := in.env.Harmless()
	delete(forSandboxes, "HOME")
	delete(forSandboxes, "PATH")
	xdg := []string{"XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"}
	return sortedSet(serverVariableNames(), secretNames(in.Config), xdg, slices.Collect(maps.Keys(forSandboxes)))
}

// serverVariableNames lists the variables that lead to engines, proxies, stores and the tunnel. Any of them
// may hold a password. They do not depend on the configuration, since one entry serves many projects.
func serverVariableNames() []string {
	names := []string{ngrokToken, "SPRITE_TOKEN", "SSH_AUTH_SOCK", "KUBECONFIG", "SSL_CERT_FILE", "SSL_CERT_DIR"}
	for _, proxy := range []string{"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"} {
		names = append(names, proxy, strings.ToLower(proxy))
	}
	for prefix, rest := range map[string]string{
		"DOCKER_":  "HOST CONTEXT CONFIG CERT_PATH TLS TLS_VERIFY",
		"SPRITES_": "TOKEN API_URL",
		"DAYTONA_": "API_KEY API_URL TARGET",
		"VERCEL_":  "TOKEN OIDC_TOKEN TEAM_ID PROJECT_ID API_URL",
		"PG":       "HOST PORT DATABASE USER PASSWORD PASSFILE SERVICE SERVICEFILE SSLMODE SSLROOTCERT SSLCERT SSLKEY SSLPASSWORD",
		// A cluster's credential plugin reads these too.
		"AWS_": "PROFILE REGION DEFAULT_REGION ACCESS_KEY_ID SECRET_ACCESS_KEY SESSION_TOKEN CONFIG_FILE SHARED_CREDENTIALS_FILE " +
			"ROLE_ARN WEB_IDENTITY_TOKEN_FILE",
	} {
		for name := range strings.FieldsSeq(rest) {
			names = append(names, prefix+name)
		}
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
