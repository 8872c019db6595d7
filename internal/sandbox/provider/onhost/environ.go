package onhost

import (
	"maps"
	"os"
	"slices"
	"strings"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Variables are an environment, by name.
type Variables map[string]string

// ParseVariables reads NAME=value pairs, or with nil this process's environment.
func ParseVariables(environ []string) Variables {
	if environ == nil {
		environ = os.Environ()
	}
	variables := make(Variables, len(environ))
	for _, pair := range environ {
		if name, value, ok := strings.Cut(pair, "="); ok {
			variables[name] = value
		}
	}
	return variables
}

// Harmless returns the variables that may enter a sandbox: PATH, the user's name, the locale, the
// terminal, and where toolchains are and which version of them to use.
func (v Variables) Harmless() Variables {
	kept := Variables{"PATH": defaultPath}
	for name, value := range v {
		if value != "" && harmless(name) {
			kept[name] = value
		}
	}
	return kept
}

// harmless lists every name. A pattern such as LC_* would be unsafe, because ssh users carry secrets in such variables.
func harmless(name string) bool {
	switch name {
	case "PATH", "HOME", "USER", "LOGNAME", "SHELL", "TZ", "TERM", "COLORTERM",
		"LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME",
		"LOCALE_ARCHIVE", "SSL_CERT_FILE", "SSL_CERT_DIR", "NIX_SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS",
		"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT",
		"GOROOT", "GOPATH", "GOMODCACHE", "GOCACHE",
		"CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN",
		"NVM_DIR", "VOLTA_HOME", "PNPM_HOME", "FNM_DIR", "PLAYWRIGHT_BROWSERS_PATH",
		"PYENV_ROOT", "PYENV_VERSION", "VIRTUAL_ENV", "CONDA_PREFIX", "PIPX_HOME", "PIP_CACHE_DIR",
		"UV_CACHE_DIR", "UV_PYTHON_INSTALL_DIR", "UV_TOOL_DIR",
		"JAVA_HOME", "MAVEN_HOME", "M2_HOME", "GRADLE_HOME", "GRADLE_USER_HOME", "SDKMAN_DIR", "ANDROID_HOME",
		"RBENV_ROOT", "RBENV_VERSION", "DOTNET_ROOT", "ASDF_DIR", "ASDF_DATA_DIR", "MISE_DATA_DIR", "MISE_STATE_DIR",
		"HOMEBREW_PREFIX", "DEVELOPER_DIR", "SDKROOT":
		return true
	}
	return false
}

// Environ returns sorted NAME=value pairs.
func (v Variables) Environ() []string {
	pairs := make([]string, 0, len(v))
	for _, name := range slices.Sorted(maps.Keys(v)) {
		pairs = append(pairs, name+"="+v[name])
	}
	return pairs
}
