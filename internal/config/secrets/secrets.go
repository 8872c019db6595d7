// Package secrets is the one list of the user's secrets that are masked.
//
// Its sources are the configuration, its commands for credentials, and the project's .env files. A value stays on the
// list after it was changed or taken out, since files and processes hold it for much longer. The list is never stored.
//
// What a sandbox's own .env files hold is not on the list. An agent can write anything there, and would so
// choose what a person does not see of an approval or of the audit log.
package secrets

import (
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/mask"
)

// A List is safe for parallel use, and its zero value is ready. It builds its maskers once for each loaded
// configuration, and again only when the value in a secret's file or in a .env file has changed.
type List struct {
	configured History
	projectEnv History
	used       History // the values of credentials that the proxy has sent

	mu            sync.Mutex
	loaded        *config.Loaded       // what the fields below were made for
	fixed         values               // of the secrets that cannot change while this process runs
	files         []config.KeyedSecret // the secrets that can, which are read each time
	inFiles       values
	inProjectEnv  []string
	current       bool // the maskers hide all of the above
	records, host *mask.Masker
}

// ForRecords returns the masker for what no result, log or record may show.
func (l *List) ForRecords(loaded *config.Loaded) *mask.Masker {
	records, _ := l.maskers(loaded)
	return records
}

// ForHost returns the masker for what comes from a program or server on the host, or describes a call of
// one. It hides what [List.ForRecords] does, and also the secrets that never enter a sandbox.
func (l *List) ForHost(loaded *config.Loaded) *mask.Masker {
	_, host := l.maskers(loaded)
	return host
}

func (l *List) maskers(loaded *config.Loaded) (records, host *mask.Masker) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if loaded != l.loaded {
		l.loaded, l.current = loaded, false
		l.fixed, l.files = fixedValues(&loaded.Config)
	}
	if read := valuesOf(l.files); !slices.Equal(read.onHost, l.inFiles.onHost) {
		l.inFiles, l.current = read, false
	}
	if !l.current {
		everywhere := l.configured.Add(slices.Concat(l.fixed.everywhere, l.inFiles.everywhere, l.used.Values()))
		// With the strategy none the agent writes the project's files too.
		if loaded.Config.Workspace.Strategy != config.StrategyNone {
			everywhere = append(everywhere, l.ProjectEnv(loaded)...)
		}
		l.records = mask.New(everywhere...)
		l.host = l.records.With(slices.Concat(l.fixed.onHost, l.inFiles.onHost)...)
		l.current = true
	}
	return l.records, l.host
}

// AddUsed notes a value that the proxy is about to send. If a command printed it, no other source has it.
func (l *List) AddUsed(value string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(value) >= minNamed && !slices.Contains(l.used.Values(), value) {
		l.used.Add([]string{value})
		l.current = false
	}
}

// AddProjectEnv notes the secrets that the project's .env files hold now.
func (l *List) AddProjectEnv(present []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !slices.Equal(present, l.inProjectEnv) {
		l.projectEnv.Add(present)
		l.inProjectEnv, l.current = present, false
	}
}

// ProjectEnv returns the secrets that the project's .env files hold or have held, or none if the
// configuration shows them.
func (l *List) ProjectEnv(loaded *config.Loaded) []string {
	if loaded.Config.Workspace.ShowEnvSecrets {
		return nil
	}
	return l.projectEnv.Values()
}

// Configured returns the part of [List.ForRecords] that comes from the configuration, as it was last read.
func (l *List) Configured() []string { return l.configured.Values() }

const (
	// minNamed is the length under which a variable is taken for a setting, whatever its name.
	minNamed = 8
	// minUnnamed is the length from which a bare value is taken for a secret, whatever its name.
	minUnnamed = 20
)

// values are what a configuration's secrets hold, by where they are masked.
type values struct {
	everywhere []string
	onHost     []string // all of them, including those above
}

