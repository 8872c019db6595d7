// Package mirrors finds out where the user's package managers get their packages. Nothing that it returns holds
// a user name, password or token.
//
// [Settings] reads the user's own files. It runs no program, so it is quick enough for each start of a sandbox.
// [Finder] asks the package managers themselves. That takes seconds, but it also finds their built-in registries
// and the settings of the whole machine, which a network policy needs.
package mirrors

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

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
