package harness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service/agents"
	"sandbox-mcp/internal/support/errs"
)

const (
	routeVariablePrefix = "SANDBOX_MCP_ROUTE_"
	// anyModelRoute is the configured route of a harness that has only one API.
	anyModelRoute = "model"
	// placeholderKey satisfies a harness that will not start without a key. A route drops it.
	placeholderKey = "held-by-sandbox-mcp"
	// subscriptionPrefix starts the token of a Claude subscription, which no other program may pass on.
	subscriptionPrefix = "sk-ant-oat"
)

// An api is one that serves models, with the variables that its own clients read.
type api struct {
	name                     string // of its route
	keyVariable, urlVariable string
	usualURL                 string
	version                  string // what follows the value of urlVariable in each request's path
	header, prefix           string // how the key is sent
	// otherKeys are more variables with which a user may have given the sandbox its own way in.
	otherKeys []string
}

func anthropic() api {
	return api{
		name: "anthropic", keyVariable: "ANTHROPIC_API_KEY", urlVariable: "ANTHROPIC_BASE_URL", usualURL: "https://api.anthropic.com",
		version: "/v1", header: "x-api-key",
		otherKeys: []string{"ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY"},
	}
}

func openAI() api {
	return api{
		name: "openai", keyVariable: "OPENAI_API_KEY", urlVariable: "OPENAI_BASE_URL", usualURL: "https://api.openai.com/v1",
		header: "Authorization", prefix: "Bearer ", otherKeys: []string{"CODEX_API_KEY"},
	}
}

// A route leads to a model's API through the host. Its zero value is no route.
type route struct {
	url       string // in the sandbox
	versioned string // the same for a client whose base URL holds the API's version
}

// route returns the configured route of the API's name, or else of one of the other names. Failing those, it
// opens one with the key in this process's environment, unless the user has given the sandbox a key.
func (r *run) route(a api, otherNames ...string) (route, error) {
	for _, name := range append([]string{a.name}, otherNames...) {
		configured, ok := r.Config.Config.Bridge.Routes[name]
		if !ok {
			continue
		}
		// No error: another process, with another environment, may be serving the bridge.
		if _, err := config.ResolveAll(configured.Headers); err != nil {
			r.note(fmt.Sprintf("%s may not reach its model: bridge.routes.%s.headers.%v.", r.Title, name, err))
		}
		address := strings.TrimSuffix(r.getenv(routeVariablePrefix+strings.ToUpper(name)), "/")
		if target, err := url.Parse(configured.URL); err == nil && strings.Trim(target.Path, "/") != "" {
			return route{address, address}, nil
		}
		return route{address, address + "/v1"}, nil
	}
	if key := os.Getenv(a.keyVariable); key == "" || strings.HasPrefix(key, subscriptionPrefix) || r.sandboxHasKey(a) {
		return route{}, nil
	}
	target := cmp.Or(os.Getenv(a.urlVariable), a.usualURL)
	if parsed, err := url.Parse(target); err != nil || parsed.Host == "" || parsed.Scheme != "http" && parsed.Scheme != "https" {
		return route{}, errs.InvalidArgument.Errorf("%s is not an http or https URL; mend it, or unset it to use %s", a.urlVariable, a.usualURL)
	}
	address, err := r.OpenRoute(a.name, config.Route{URL: target, Headers: map[string]config.Secret{a.header: {Env: a.keyVariable, Prefix: a.prefix}}})
	return route{address, address + a.version}, err
}

func (r *run) sandboxHasKey(a api) bool {
	return slices.ContainsFunc(append(a.otherKeys, a.keyVariable, a.urlVariable), func(name string) bool { return r.getenv(name) != "" })
}

// noteMissingKey is for a harness that has no route. It may still start, since the user can log in inside.
func (r *run) noteMissingKey(ctx context.Context, apis ...api) error {
	if slices.ContainsFunc(apis, r.sandboxHasKey) {
		return nil
	}
	login := path.Join(r.folder, r.loginFile)
	if name, inHome := strings.CutPrefix(r.loginFile, "~/"); inHome {
		login = path.Join(r.home, name)
	}
	if _, err := wire.Lstat.Call(ctx, r.Session, wire.Path{Name: login}); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	var variables []string
	for _, a := range apis {
		variables = append(variables, a.keyVariable)
	}
	instead := "`sandbox-mcp with " + r.Name + "`"
	if r.Name == agents.OpenCode().Name {
		instead = "`sandbox-mcp install opencode`, or `sandbox-mcp with` for Claude Code and Codex"
	}
	r.note(fmt.Sprintf("There is no API key in %s, and your login never enters a sandbox, so %s is not logged in. Set the key, which stays outside too. To keep your login, use %s.",
		strings.Join(variables, " or "), r.Title, instead))
	return nil
}
