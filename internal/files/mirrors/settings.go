// Package mirrors finds out where the user's package managers get their packages. Nothing that it returns holds
// a user name, password or token.
//
// [Settings] reads the user's own files. It runs no program, so it is quick enough for each start of a sandbox.
// [Finder] asks the package managers themselves. That takes seconds, but it also finds their built-in registries
// and the settings of the whole machine, which a network policy needs.
package mirrors

import (
	"cmp"
	"encoding/json"
	"encoding/xml"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"sandbox-mcp/internal/files/envfile"
)

// Settings reads the files of the user's package managers. It is the user's environment, by name, which says
// where those files are and may override them.
type Settings map[string]string

// A File is a package manager's settings for a sandbox.
type File struct{ Path, Content string }

// InHome returns the absolute path for one in the home folder, which the XDG variables may have moved.
func (s Settings) InHome(name string) string {
	for prefix, variable := range map[string]string{
		".cache/": "XDG_CACHE_HOME", ".config/": "XDG_CONFIG_HOME", ".local/share/": "XDG_DATA_HOME", ".local/state/": "XDG_STATE_HOME",
	} {
		if rest, ok := strings.CutPrefix(name, prefix); ok && filepath.IsAbs(s[variable]) {
			return filepath.Join(s[variable], rest)
		}
	}
	if name == "" || !filepath.IsAbs(s["HOME"]) {
		return ""
	}
	return filepath.Join(s["HOME"], name)
}

// Files returns the settings for a sandbox with this home folder. The user's files also hold tokens, so each is written
// anew from a list of harmless keys, with the credentials removed from its addresses.
func (s Settings) Files(home string) []File {
	files := []File{
		{filepath.Join(home, ".config/go/env"), render(s.goSettings(), keptByGo)},
		{filepath.Join(home, ".npmrc"), render(s.npmSettings(), keptByNPM)},
		{filepath.Join(home, ".config/pip/pip.conf"), renderPip(s.pipSettings())},
		{filepath.Join(home, ".config/uv/uv.toml"), filterTOML[uvSettings](read(s.InHome(".config/uv/uv.toml")))},
		{filepath.Join(home, ".config/mise/config.toml"), filterMise(read(s.InHome(".config/mise/config.toml")))},
		{filepath.Join(s.cargoHome(), "config.toml"), filterTOML[cargoSettings](s.readCargo())},
		{filepath.Join(home, ".m2/settings.xml"), s.mavenSettings()},
	}
	files = slices.DeleteFunc(files, func(file File) bool { return file.Content == "" || !filepath.IsAbs(file.Path) })
	for i := range files {
		files[i].Content = scrub(files[i].Content)
	}
	return files
}

// MovedCaches returns the caches that the settings have moved, by the variable that would move each.
func (s Settings) MovedCaches() map[string]string {
	golang, npm := s.goSettings(), s.npmSettings()
	moved := map[string]string{
		"GOPATH": golang["GOPATH"], "GOMODCACHE": golang["GOMODCACHE"], "GOCACHE": golang["GOCACHE"],
		"npm_config_cache": npm["cache"], "npm_config_store_dir": npm["store-dir"],
	}
	if home := s["PNPM_HOME"]; home != "" && npm["store-dir"] == "" {
		moved["npm_config_store_dir"] = filepath.Join(home, "store")
	}
	for name, path := range moved {
		if rest, ok := strings.CutPrefix(path, "~/"); ok {
			moved[name] = filepath.Join(s["HOME"], rest)
		}
	}
	return moved
}

// LocalPaths returns the mirrors on this machine, and the certificates, that the settings refer to. The list may also
// hold web addresses and empty strings.
func (s Settings) LocalPaths() []string {
	pip := s.pipSettings()
	named := splitGoProxy(s.goSettings()["GOPROXY"])
	named = append(named, strings.Fields(pip["find-links"]+" "+pip["index-url"]+" "+pip["extra-index-url"])...)
	named = append(named, s.npmSettings()["cafile"])
	named = append(named, s.cargoPaths()...)
	for i := range named {
		named[i] = strings.TrimPrefix(named[i], "file://")
	}
	return named
}

// scrub removes the user, the password, the query and a token in the path from every address.
func scrub(text string) string {
	if !strings.Contains(text, "://") {
		return text
	}
	text = envfile.WithoutPathTokens(regexp.MustCompile(`://[^\s/]*@`).ReplaceAllString(text, "://"))
	return regexp.MustCompile(`(://[^\s?"'<]*)\?[^\s,|"'<]*`).ReplaceAllString(text, "$1")
}

// parsePairs reads lines of key=value. An indented line goes on with the value before, as in pip's files.
// With sections named, the others are passed over.
func parsePairs(text string, sections ...string) map[string]string {
	pairs, last, wanted := map[string]string{}, "", true
	for raw := range strings.Lines(text) {
		line := strings.TrimSpace(raw)
		key, value, isPair := strings.Cut(line, "=")
		switch {
		case line == "" || line[0] == '#' || line[0] == ';':
		case line[0] == '[':
			wanted, last = slices.Contains(sections, strings.Trim(line, "[]")), ""
		case !wanted:
		case last != "" && (raw[0] == ' ' || raw[0] == '\t') && (!isPair || strings.Contains(key, "://")):
			pairs[last] = strings.TrimSpace(pairs[last] + " " + line)
		case isPair:
			last = strings.TrimSpace(key)
			pairs[last] = strings.TrimSpace(value)
		}
	}
	return pairs
}

