package agents

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
)

const (
	// maxOwnFile, maxOwnBytes and maxOwnFiles bound what is brought from the user's home.
	maxOwnFile  = 8 << 20
	maxOwnBytes = 64 << 20
	maxOwnFiles = 5000
	// maxLeftOut is how many of the files that stay behind are named.
	maxLeftOut = 5
)

// Manifest makes a folder a skill, for every agent.
const Manifest = "SKILL.md"

// A File is one of the user's, with the path that it gets in the sandbox.
type File struct {
	Path, Content string
	Executable    bool
}

// A Collector gathers the user's own instructions and skills on the host. Logins, settings and conversations
// lie beside them, so it takes only Markdown files and the folders of skills. The zero value is ready.
type Collector struct {
	Files []File

	bytes   int64
	leftOut []string // each with its reason
}

// Notice names the files that were left out, or returns "".
func (c *Collector) Notice() string {
	count := len(c.leftOut)
	if count == 0 {
		return ""
	}
	return text.Line(fmt.Sprintf("Of the user's own instructions and skills, the sandbox lacks %s: %s.",
		text.Count(count, "file"), strings.Join(c.leftOut[:min(count, maxLeftOut)], ", ")))
}

// AddInstructions adds a file, and the Markdown files that it imports with @PATH.
func (c *Collector) AddInstructions(from, to, hostHome, home string) {
	if slices.ContainsFunc(c.Files, func(f File) bool { return f.Path == to }) || !c.add(from, to, "") {
		return
	}
	for _, match := range regexp.MustCompile(`(?:^|\s)@([^\s/]\S*\.md)\b`).FindAllStringSubmatch(c.Files[len(c.Files)-1].Content, -1) {
		source, target := filepath.Join(filepath.Dir(from), match[1]), path.Join(path.Dir(to), match[1])
		if name, inHome := strings.CutPrefix(match[1], "~/"); inHome {
			source, target = filepath.Join(hostHome, name), path.Join(home, name)
		}
		if tree.Within(target, home) || tree.Within(target, path.Dir(to)) {
			c.AddInstructions(source, target, hostHome, home)
		}
	}
}

// AddMarkdown adds the Markdown files in and below a folder.
func (c *Collector) AddMarkdown(from, to string) { c.addFolder(from, to, "", nil) }

// AddSkills adds each folder in a folder. A link could lead anywhere, so it counts only if it leads to a manifest.
func (c *Collector) AddSkills(from, to string) {
	for _, name := range c.list(from) {
		entry := filepath.Join(from, name)
		skill, err := filepath.EvalSymlinks(entry)
		if err != nil {
			continue
		}
		_, errManifest := os.Stat(filepath.Join(skill, Manifest))
		if info, err := os.Lstat(entry); err == nil && info.IsDir() || errManifest == nil {
			c.addFolder(skill, path.Join(to, name), skill, nil)
		}
	}
}

// addFolder follows links, with which many people keep these files in a repository. skill is as for
// [Collector.add], and above lists the folders that led here.
func (c *Collector) addFolder(from, to, skill string, above []string) {
	from, err := filepath.EvalSymlinks(from)
	if err != nil || slices.Contains(above, from) {
		return
	}
	if skill != "" && !tree.Within(from, skill) {
		c.leaveOut(from, "outside its skill")
		return
	}
	for _, name := range c.list(from) {
		source := filepath.Join(from, name)
		if info, err := os.Stat(source); err == nil && info.IsDir() {
			c.addFolder(source, path.Join(to, name), skill, append(above, from))
		} else if skill != "" || isMarkdown(name) {
			c.add(source, path.Join(to, name), skill)
		}
	}
}

// list leaves out hidden names, such as .env and .git, and what a package manager can make again.
func (c *Collector) list(folder string) (names []string) {
	entries, err := os.ReadDir(folder)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		c.leaveOut(folder, "unreadable")
	}
	for _, entry := range entries {
		if name := entry.Name(); !strings.HasPrefix(name, ".") && !slices.Contains([]string{"node_modules", "__pycache__", "venv"}, name) {
			names = append(names, name)
		}
	}
	return names
}

// add takes a Markdown file, or any file that really lies in the folder skill and holds no credential.
func (c *Collector) add(from, to, skill string) (added bool) {
	resolved, err := filepath.EvalSymlinks(from)
	if errors.Is(err, fs.ErrNotExist) {
		return false
	}
	info, errStat := os.Stat(resolved)
	switch {
	case err != nil || errStat != nil || !info.Mode().IsRegular():
		c.leaveOut(from, "unreadable")
	case !isMarkdown(resolved) && (skill == "" || !tree.Within(resolved, skill)):
		c.leaveOut(from, "a link to another kind of file")
	case namesCredentials(filepath.Base(resolved)):
		c.leaveOut(from, "named like a credential")
	case info.Size() > maxOwnFile || c.bytes+info.Size() > maxOwnBytes || len(c.Files) >= maxOwnFiles:
		c.leaveOut(from, "over the limit")
	default:
		content, err := os.ReadFile(resolved)
		if err != nil {
			c.leaveOut(from, "unreadable")
			return false
		}
		c.bytes += info.Size()
		c.Files = append(c.Files, File{Path: to, Content: string(content), Executable: info.Mode()&0o100 != 0})
		return true
	}
	return false
}

func (c *Collector) leaveOut(name, why string) { c.leftOut = append(c.leftOut, name+" ("+why+")") }

func isMarkdown(name string) bool { return strings.EqualFold(filepath.Ext(name), ".md") }

// namesCredentials goes by the names of data files, since a script or a page may well be about tokens.
func namesCredentials(name string) bool {
	name = strings.ToLower(name)
	extension := filepath.Ext(name)
	switch stem := strings.TrimSuffix(name, extension); extension {
	case ".env", ".pem", ".key", ".p12", ".pfx", ".jks":
		return true
	case "", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".txt", ".pickle":
		return stem == "auth" || strings.HasPrefix(stem, "id_") || strings.HasSuffix(stem, "account") || mask.NamesCredential(stem)
	}
	return strings.HasPrefix(name, ".")
}