// fixedValues reads all that cannot change while this process runs: bare values, variables, the credentials
// in addresses, and those that a program would inherit. It returns the secrets in files unread.
func fixedValues(c *config.Config) (fixed values, files []config.KeyedSecret) {
	var others []config.KeyedSecret
	for _, s := range c.Secrets() {
		if s.File != "" {
			files = append(files, s)
		} else {
			others = append(others, s)
		}
	}
	fixed = valuesOf(others)
	for _, server := range c.Bridge.Servers {
		fixed.onHost = append(fixed.onHost, credentialsIn(server.URL)...)
	}
	for _, route := range c.Bridge.Routes {
		fixed.onHost = append(fixed.onHost, credentialsIn(route.URL)...)
	}
	for _, variable := range os.Environ() {
		name, value, _ := strings.Cut(variable, "=")
		if len(value) >= minNamed && mask.NamesCredential(name) {
			fixed.onHost = append(fixed.onHost, value)
		}
	}
	return fixed, files
}

func valuesOf(secrets []config.KeyedSecret) (v values) {
	for _, s := range secrets {
		value := valueOf(s)
		v.onHost = append(v.onHost, value)
		// What stays on the host is often a plain word, such as a region, and masking it would garble a sandbox's output.
		looksSecret := len(value) >= minNamed && (s.File != "" || hasCredentialName(s))
		if value != "" && (looksSecret || strings.HasPrefix(s.Key, "workspace.")) {
			v.everywhere = append(v.everywhere, value)
		}
	}
	return v
}

// ForRoute returns the masker for a route's answers, which hides only that route's secrets. The answers are
// a server's data, which no other secret has reached.
func ForRoute(route config.Route) *mask.Masker {
	masked := credentialsIn(route.URL)
	for name, secret := range route.Headers {
		masked = append(masked, valueOf(config.KeyedSecret{Secret: secret, Key: name}))
	}
	return mask.New(masked...)
}

// valueOf returns "" for a bare value that is a plain setting, such as an API's version, and for a secret
// that cannot be read, which has reached nothing either.
func valueOf(s config.KeyedSecret) string {
	value, err := s.Resolve()
	bare := s.Env == "" && s.File == ""
	setting := bare && len(value) < minUnnamed && !hasCredentialName(s) && !strings.HasPrefix(s.Key, "workspace.secrets.")
	if err != nil || setting {
		return ""
	}
	value = strings.TrimPrefix(value, s.Prefix)
	scheme, rest, _ := strings.Cut(value, " ")
	if slices.Contains([]string{"bearer", "basic", "token"}, strings.ToLower(scheme)) && rest != "" {
		return rest
	}
	return value
}

func hasCredentialName(s config.KeyedSecret) bool {
	name := s.Key[strings.LastIndexByte(s.Key, '.')+1:]
	return mask.NamesCredential(name) || mask.NamesCredential(s.Env)
}

func credentialsIn(address string) []string {
	parsed, err := url.Parse(address)
	if err != nil {
		return nil
	}
	password, _ := parsed.User.Password()
	found := []string{password}
	for name, given := range parsed.Query() {
		if mask.NamesCredential(name) {
			found = append(found, given...)
		}
	}
	return found
}

const (
	maxFormer      = 256
	maxFormerBytes = 1 << 20
)

// A History keeps the present values of some secrets, and the newest of their former ones. It is safe for
// parallel use, and its zero value is ready.
type History struct {
	mu     sync.Mutex
	values []string // the one seen last comes first
}

// Add notes the present values, and returns them with the former ones.
func (h *History) Add(present []string) []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	sorted := slices.Sorted(slices.Values(present))
	values, room := slices.Clone(present), maxFormerBytes
	for _, former := range h.values {
		_, still := slices.BinarySearch(sorted, former)
		if len(values) < len(present)+maxFormer && len(former) <= room && !still {
			values, room = append(values, former), room-len(former)
		}
	}
	h.values = values
	return slices.Clone(values)
}

// Values returns the present and the former values.
func (h *History) Values() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.values)
}