func render(pairs map[string]string, kept func(key string) bool) string {
	var text strings.Builder
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		if kept(key) && !strings.Contains(pairs[key], "\n") {
			fmt.Fprintf(&text, "%s=%s\n", key, pairs[key])
		}
	}
	return text.String()
}

// override lays variables such as PIP_INDEX_URL over a file's pairs.
func (s Settings) override(pairs map[string]string, prefix string) map[string]string {
	for name, value := range s {
		if key, ok := strings.CutPrefix(strings.ToLower(name), prefix); ok && value != "" {
			pairs[strings.ReplaceAll(key, "_", "-")] = value
		}
	}
	return pairs
}

func (s Settings) goSettings() map[string]string {
	pairs := parsePairs(read(cmp.Or(s["GOENV"], s.InHome(".config/go/env"))))
	for name, value := range s {
		if keptByGo(name) && value != "" {
			pairs[name] = value
		}
	}
	return pairs
}

func splitGoProxy(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == '|' })
}

func keptByGo(key string) bool {
	switch key {
	case "GOPROXY", "GONOPROXY", "GOPRIVATE", "GOSUMDB", "GONOSUMDB", "GOINSECURE", "GOVCS",
		"GOFLAGS", "GOTOOLCHAIN", "GO111MODULE", "GOEXPERIMENT", "GOAMD64", "GOARM64", "CGO_ENABLED":
		return true
	}
	return false
}

func (s Settings) npmSettings() map[string]string {
	path := cmp.Or(s["npm_config_userconfig"], s["NPM_CONFIG_USERCONFIG"], s.InHome(".npmrc"))
	return s.override(parsePairs(read(path)), "npm_config_")
}

func keptByNPM(key string) bool {
	switch key {
	case "replace-registry-host", "omit-lockfile-registry-resolved", "strict-ssl", "cafile", "prefer-offline", "offline",
		"ignore-scripts", "legacy-peer-deps", "save-exact", "save-prefix", "engine-strict", "audit", "fund", "update-notifier":
		return true
	}
	return isNPMRegistry(key)
}

func isNPMRegistry(key string) bool {
	return key == "registry" || strings.HasPrefix(key, "@") && strings.HasSuffix(key, ":registry")
}

func (s Settings) pipSettings() map[string]string {
	pairs := map[string]string{}
	for _, path := range []string{s.InHome(".pip/pip.conf"), s.InHome(".config/pip/pip.conf"), s["PIP_CONFIG_FILE"]} {
		for key, value := range parsePairs(read(path), "global", "install") {
			pairs[strings.ReplaceAll(key, "_", "-")] = value
		}
	}
	return s.override(pairs, "pip_")
}

func renderPip(pairs map[string]string) string {
	text := render(pairs, func(key string) bool {
		return slices.Contains([]string{
			"index-url", "extra-index-url", "find-links", "no-index", "trusted-host", "timeout", "disable-pip-version-check",
		}, key)
	})
	if text == "" {
		return ""
	}
	return "[global]\n" + text
}

func read(path string) string {
	content, _ := os.ReadFile(path) // Most users have few of these files.
	return string(content)
}

// These types list the keys that may enter a sandbox, since decoding drops all the others. A field has the type any if
// the tool accepts several forms for it.

type cargoSettings struct {
	Source map[string]struct {
		ReplaceWith   string `toml:"replace-with,omitempty"`
		Registry      string `toml:"registry,omitempty"`
		LocalRegistry string `toml:"local-registry,omitempty"`
		Directory     string `toml:"directory,omitempty"`
		Git           string `toml:"git,omitempty"`
		Branch        string `toml:"branch,omitempty"`
		Tag           string `toml:"tag,omitempty"`
		Rev           string `toml:"rev,omitempty"`
	} `toml:"source,omitempty"`
	Registries map[string]struct {
		Index    string `toml:"index,omitempty"`
		Protocol string `toml:"protocol,omitempty"`
	} `toml:"registries,omitempty"`
	Registry struct {
		Default string `toml:"default,omitempty"`
	} `toml:"registry,omitempty"`
	Build struct {
		Target      any   `toml:"target,omitempty"`
		Rustflags   any   `toml:"rustflags,omitempty"`
		Incremental *bool `toml:"incremental,omitempty"`
	} `toml:"build,omitempty"`
	Target map[string]struct {
		Linker    string `toml:"linker,omitempty"`
		Rustflags any    `toml:"rustflags,omitempty"`
	} `toml:"target,omitempty"`
	Net struct {
		Offline         bool `toml:"offline,omitempty"`
		GitFetchWithCLI bool `toml:"git-fetch-with-cli,omitempty"`
	} `toml:"net,omitempty"`
	HTTP struct {
		CAInfo string `toml:"cainfo,omitempty"`
	} `toml:"http,omitempty"`
}

