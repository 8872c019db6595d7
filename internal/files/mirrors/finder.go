package mirrors

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/files/envfile"
)

const (
	// MaxAge is how long the package managers' answers are reused.
	MaxAge    = 24 * time.Hour
	cacheFile = "registries.json"
)

// A Finder asks npm, pip, go, cargo and Maven for their registries. One that is missing or fails reports none.
// It runs no program and reads no settings of the project, which may be hostile.
type Finder struct {
	Home, Project string
	StateDir      string // keeps the answers

	// HostPort returns an address's host and port as the policy spells them. An address that it refuses is left out.
	HostPort func(*url.URL) (string, error)
}

// Registries are what the package managers reported.
type Registries struct {
	Key   string            `json:"key"` // see [Finder.settingsKey]
	Time  time.Time         `json:"time"`
	Hosts []string          `json:"hosts"` // host:port
	Env   map[string]string `json:"env"`   // points a sandbox's npm, pip and go at the registries
}

// A query collects the answers of one package manager.
type query struct {
	Finder
	Registries
	path string // PATH, without the project's folders
}

// Find returns the stored answers if they are recent and the settings have not changed, and else asks again.
func (f Finder) Find(ctx context.Context) Registries {
	path, key := filepath.Join(f.StateDir, cacheFile), f.settingsKey()
	var found Registries
	if raw, err := os.ReadFile(path); err == nil && json.Unmarshal(raw, &found) == nil &&
		found.Key == key && time.Since(found.Time).Abs() < MaxAge {
		return found
	}
	found = f.askAll(ctx)
	found.Key, found.Time = key, time.Now()
	// The cache only saves time: one that cannot be written, or is read half written, means asking again.
	if raw, err := json.Marshal(found); err == nil && ctx.Err() == nil && os.MkdirAll(f.StateDir, 0o700) == nil {
		_ = os.WriteFile(path, raw, 0o600)
	}
	return found
}

// settingsKey changes when one of the package managers' usual variables or files does.
func (f Finder) settingsKey() string {
	hash := sha256.New()
	const version = 2 // of the rules for removing credentials
	fmt.Fprintln(hash, version, pathOutside(f.Project))
	for _, variable := range slices.Sorted(slices.Values(os.Environ())) {
		has := func(prefix string) bool { return strings.HasPrefix(strings.ToUpper(variable), prefix) }
		if slices.ContainsFunc([]string{"NPM_CONFIG_", "PIP_", "GOPROXY=", "GOSUMDB=", "GOENV=", "CARGO_", "MAVEN_"}, has) {
			fmt.Fprintln(hash, variable)
		}
	}
	for _, name := range []string{".npmrc", ".config/pip/pip.conf", ".pip/pip.conf", ".config/go/env", ".cargo/config.toml", ".cargo/registry/index", ".m2/settings.xml"} {
		if info, err := os.Stat(filepath.Join(f.Home, name)); err == nil {
			fmt.Fprintln(hash, name, info.Size(), info.ModTime().UnixNano())
		}
	}
	return fmt.Sprintf("%x", hash.Sum(nil))
}

func (f Finder) askAll(ctx context.Context) Registries {
	all, path := Registries{Env: map[string]string{}}, pathOutside(f.Project)
	var mu sync.Mutex
	var asking sync.WaitGroup
	for _, ask := range []func(*query, context.Context){(*query).npm, (*query).pip, (*query).golang, (*query).cargo, (*query).maven} {
		asking.Go(func() {
			q := &query{Finder: f, Registries: Registries{Env: map[string]string{}}, path: path}
			ask(q, ctx)
			mu.Lock()
			defer mu.Unlock()
			all.Hosts = append(all.Hosts, q.Hosts...)
			maps.Copy(all.Env, q.Env)
		})
	}
	asking.Wait()
	maps.DeleteFunc(all.Env, func(_, value string) bool { return value == "" })
	slices.Sort(all.Hosts)
	all.Hosts = slices.Compact(all.Hosts)
	return all
}

// pathOutside returns PATH without the folders that the project controls, such as its virtualenv.
func pathOutside(project string) string {
	folders := slices.DeleteFunc(filepath.SplitList(os.Getenv("PATH")), func(folder string) bool {
		resolved, err := filepath.EvalSymlinks(folder)
		inside := func(path string) bool { return strings.HasPrefix(path+"/", project+"/") }
		return err != nil || !filepath.IsAbs(folder) || inside(folder) || inside(resolved)
	})
	return strings.Join(folders, string(filepath.ListSeparator))
}

// run returns a program's output. It runs in /, where it finds no project's settings in any folder above.
func (q *query) run(ctx context.Context, program string, args ...string) string {
	for _, folder := range filepath.SplitList(q.path) {
		path, err := exec.LookPath(filepath.Join(folder, program))
		if err != nil {
			continue
		}
		cmd := exec.CommandContext(ctx, path, args...)
		cmd.Dir, cmd.WaitDelay = "/", time.Second
		cmd.Env = append(cmd.Environ(), "PATH="+q.path,
			"GOTOOLCHAIN=local", "RUSTUP_AUTO_INSTALL=0", "npm_config_update_notifier=false", "PIP_DISABLE_PIP_VERSION_CHECK=1", // no downloads
			"RUSTC_BOOTSTRAP=1") // `cargo config` is not yet stable
		out, _ := cmd.Output() // Maven, for one, may fail after it has said enough
		return string(out)
	}
	return ""
}

