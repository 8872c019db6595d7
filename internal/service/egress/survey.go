package egress

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/envfile"
)

// surveyTimeout leaves room for a JVM to start on a busy machine.
const surveyTimeout = 30 * time.Second

// A survey is what the package managers reported. It holds no user name, password or token.
type survey struct {
	Key   string            `json:"key"`
	Time  time.Time         `json:"time"`
	Hosts []string          `json:"hosts"` // host:port
	Env   map[string]string `json:"env"`
}

// A surveyor asks one package manager. One that is missing or fails reports nothing.
type surveyor struct {
	survey
	home string
	path string // PATH, without the project's folders
}

func takeSurvey(ctx context.Context, places config.Places) survey {
	all, path := survey{Env: map[string]string{}}, pathOutside(places.Project)
	var mu sync.Mutex
	var asking sync.WaitGroup
	for _, ask := range []func(*surveyor, context.Context){(*surveyor).npm, (*surveyor).pip, (*surveyor).golang, (*surveyor).cargo, (*surveyor).maven} {
		asking.Go(func() {
			s := &surveyor{survey: survey{Env: map[string]string{}}, home: places.Home, path: path}
			ask(s, ctx)
			mu.Lock()
			defer mu.Unlock()
			all.Hosts = append(all.Hosts, s.Hosts...)
			maps.Copy(all.Env, s.Env)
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
func (s *surveyor) run(ctx context.Context, program string, args ...string) string {
	for _, folder := range filepath.SplitList(s.path) {
		path, err := exec.LookPath(filepath.Join(folder, program))
		if err != nil {
			continue
		}
		cmd := exec.CommandContext(ctx, path, args...)
		cmd.Dir, cmd.WaitDelay = "/", time.Second
		cmd.Env = append(cmd.Environ(), "PATH="+s.path,
			"GOTOOLCHAIN=local", "RUSTUP_AUTO_INSTALL=0", "npm_config_update_notifier=false", "PIP_DISABLE_PIP_VERSION_CHECK=1", // no downloads
			"RUSTC_BOOTSTRAP=1") // `cargo config` is not yet stable
		out, _ := cmd.Output() // Maven, for one, may fail after it has said enough
		return string(out)
	}
	return ""
}

// allow notes a registry's host, and returns its URL without credentials, or "" if it is not on the web.
func (s *surveyor) allow(address string) string {
	u, err := url.Parse(strings.TrimPrefix(address, "sparse+"))
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") {
		return ""
	}
	to, err := targetOf(u)
	if err != nil {
		return ""
	}
	s.Hosts = append(s.Hosts, to.String())
	u.User, u.RawQuery = nil, ""
	return envfile.WithoutPathTokens(u.String())
}

// npm's JSON output leaves out a registry whose URL has a password, so this reads its text.
func (s *surveyor) npm(ctx context.Context) {
	for line := range strings.Lines(s.run(ctx, "npm", "config", "list", "--long")) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), " = ")
		if key == "registry" || (strings.HasPrefix(key, "@") && strings.HasSuffix(key, ":registry")) {
			s.Env["npm_config_"+key] = s.allow(strings.Trim(value, `"`))
		}
	}
}

func (s *surveyor) pip(ctx context.Context) {
	settings := map[string]string{}
	for line := range strings.Lines(s.run(ctx, "python3", "-m", "pip", "config", "list")) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		settings[key] = strings.ReplaceAll(strings.Trim(value, `'"`), `\n`, " ")
	}
	for name, variable := range map[string]string{"index-url": "PIP_INDEX_URL", "extra-index-url": "PIP_EXTRA_INDEX_URL"} {
		var addresses []string
		for address := range strings.FieldsSeq(cmp.Or(settings[":env:."+name], settings["install."+name], settings["global."+name])) {
			addresses = append(addresses, s.allow(address))
		}
		s.Env[variable] = strings.TrimSpace(strings.Join(addresses, " "))
	}
	// No command of pip's names its default index together with the host of that index's files.
	const script = "from pip._internal.models.index import PyPI as i; print(i.simple_url, 'https://' + i.file_storage_domain)"
	index, files, _ := strings.Cut(strings.TrimSpace(s.run(ctx, "python3", "-c", script)), " ")
	if s.Env["PIP_INDEX_URL"] == "" || strings.Contains(s.Env["PIP_INDEX_URL"]+" "+s.Env["PIP_EXTRA_INDEX_URL"], index) {
		s.allow(index)
		s.allow(files)
	}
}

func (s *surveyor) golang(ctx context.Context) {
	var env struct{ GOPROXY, GOSUMDB string }
	if json.Unmarshal([]byte(s.run(ctx, "go", "env", "-json", "GOPROXY", "GOSUMDB")), &env) != nil {
		return
	}
	list := env.GOPROXY
	for _, address := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == '|' }) {
		if bare := s.allow(withScheme(address)); bare != "" {
			list = strings.Replace(list, address, bare, 1)
		}
	}
	s.Env["GOPROXY"] = list
	// GOSUMDB is NAME[+KEY] [URL].
	database, address, _ := strings.Cut(env.GOSUMDB, " ")
	name, _, _ := strings.Cut(database, "+")
	if bare := s.allow(withScheme(cmp.Or(address, name))); address != "" {
		database += " " + bare
	}
	s.Env["GOSUMDB"] = database
}

// withScheme reads an address as go does. Its keywords, such as direct and off, have no dot or colon.
func withScheme(address string) string {
	if strings.ContainsAny(address, ".:") && !strings.Contains(address, "://") {
		return "https://" + address
	}
	return address
}

func (s *surveyor) cargo(ctx context.Context) {
	for line := range strings.Lines(s.run(ctx, "cargo", "-Zunstable-options", "config", "get")) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), " = ")
		if strings.HasSuffix(key, ".registry") || strings.HasSuffix(key, ".index") {
			s.allow(strings.Trim(value, `"'`))
		}
	}
	// Cargo prints neither its default registry nor where any keeps its crates. It does record both
	// for each registry that it has used, in a folder named HOST-HASH.
	folder := filepath.Join(cmp.Or(os.Getenv("CARGO_HOME"), filepath.Join(s.home, ".cargo")), "registry", "index")
	entries, _ := os.ReadDir(folder) // there is none until cargo has fetched something
	for _, entry := range entries {
		var index struct{ DL string }
		raw, err := os.ReadFile(filepath.Join(folder, entry.Name(), "config.json"))
		if end := strings.LastIndexByte(entry.Name(), '-'); err == nil && end > 0 && json.Unmarshal(raw, &index) == nil {
			s.allow("https://" + entry.Name()[:end])
			s.allow(index.DL)
		}
	}
}

// maven has an empty project validated offline. Its debug output names the repositories, mirrors applied.
func (s *surveyor) maven(ctx context.Context) {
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
	for line := range strings.Lines(s.run(ctx, "mvn", "--batch-mode", "--offline", "-X", "--file", folder, "validate")) {
		if _, list, ok := strings.Cut(line, "] Repositories ("); ok {
			for _, repository := range strings.Split(list, "(")[1:] {
				if address, flags, _ := strings.Cut(repository, ","); !strings.Contains(flags, "blocked") {
					s.allow(address)
				}
			}
		}
	}
}