func (s Settings) cargoHome() string { return cmp.Or(s["CARGO_HOME"], s.InHome(".cargo")) }

func (s Settings) readCargo() string {
	return cmp.Or(read(s.cargoHome()+"/config"), read(s.cargoHome()+"/config.toml"))
}

func (s Settings) cargoPaths() []string {
	var settings cargoSettings
	_ = toml.Unmarshal([]byte(s.readCargo()), &settings) // Cargo reports a bad file itself.
	paths := []string{settings.HTTP.CAInfo}
	for _, source := range settings.Source {
		paths = append(paths, source.Directory, source.LocalRegistry)
	}
	return paths
}

type uvSettings struct {
	IndexURL      string   `toml:"index-url,omitempty"`
	ExtraIndexURL []string `toml:"extra-index-url,omitempty"`
	NativeTLS     bool     `toml:"native-tls,omitempty"`
	Index         []struct {
		Name     string `toml:"name,omitempty"`
		URL      string `toml:"url"`
		Default  bool   `toml:"default,omitempty"`
		Explicit bool   `toml:"explicit,omitempty"`
	} `toml:"index,omitempty"`
}

// A miseVersion is what mise's shims choose a program by. A tool's other options, such as install_env, may hold secrets.
type miseVersion struct {
	Version string `json:"version" toml:"version,omitempty"`
	Prefix  string `json:"prefix" toml:"prefix,omitempty"`
	Ref     string `json:"ref" toml:"ref,omitempty"`
	Path    string `json:"path" toml:"path,omitempty"`
	Exe     string `json:"exe" toml:"exe,omitempty"`
	Bin     string `json:"bin" toml:"bin,omitempty"`
	BinPath string `json:"bin_path" toml:"bin_path,omitempty"`
}

// miseVersions are written as a text, a table, or a list of either.
type miseVersions []miseVersion

func (m *miseVersions) UnmarshalJSON(data []byte) (err error) {
	var one miseVersion
	switch data[0] {
	case '[':
		var each []miseVersions
		err = json.Unmarshal(data, &each)
		*m = slices.Concat(each...)
		return err
	case '{':
		err = json.Unmarshal(data, &one)
	default:
		err = json.Unmarshal(data, &one.Version)
	}
	*m = miseVersions{one}
	return err
}

// filterMise goes by way of JSON, whose decoder lets a type take several forms.
func filterMise(text string) string {
	var given struct{ Tools any }
	var kept struct {
		Tools map[string]miseVersions `toml:"tools"`
	}
	_ = toml.Unmarshal([]byte(text), &given) // A file that mise would refuse gives nothing.
	if encoded, _ := json.Marshal(given); json.Unmarshal(encoded, &kept) != nil || kept.Tools == nil {
		return ""
	}
	filtered, _ := toml.Marshal(kept) // What was decoded can be encoded.
	return string(filtered)
}

// filterTOML returns "" for a file that the tool itself would refuse.
func filterTOML[Kept any](text string) string {
	var kept Kept
	if text == "" || toml.Unmarshal([]byte(text), &kept) != nil || reflect.ValueOf(kept).IsZero() {
		return ""
	}
	filtered, _ := toml.Marshal(kept) // What was decoded can be encoded.
	return string(filtered)
}

type mavenSettings struct {
	XMLName         xml.Name `xml:"settings"`
	LocalRepository string   `xml:"localRepository,omitempty"`
	Offline         string   `xml:"offline,omitempty"`
	Mirrors         []struct {
		ID       string `xml:"id"`
		URL      string `xml:"url"`
		MirrorOf string `xml:"mirrorOf"`
	} `xml:"mirrors>mirror"`
	Profiles []struct {
		ID                 string            `xml:"id"`
		ActiveByDefault    string            `xml:"activation>activeByDefault,omitempty"`
		Repositories       []mavenRepository `xml:"repositories>repository"`
		PluginRepositories []mavenRepository `xml:"pluginRepositories>pluginRepository"`
	} `xml:"profiles>profile"`
	ActiveProfiles []string `xml:"activeProfiles>activeProfile"`
}

type mavenRepository struct {
	ID        string `xml:"id"`
	URL       string `xml:"url"`
	Releases  string `xml:"releases>enabled,omitempty"`
	Snapshots string `xml:"snapshots>enabled,omitempty"`
}

func (s Settings) readMaven() (settings mavenSettings, ok bool) {
	text := read(s.InHome(".m2/settings.xml"))
	ok = text != "" && xml.Unmarshal([]byte(text), &settings) == nil
	return settings, ok
}

func (s Settings) mavenSettings() string {
	settings, ok := s.readMaven()
	if !ok {
		return ""
	}
	filtered, _ := xml.MarshalIndent(settings, "", "  ") // What was decoded can be encoded.
	return string(filtered) + "\n"
}

// MavenRepository returns the folder of Maven's cache if the settings move it.
func (s Settings) MavenRepository() string {
	settings, _ := s.readMaven()
	return strings.ReplaceAll(strings.TrimSpace(settings.LocalRepository), "${user.home}", s["HOME"])
}
