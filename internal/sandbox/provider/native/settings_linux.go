package native

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/support/text"
)

// A cache is found by the address of its mirror, so a sandbox needs the user's settings to use it. Those
// files also hold tokens. Each is therefore written anew, from a list of keys, with addresses scrubbed.

type settingsFile struct {
	path    string // inside
	content string
}

// writeSettings runs before each start, and writes the files that are missing or blank: they are not
// synced, and a tool that lost its settings would turn to another registry.
func (v *view) writeSettings() (err error) {
	for _, file := range v.settingsFiles() {
		dir, _ := filepath.Rel(string(v.folder), v.private(filepath.Dir(file.path))) // It lies in the folder.
		top, below, _ := strings.Cut(filepath.Join(dir, filepath.Base(file.path)), "/")
		err = errors.Join(err, writeIfBlank(v.folder.Path(top), below, file.content))
	}
	return err
}

// writeIfBlank stays within dir, whatever links commands have made there.
func writeIfBlank(dir, name, content string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if info, err := root.Lstat(name); err == nil {
		if !info.Mode().IsRegular() || info.Size() > int64(len(content)) {
			return nil
		}
		if kept, err := root.ReadFile(name); err != nil || !text.Blank(kept) {
			return err
		}
	}
	if err := root.MkdirAll(filepath.Dir(name), 0o700); err != nil {
		return err
	}
	return root.WriteFile(name, []byte(content), 0o600)
}

func (v *view) settingsFiles() []settingsFile {
	home := v.variables["HOME"]
	files := []settingsFile{
		{filepath.Join(home, ".config/go/env"), render(v.goSettings(), keptByGo)},
		{filepath.Join(home, ".npmrc"), render(v.npmSettings(), keptByNPM)},
		{filepath.Join(home, ".config/pip/pip.conf"), renderPip(v.pipSettings())},
		{filepath.Join(home, ".config/uv/uv.toml"), filterTOML[uvSettings](read(v.inHome(".config/uv/uv.toml")))},
		{filepath.Join(home, ".config/mise/config.toml"), filterMise(read(v.inHome(".config/mise/config.toml")))},
		{filepath.Join(v.cargoHome(), "config.toml"), filterTOML[cargoSettings](v.readCargo())},
		{filepath.Join(home, ".m2/settings.xml"), v.mavenSettings()},
	}
	files = slices.DeleteFunc(files, func(file settingsFile) bool { return file.content == "" || !filepath.IsAbs(file.path) })
	for i := range files {
		files[i].content = scrub(files[i].content)
	}
	return files
}

// movedPlaces returns the caches that a tool's settings have moved, by the variables of [places].
func (v *view) movedPlaces() map[string]string {
	golang, npm := v.goSettings(), v.npmSettings()
	moved := map[string]string{
		"GOPATH": golang["GOPATH"], "GOMODCACHE": golang["GOMODCACHE"], "GOCACHE": golang["GOCACHE"],
		"npm_config_cache": npm["cache"], "npm_config_store_dir": npm["store-dir"],
	}
	if home := v.host["PNPM_HOME"]; home != "" && npm["store-dir"] == "" {
		moved["npm_config_store_dir"] = filepath.Join(home, "store")
	}
	for name, path := range moved {
		if rest, ok := strings.CutPrefix(path, "~/"); ok {
			moved[name] = filepath.Join(v.host["HOME"], rest)
		}
	}
	return moved
}

// namedInSettings returns the mirrors on this machine, and the certificates, that the generated settings
// refer to. Some of the strings are addresses rather than paths.
func (v *view) namedInSettings() []string {
	pip := v.pipSettings()
	named := strings.FieldsFunc(v.goSettings()["GOPROXY"], func(r rune) bool { return r == ',' || r == '|' })
	named = append(named, strings.Fields(pip["find-links"]+" "+pip["index-url"]+" "+pip["extra-index-url"])...)
	named = append(named, v.npmSettings()["cafile"])
	named = append(named, v.cargoPaths()...)
	for i := range named {
		named[i] = strings.TrimPrefix(named[i], "file://")
	}
	return named
}

func read(path string) string {
	content, _ := os.ReadFile(path) // Most users have few of these files.
	return string(content)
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
func (v *view) override(pairs map[string]string, prefix string) map[string]string {
	for name, value := range v.host {
		if key, ok := strings.CutPrefix(strings.ToLower(name), prefix); ok && value != "" {
			pairs[strings.ReplaceAll(key, "_", "-")] = value
		}
	}
	return pairs
}

func (v *view) goSettings() map[string]string {
	pairs := parsePairs(read(cmp.Or(v.host["GOENV"], v.inHome(".config/go/env"))))
	for name, value := range v.host {
		if keptByGo(name) && value != "" {
			pairs[name] = value
		}
	}
	return pairs
}

func keptByGo(key string) bool {
	switch key {
	case "GOPROXY", "GONOPROXY", "GOPRIVATE", "GOSUMDB", "GONOSUMDB", "GOINSECURE", "GOVCS",
		"GOFLAGS", "GOTOOLCHAIN", "GO111MODULE", "GOEXPERIMENT", "GOAMD64", "GOARM64", "CGO_ENABLED":
		return true
	}
	return false
}

func (v *view) npmSettings() map[string]string {
	path := cmp.Or(v.host["npm_config_userconfig"], v.host["NPM_CONFIG_USERCONFIG"], v.inHome(".npmrc"))
	return v.override(parsePairs(read(path)), "npm_config_")
}

func keptByNPM(key string) bool {
	switch key {
	case "registry", "replace-registry-host", "omit-lockfile-registry-resolved", "strict-ssl", "cafile", "prefer-offline", "offline",
		"ignore-scripts", "legacy-peer-deps", "save-exact", "save-prefix", "engine-strict", "audit", "fund", "update-notifier":
		return true
	}
	return strings.HasPrefix(key, "@") && strings.HasSuffix(key, ":registry")
}

func (v *view) pipSettings() map[string]string {
	pairs := map[string]string{}
	for _, path := range []string{v.inHome(".pip/pip.conf"), v.inHome(".config/pip/pip.conf"), v.host["PIP_CONFIG_FILE"]} {
		for key, value := range parsePairs(read(path), "global", "install") {
			pairs[strings.ReplaceAll(key, "_", "-")] = value
		}
	}
	return v.override(pairs, "pip_")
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
