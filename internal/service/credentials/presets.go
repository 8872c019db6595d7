package credentials

import (
	"bytes"
	"encoding/json"
	"net/http"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
)

// gitHub is the public service. Any other host with its preset is a GitHub Enterprise Server, whose API is below /api.
const gitHub = "github.com:443"

// moreAddresses returns the other hosts that a preset gives the credential to.
func moreAddresses(credential config.Credential) []string {
	if credential.Preset == config.PresetGitHub && credential.Address() == gitHub {
		return []string{"api.github.com:443", "uploads.github.com:443"}
	}
	return nil
}

// presetVariables returns the variables without which the service's own client would take itself for logged out.
func presetVariables(credential config.Credential) []string {
	switch {
	case credential.Preset == config.PresetNPM:
		return []string{"NPM_TOKEN", "npm_config_//" + strings.TrimSuffix(credential.Address(), ":443") + "/:_authToken"}
	case credential.Preset != config.PresetGitHub:
		return nil
	case credential.Address() == gitHub:
		return []string{"GH_TOKEN", "GITHUB_TOKEN"}
	}
	return []string{"GH_ENTERPRISE_TOKEN"}
}

// servesGit reports whether a path is outside GitHub's API, where it takes only Basic authentication.
func (s site) servesGit(urlPath string) bool {
	return s.Preset == config.PresetGitHub && s.address == s.Address() && (s.address == gitHub || !strings.HasPrefix(urlPath, "/api/"))
}

// onlyReads reports whether a request changes nothing. A preset knows which POST requests of its service are reads.
func (s site) onlyReads(r *request) bool {
	if slices.Contains([]string{http.MethodGet, http.MethodHead, http.MethodOptions}, r.Method) {
		return true
	}
	if r.Method != http.MethodPost || r.URL.RawQuery != "" || r.URL.RawPath != "" || strings.ContainsAny(r.URL.Path, `%;\?#`) {
		return false
	}
	is := func(patterns ...string) bool {
		return slices.ContainsFunc(patterns, func(pattern string) bool {
			matched, _ := path.Match(pattern, r.URL.Path) // the patterns are well formed
			return matched
		})
	}
	switch {
	case s.Preset == config.PresetNPM:
		// The registry may be below a path of its own.
		_, call, _ := strings.Cut(r.URL.Path, "/-/npm/v1/security/")
		return slices.Contains([]string{"advisories/bulk", "audits", "audits/quick"}, call)
	case s.Preset != config.PresetGitHub:
		return false
	case !s.servesGit(r.URL.Path):
		query, ok := r.jsonText("query")
		// GraphQL has one spelling for the word, and no other way to write.
		return is("/graphql", "/api/graphql") && ok && !strings.Contains(query, "mutation")
	case is("/*/*/info/lfs/objects/batch"):
		operation, _ := r.jsonText("operation")
		return operation == "download"
	case is("/*/*/git-receive-pack"):
		return string(r.head) == "0000" // git tries its credentials so before a large push
	}
	return is("/*/*/git-upload-pack")
}

// jsonText returns a member of the JSON object in the body. It fails unless every server would read the same.
func (r *request) jsonText(name string) (value string, ok bool) {
	types := r.Header.Values("Content-Type")
	isJSON := len(types) == 1 && slices.Contains([]string{"application/json", "application/vnd.git-lfs+json"}, r.mediaType())
	if !isJSON || !r.whole || !json.Valid(r.head) {
		return "", false
	}
	decoder := json.NewDecoder(bytes.NewReader(r.head))
	if open, _ := decoder.Token(); open != json.Delim('{') {
		return "", false
	}
	for decoder.More() {
		var member json.RawMessage
		key, _ := decoder.Token() // the JSON is valid
		_ = decoder.Decode(&member)
		if !strings.EqualFold(key.(string), name) {
			continue
		}
		if ok || key != name || json.Unmarshal(member, &value) != nil {
			return "", false
		}
		ok = true
	}
	return value, ok
}
