package native

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/files/envfile"
)

// machineSettings lists the files in which an administrator may leave a token for all users.
func (plan *mountPlan) machineSettings() []string {
	patterns := []string{
		"/etc/pip.conf", "/etc/xdg/pip/pip.conf", "/etc/uv/uv.toml", "/etc/conda/*condarc", "/etc/npmrc", "/etc/yarnrc", "/etc/gemrc",
		"/etc/gitconfig", "/etc/maven/settings.xml", "/etc/wgetrc", "/etc/environment", "/etc/profile.d/*",
		"/etc/apt/sources.list", "/etc/apt/sources.list.d/*", "/etc/apt/apt.conf", "/etc/apt/apt.conf.d/*prox*", "/etc/yum.repos.d/*",
	}
	var paths []string
	for _, pattern := range patterns {
		found, _ := filepath.Glob(pattern) // The patterns are well formed.
		paths = append(paths, found...)
	}
	// A tool also looks below the prefix that it was installed in.
	for _, bin := range filepath.SplitList(plan.variables["PATH"]) {
		for _, name := range []string{"etc/npmrc", "etc/gitconfig", "pip.conf", ".condarc"} {
			if path := filepath.Join(filepath.Dir(bin), name); filepath.IsAbs(path) && exists(path) {
				paths = append(paths, path)
			}
		}
	}
	for i := range paths {
		paths[i] = realPath(paths[i])
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// coverCredentials shows a copy without credentials in place of each of the machine's settings files that has some.
func (plan *mountPlan) coverCredentials() error {
	plan.forbidden = append(plan.forbidden, "/etc/apt/auth.conf", "/etc/apt/auth.conf.d", "/etc/netrc")
	var covers []mount
	for _, path := range plan.machineSettings() {
		info, err := os.Stat(path)
		if err != nil || !info.Mode().IsRegular() || !enclosing(plan.mounts, path).showsHost() ||
			withinAny(path, plan.hidden...) || within(path, plan.project) || withinAny(path, plan.forbidden...) {
			continue
		}
		content := read(path)
		clean := cleaned.of(path, content)
		if clean == content {
			continue
		}
		// A copy would show root's sandbox the rest of a file that it must not read.
		if os.Geteuid() == 0 && rootOnly(info) {
			plan.forbidden = append(plan.forbidden, path)
			continue
		}
		copied := plan.storageFor("settings", path)
		if err := os.WriteFile(copied, []byte(clean), 0o644); err != nil {
			return err
		}
		covers = append(covers, mount{Kind: readOnly, Source: copied, Target: path})
	}
	plan.add(covers...)
	return nil
}

// cleaned caches the result for each settings file, so that only a process's first sandbox waits for the search.
var cleaned cleanedFiles

type cleanedFiles struct{ byPath sync.Map }

func (c *cleanedFiles) of(path, content string) string {
	type file struct{ content, clean string }
	stored, _ := c.byPath.Load(path)
	last, _ := stored.(file)
	if last.content != content {
		last = file{content, withoutCredentials(content)}
		c.byPath.Store(path, last)
	}
	return last.clean
}

// credentialForms match a credential, with what stays of it in the first group.
var credentialForms = sync.OnceValue(func() []*regexp.Regexp {
	const name = `(?:token|secret|password|passwd|passphrase|_auth|(?:api|access|secret)[_-]?key)`
	return []*regexp.Regexp{
		regexp.MustCompile(`(https?://)[^\s/"']*@`),
		regexp.MustCompile(`(?i)(` + name + `(?:[ \t]*=|:|"[ \t])[ \t]*")[^"$\n][^"\n]*`),
		regexp.MustCompile(`(?i)(` + name + `(?:[ \t]*=|:)[ \t]*')[^'\n]+`),
		regexp.MustCompile(`(?i)(` + name + `(?:[ \t]*=[ \t]*|:[ \t]+))[^\s"'$(` + "`" + `][^\s"';]*`),
		regexp.MustCompile(`(?i)(<` + name + `>)[^<]+`),
		regexp.MustCompile(`(?i)(extraheader[ \t]*=).+`),
	}
})

// withoutCredentials empties the values, and so keeps a file's syntax whole.
func withoutCredentials(content string) string {
	var clean strings.Builder
	for line := range strings.Lines(content) {
		// Most lines have none of these, which spares each start the regular expressions.
		lower := strings.ToLower(line)
		has := func(word string) bool { return strings.Contains(lower, word) }
		if slices.ContainsFunc([]string{"://", "token", "secret", "pass", "_auth", "key", "extraheader"}, has) {
			for _, form := range credentialForms() {
				line = form.ReplaceAllString(line, "$1")
			}
			line = envfile.WithoutPathTokens(line)
		}
		clean.WriteString(line)
	}
	return clean.String()
}
