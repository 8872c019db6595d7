package gitrepo

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// The headers in which a sandbox's git says which remote it means, and proves that it is in the sandbox.
const (
	RemoteNameHeader = "Git-Remote-Name"
	RemoteURLHeader  = "Git-Remote-Url"
	RemoteKeyHeader  = "Git-Remote-Key"
)

const (
	// helper is the name of the remote helper in a sandbox, and of the one remote of a [Mirror].
	helper = "sandbox-mcp"
	// remotesIndex includes each of the other [Remotes.Files] for the repositories that it applies to.
	remotesIndex = "remotes"

	maxSubmoduleDepth = 8
)

// Remotes are those of a project, and of the submodules that the user has checked out in it.
type Remotes []repositoryRemotes

type repositoryRemotes struct {
	top     string   // the project
	dir     string   // its checkout on the host
	gitDirs []string // where its git folder may be in a workspace, from the root
	names   []string
	urls    []string // as they are written, without credentials

	shared *sharedSource // in place of top, dir and urls, for a team's source
}

// findRemotes returns the remotes of the repository at top, and the further files that they were read from.
func findRemotes(top string, own config) (found Remotes, files []string) {
	var visit func(dir string, settings config, gitDirs []string, depth int)
	visit = func(dir string, settings config, gitDirs []string, depth int) {
		r := repositoryRemotes{top: top, dir: dir, gitDirs: gitDirs}
		for _, s := range settings {
			if s.section == "remote" && (s.key == "url" || s.key == "pushurl") && s.subsection != "" && !isWithin(top, dir, s.value) {
				r.names, r.urls = append(r.names, s.subsection), append(r.urls, scrubURLs(s.value))
			}
		}
		if len(r.names) > 0 {
			r.names = slices.Compact(slices.Sorted(slices.Values(r.names)))
			found = append(found, r)
		}
		// Anybody may have written .gitmodules, so it only says where to look for a repository that the user has cloned.
		modules, _ := parseConfig(readHostFile(filepath.Join(dir, ".gitmodules")))
		for _, s := range modules {
			if s.section != "submodule" || s.key != "path" || depth == maxSubmoduleDepth {
				continue
			}
			checkout := filepath.Join(dir, s.value)
			at, inside := beneath(top, checkout)
			if !inside || len(checkout) <= len(dir) || resolved(checkout) != checkout {
				continue
			}
			gitDir, places := filepath.Join(checkout, ".git"), []string{at + "/.git"}
			if target, ok := strings.CutPrefix(readHostFile(gitDir), "gitdir: "); ok {
				gitDir = pointsTo(checkout, target)
				if place, inside := beneath(top, gitDir); inside {
					places = append(places, place)
				}
			}
			file := filepath.Join(gitDir, "config")
			if !slices.Contains(files, file) {
				files = append(files, file)
				inner, _ := parseConfig(readHostFile(file))
				visit(checkout, inner, places, depth+1)
			}
		}
	}
	visit(top, own, []string{".git"}, 0)
	return found, files
}

// isWithin reports whether a remote of the repository at dir is a folder of the project at top. The sandbox has its own
// copy of such a remote, and could change the hooks of the host's through an apply.
func isWithin(top, dir, address string) bool {
	if host, _ := hostOf(address); host != "" {
		return false
	}
	_, inside := beneath(top, resolved(expandPath(dir, strings.TrimPrefix(address, "file://"))))
	return inside
}

// hostOf returns where a git URL leads, or "" for a path.
func hostOf(address string) (host string, port int) {
	if transport, rest, ok := strings.Cut(address, "::"); ok && !strings.ContainsAny(transport, "/[") {
		address = rest
	}
	if strings.Contains(address, "://") {
		u, err := url.Parse(scrubURLs(address))
		if err != nil || u.Scheme == "file" {
			return "", 0
		}
		port, _ = strconv.Atoi(u.Port())
		return u.Hostname(), cmp.Or(port, map[string]int{"https": 443, "http": 80, "git": 9418}[u.Scheme], 22)
	}
	end := strings.IndexByte(address, ':')
	if bracket := strings.Index(address, "]:"); bracket >= 0 {
		end = bracket + 1
	}
	if end <= 0 || strings.Contains(address[:end], "/") {
		return "", 0
	}
	return strings.Trim(address[strings.LastIndexByte(address[:end], '@')+1:end], "[]"), 22
}

