package config

import (
	"cmp"
	"fmt"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// minSize is below any limit that could work, so a smaller value must be missing its unit.
const minSize = MiB

// A checker validates a merged configuration, and fills in the values that default to other values. It keeps the
// first error.
type checker struct {
	*Loaded
	err error
}

func (c *checker) require(ok bool, key, format string, args ...any) {
	if !ok && c.err == nil {
		c.err = c.origins.near(key).errorf("%s %s", key, fmt.Sprintf(format, args...))
	}
}

func (l *Loaded) validate() error {
	c := &checker{Loaded: l}
	memory := l.Config.Resources.Memory
	c.require(memory == 0 || memory >= minSize, "resources.memory", "is only %d bytes; give a unit, as in 512MiB or 2GiB", memory)
	free := l.Config.Resources.MinFreeDisk
	c.require(free == 0 || free >= minSize, "resources.min_free_disk", "is only %d bytes; give a unit, as in 512MiB or 2GiB", free)
	disk, history := l.Config.Resources.Disk, l.Config.Tenants.MaxHistory
	c.require(disk == 0 || disk >= minSize, "resources.disk", "is only %d bytes; give a unit, as in 512MiB or 2GiB", disk)
	c.require(history == 0 || history >= minSize, "tenants.max_history", "is only %d bytes; give a unit, as in 512MiB or 2GiB", history)
	c.require(l.Config.Resources.CPUs >= 0, "resources.cpus", "must not be negative")
	c.require(l.Config.Hooks.Timeout > 0, "hooks.timeout", "must be more than 0")
	c.source(&l.Config.Workspace.Source)
	c.workspace(&l.Config.Workspace)
	c.skills(l.Config.Workspace.Skills)
	c.strategies(l.Config.Strategies)
	c.bridge(&l.Config.Bridge)
	c.credentials(l.Config.Credentials)
	c.commandProvider(l.Config.Command)
	c.pools(l.Config.Pools)
	c.store(l.Config.Store)
	for _, folder := range sortedKeys(l.Config.Projects) {
		c.require(filepath.IsAbs(expandHome(folder, l.Places.Home)), "projects."+folder, "must be the absolute path of a project")
	}
	return c.err
}

func (c *checker) source(s *Source) {
	const key = "workspace.source"
	kinds := count(s.Path != "", s.Git != "", s.Empty)
	c.sourceNamed = kinds > 0
	c.require(kinds <= 1, key, "takes only one of path, git and empty")
	c.require(s.Git != "" || (s.Ref == "" && s.Depth == 0 && s.Token.IsZero()), key, "has ref, depth or token without git")
	c.require(s.Git != "" || len(s.Pushers) == 0, key, "has pushers without git")
	c.require(!strings.HasPrefix(s.Git, "-") && !strings.HasPrefix(s.Ref, "-"), key, "has a git or ref that starts with a dash")
	if s.Git != "" || s.Empty {
		return
	}
	s.Path = expandHome(s.Path, c.Places.Home)
	if !filepath.IsAbs(s.Path) {
		s.Path = filepath.Join(c.Places.Project, s.Path)
	}
	if resolved, err := realFolder(s.Path); err == nil {
		s.Path = resolved
	} else {
		c.require(s.Path == c.Places.Project, key+".path", "must be a folder: %v", err)
	}
}

func (c *checker) workspace(w *Workspace) {
	if w.Root != "" {
		w.Root = filepath.Clean(expandHome(w.Root, c.Places.Home))
		c.require(filepath.IsAbs(w.Root) && w.Root != "/", "workspace.root", "must be an absolute path other than /")
	}
	if _, custom := c.Config.Strategies.Custom[w.Strategy]; !custom {
		var err error
		w.Strategy, err = chooseWord(w.Strategy, append([]string{StrategyCopyOnWrite, StrategyNone}, sortedKeys(c.Config.Strategies.Custom)...))
		c.require(err == nil, "workspace.strategy", "is unknown: %v", err)
	}
	c.require(w.Strategy != StrategyNone || w.Source.Path != "", "workspace.strategy", "is none, which needs a folder as the source")
	c.require(w.MaxFiles > 0, "workspace.max_files", "must be more than 0")
	c.require(w.MaxSize > 0, "workspace.max_size", "must be more than 0")
	c.variables("workspace.env", sortedKeys(w.Env))
	c.variables("workspace.secrets", sortedKeys(w.Secrets))
	for _, name := range sortedKeys(w.Secrets) {
		c.require(!w.Secrets[name].IsZero(), "workspace.secrets."+name, "needs {env: NAME} or {file: PATH}")
	}
	for i, step := range w.Setup {
		c.require(count(step.Run != "", len(step.Parallel) > 0) == 1, itemKey("workspace.setup", i), "must be a command, or {parallel: [commands]}")
	}
	for _, name := range sortedKeys(w.Scripts) {
		c.require(name != "" && strings.TrimSpace(w.Scripts[name]) != "", "workspace.scripts."+name, "needs a name and a command")
	}
}

func (c *checker) variables(key string, names []string) {
	for _, name := range names {
		c.require(isName(name), key+"."+name, "is not the name of a variable; write NAME: value, with a space after the colon")
	}
}

func (c *checker) skills(skills []Skill) {
	for i, s := range skills {
		key := itemKey("workspace.skills", i)
		c.require(count(s.File != "", s.Git != "", s.MCP != "") == 1, key, "needs exactly one of file, git and mcp")
		c.require(s.File != "" || s.Content == "", key, "has content without file")
		c.require(s.Git != "" || (s.Ref == "" && s.Secret.IsZero()), key, "has ref or secret without git")
		c.require(s.MCP != "" || (s.URL == "" && len(s.Headers) == 0), key, "has url or headers without mcp")
		if s.MCP != "" {
			c.endpoint(key, s.URL, s.Headers)
		}
	}
}

func (c *checker) strategies(s Strategies) {
	for _, name := range sortedKeys(s.Custom) {
		key := "strategies.custom." + name
		c.require(name != "" && name != StrategyCopyOnWrite && name != StrategyNone, key, "needs a name of its own")
		c.command(key, s.Custom[name].Command)
	}
}

func (c *checker) bridge(b *Bridge) {
	c.require(b.Timeout > 0, "bridge.timeout", "must be more than 0")
	if address := b.Ngrok.ConnectURL; address != "" {
		// ngrok's library takes everything before the first colon as the certificate's name.
		host, port, _ := strings.Cut(address, ":")
		_, err := strconv.ParseUint(port, 10, 16)
		c.require(host != "" && err == nil, "bridge.ngrok.connect_url", "is not HOST:PORT; write it as connect.example.com:443")
	}
	if b.PublicURL != "" {
		c.url("bridge.public_url", b.PublicURL, "https", "http")
		c.require(b.Tunnel == TunnelNone, "bridge.public_url", "cannot be combined with a tunnel; remove one")
	}
	for _, name := range sortedKeys(b.Tools) {
		key, tool := "bridge.tools."+name, b.Tools[name]
		c.name(key, name)
		c.command(key, tool.Command)
		c.variables(key+".env", sortedKeys(tool.Env))
		c.input(key+".input", tool.Input)
		tool.Timeout = cmp.Or(tool.Timeout, b.Timeout)
		b.Tools[name] = tool
	}
	for _, name := range sortedKeys(b.Servers) {
		key, server := "bridge.servers."+name, b.Servers[name]
		c.name(key, name)
		c.require(count(len(server.Command) > 0, server.URL != "") == 1, key, "needs exactly one of command and url")
		if server.URL != "" {
			c.endpoint(key, server.URL, server.Headers)
		}
		c.variables(key+".env", sortedKeys(server.Env))
		server.Timeout = cmp.Or(server.Timeout, b.Timeout)
		b.Servers[name] = server
	}
	for _, name := range sortedKeys(b.Routes) {
		c.name("bridge.routes."+name, name)
		c.endpoint("bridge.routes."+name, b.Routes[name].URL, b.Routes[name].Headers)
	}
}

func (c *checker) input(key string, input map[string]Param) {
	for _, name := range sortedKeys(input) {
		param := input[name]
		c.name(key+"."+name, name)
		_, err := regexp.Compile(param.Pattern)
		c.require(err == nil, key+"."+name+".pattern", "is not a regular expression: %v", err)
		if param.Type = cmp.Or(param.Type, "string"); param.Type == "array" {
			param.Items.Type = cmp.Or(param.Items.Type, "string")
		}
		input[name] = param
	}
}

func (c *checker) pools(pools []Pool) {
	seen := map[string]bool{}
	for i := range pools {
		pool, key := &pools[i], itemKey("pools", i)+".name"
		c.require(isName(pool.Name), key, "must be made of letters, digits, _, . and -")
		c.require(!seen[pool.Name], key, "repeats %q; give each pool its own", pool.Name)
		seen[pool.Name] = true
		pool.Provider = cmp.Or(pool.Provider, c.Config.Provider)
	}
}

func (c *checker) store(s Store) {
	if s.Database != "" {
		c.url("store.database", s.Database, "postgres", "postgresql")
	}
	if s.Blobs != "" {
		c.url("store.blobs", s.Blobs, "s3")
	}
}

func (c *checker) name(key, name string) {
	c.require(isName(name), key, "must have a name made of letters, digits, _, . and -")
}

func (c *checker) command(key string, command []string) {
	c.require(len(command) > 0 && command[0] != "", key+".command", "must name a program, as in [program, argument]")
}

func (c *checker) endpoint(key, address string, headers map[string]Secret) {
	c.url(key+".url", address, "https", "http")
	for _, name := range sortedKeys(headers) {
		c.require(httpguts.ValidHeaderFieldName(name) && !headers[name].IsZero(), key+".headers."+name, "must be a header's name with a value")
	}
}

// url checks an address. Its error never quotes the address, which may hold a password.
func (c *checker) url(key, address string, schemes ...string) {
	scheme, rest, _ := strings.Cut(address, "://")
	ok := slices.Contains(schemes, strings.ToLower(scheme))
	if schemes[0] != "postgres" { // which may name several hosts, or none
		parsed, err := url.Parse(address)
		ok = ok && rest != "" && err == nil && parsed.Host != ""
	}
	c.require(ok, key, "must be a URL that starts with %s://", strings.Join(schemes, ":// or "))
}

func isName(name string) bool {
	return name != "" && !strings.ContainsFunc(name, func(r rune) bool {
		alphanumeric := (r >= 'a' && r <= 'z') || (r >= 'A' && r <= 'Z') || (r >= '0' && r <= '9')
		return !alphanumeric && !strings.ContainsRune("_.-", r)
	})
}

func count(conditions ...bool) int {
	n := 0
	for _, holds := range conditions {
		if holds {
			n++
		}
	}
	return n
}