// add records a registry's host, and returns its URL without credentials, or "" if it is not on the web.
func (q *query) add(address string) string {
	u, err := url.Parse(strings.TrimPrefix(address, "sparse+"))
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") {
		return ""
	}
	host, err := q.HostPort(u)
	if err != nil {
		return ""
	}
	q.Hosts = append(q.Hosts, host)
	u.User, u.RawQuery = nil, ""
	return envfile.WithoutPathTokens(u.String())
}

// npm's JSON output leaves out a registry whose URL has a password, so this reads its text.
func (q *query) npm(ctx context.Context) {
	for key, value := range parsePairs(q.run(ctx, "npm", "config", "list", "--long")) {
		if isNPMRegistry(key) {
			q.Env["npm_config_"+key] = q.add(strings.Trim(value, `"`))
		}
	}
}

func (q *query) pip(ctx context.Context) {
	settings := parsePairs(q.run(ctx, "python3", "-m", "pip", "config", "list"))
	for key, value := range settings {
		settings[key] = strings.ReplaceAll(strings.Trim(value, `'"`), `\n`, " ")
	}
	for name, variable := range map[string]string{"index-url": "PIP_INDEX_URL", "extra-index-url": "PIP_EXTRA_INDEX_URL"} {
		var addresses []string
		for address := range strings.FieldsSeq(cmp.Or(settings[":env:."+name], settings["install."+name], settings["global."+name])) {
			addresses = append(addresses, q.add(address))
		}
		q.Env[variable] = strings.TrimSpace(strings.Join(addresses, " "))
	}
	// No command of pip's names its default index together with the host of that index's files.
	const script = "from pip._internal.models.index import PyPI as i; print(i.simple_url, 'https://' + i.file_storage_domain)"
	index, files, _ := strings.Cut(strings.TrimSpace(q.run(ctx, "python3", "-c", script)), " ")
	if q.Env["PIP_INDEX_URL"] == "" || strings.Contains(q.Env["PIP_INDEX_URL"]+" "+q.Env["PIP_EXTRA_INDEX_URL"], index) {
		q.add(index)
		q.add(files)
	}
}

func (q *query) golang(ctx context.Context) {
	var env struct{ GOPROXY, GOSUMDB string }
	if json.Unmarshal([]byte(q.run(ctx, "go", "env", "-json", "GOPROXY", "GOSUMDB")), &env) != nil {
		return
	}
	list := env.GOPROXY
	for _, address := range splitGoProxy(list) {
		if bare := q.add(withScheme(address)); bare != "" {
			list = strings.Replace(list, address, bare, 1)
		}
	}
	q.Env["GOPROXY"] = list
	// GOSUMDB is NAME[+KEY] [URL].
	database, address, _ := strings.Cut(env.GOSUMDB, " ")
	name, _, _ := strings.Cut(database, "+")
	bare := q.add(withScheme(cmp.Or(address, name)))
	if address != "" {
		database += " " + bare
	}
	q.Env["GOSUMDB"] = database
}

// withScheme reads an address as go does. Its keywords, such as direct and off, have no dot or colon.
func withScheme(address string) string {
	if strings.ContainsAny(address, ".:") && !strings.Contains(address, "://") {
		return "https://" + address
	}
	return address
}

func (q *query) cargo(ctx context.Context) {
	for line := range strings.Lines(q.run(ctx, "cargo", "-Zunstable-options", "config", "get")) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), " = ")
		if strings.HasSuffix(key, ".registry") || strings.HasSuffix(key, ".index") {
			q.add(strings.Trim(value, `"'`))
		}
	}
	// Cargo prints neither its default registry nor where any keeps its crates. It does record both
	// for each registry that it has used, in a folder named HOST-HASH.
	folder := filepath.Join(cmp.Or(os.Getenv("CARGO_HOME"), filepath.Join(q.Home, ".cargo")), "registry", "index")
	entries, _ := os.ReadDir(folder) // there is none until cargo has fetched something
	for _, entry := range entries {
		var index struct{ DL string }
		raw, err := os.ReadFile(filepath.Join(folder, entry.Name(), "config.json"))
		if end := strings.LastIndexByte(entry.Name(), '-'); err == nil && end > 0 && json.Unmarshal(raw, &index) == nil {
			q.add("https://" + entry.Name()[:end])
			q.add(index.DL)
		}
	}
}

// maven has an empty project validated offline. Its debug output names the repositories, mirrors applied.
func (q *query) maven(ctx context.Context) {
	const pom = "<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><artifactId>a</artifactId><version>1</version><packaging>pom</packaging></project>"
	folder, err := os.MkdirTemp("", "sandbox-mcp-maven-")
	if err != nil {
		return
	}
	defer os.RemoveAll(folder)
	// Without a .mvn of its own, Maven would look for one in the shared folders above.
	if os.Mkdir(filepath.Join(folder, ".mvn"), 0o700) != nil || os.WriteFile(filepath.Join(folder, "pom.xml"), []byte(pom), 0o600) != nil {
		return
	}
	for line := range strings.Lines(q.run(ctx, "mvn", "--batch-mode", "--offline", "-X", "--file", folder, "validate")) {
		if _, list, ok := strings.Cut(line, "] Repositories ("); ok {
			for _, repository := range strings.Split(list, "(")[1:] {
				if address, flags, _ := strings.Cut(repository, ","); !strings.Contains(flags, "blocked") {
					q.add(address)
				}
			}
		}
	}
}