// Files returns, by name, the files of settings that make git hand these remotes to a helper. They must be put in one
// folder. They apply only to the project's repositories in the workspace at root, and leave the remotes' URLs as they
// are, so that git's messages and merge commits name the real ones.
func (rs Remotes) Files(root string) map[string][]byte {
	if len(rs) == 0 {
		return nil
	}
	files := map[string][]byte{}
	index := config{newSetting("protocol."+helper+".allow", "always")}
	literal := strings.NewReplacer("*", `\*`, "?", `\?`, "[", `\[`, `\`, `\\`, "\n", "?")
	for _, r := range rs {
		// Most submodules have the same names for their remotes, and share a file.
		name := remotesIndex + "-" + strconv.Itoa(slices.IndexFunc(rs, func(other repositoryRemotes) bool { return slices.Equal(other.names, r.names) }))
		own := config{newSetting("protocol.version", "2")}
		for _, remote := range r.names {
			own = append(own, setting{section: "remote", subsection: remote, key: "vcs", value: helper})
		}
		files[name] = own.encode()
		for _, gitDir := range r.gitDirs {
			pattern := "gitdir:" + literal.Replace(path.Join(root, gitDir))
			for _, condition := range []string{pattern, pattern + "/worktrees/*"} {
				index = append(index, setting{section: "includeif", subsection: condition, key: "path", value: name})
			}
		}
	}
	files[remotesIndex] = index.encode()
	return files
}

// HelperSettings returns a value for GIT_CONFIG_PARAMETERS that includes the [Remotes.Files] in folder, and defines the
// helper. That is an alias for git's own HTTP helper, pointed at address, so an image needs no further program.
func HelperSettings(folder, address, key string) string {
	base := "http://" + address + "/"
	header := "http." + base + ".extraHeader="
	settings := []string{
		"include.path=" + path.Join(folder, remotesIndex),
		fmt.Sprintf(`alias.remote-%s=!f() { exec git -c "%s%s: $1" -c "%[2]s%[4]s: $2" remote-http "$1" %s; }; f`, helper, header, RemoteNameHeader, RemoteURLHeader, base),
		"http." + base + ".proxy=",
	}
	if key != "" {
		settings = append(settings, header+RemoteKeyHeader+": "+key)
	}
	for i, s := range settings {
		settings[i] = shellQuote(s)
	}
	return strings.Join(settings, " ")
}

// A Remote is one URL of one of the project's remotes, as the user's git would use it.
type Remote struct {
	Name string
	URL  string // without credentials
	Host string // "" for a path
	Port int

	dir      string        // the checkout that has it
	address  string        // the URL with its credentials
	settings config        // all that apply in dir
	shared   *sharedSource // nil for a remote of the project's
}

// Find returns the remote that a sandbox's git means by a name and a URL. Those only choose among what the host's
// configuration has now, and nothing of them is used further.
func (rs Remotes) Find(ctx context.Context, name, address string, push bool) (Remote, error) {
	address = scrubURLs(address)
	named := slices.DeleteFunc(slices.Clone(rs), func(r repositoryRemotes) bool { return !slices.Contains(r.names, name) })
	if i := slices.IndexFunc(named, func(r repositoryRemotes) bool { return slices.Contains(r.urls, address) }); i >= 0 {
		named = named[i : i+1]
	}
	for _, r := range named {
		if r.shared != nil {
			return r.shared.remote(address)
		}
		args := []string{"remote", "get-url", "--all"}
		if push {
			args = append(args, "--push")
		}
		out, err := inProject(r.dir).run(ctx, append(args, "--", name)...)
		if err != nil {
			return Remote{}, errs.Unavailable.Errorf("git on the host cannot read the project's remote %s: %w", name, err)
		}
		loaded, err := listConfig(ctx, r.dir)
		if err != nil {
			return Remote{}, err
		}
		// The sandbox lacks the user's global insteadOf rules, so it may name a URL as it is written.
		rewritten, written := strings.Split(out, "\n"), loaded.values("remote", name, "url")
		if own := loaded.values("remote", name, "pushurl"); push && len(own) > 0 {
			written = own
		}
		for i, used := range rewritten {
			matches := scrubURLs(used) == address || len(written) == len(rewritten) && scrubURLs(written[i]) == address
			if matches && !isWithin(r.top, r.dir, used) {
				host, port := hostOf(used)
				return Remote{Name: name, URL: scrubURLs(used), Host: host, Port: port, dir: r.dir, address: used, settings: loaded.config}, nil
			}
		}
	}
	const shown = 200
	return Remote{}, errs.NotFound.Errorf("the project has no remote %q at %q, and only its own are reached with the user's credentials; "+
		"set its URL back, pull if the user has changed it, or ask them to add it in the project", text.Shorten(name, shown), text.Shorten(address, shown))
}

// values returns every value of a key, in order.
func (c config) values(section, subsection, key string) (values []string) {
	for _, s := range c {
		if s.section == section && s.subsection == subsection && s.key == key {
			values = append(values, s.value)
		}
	}
	return values
}
