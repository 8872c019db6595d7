package codex

import (
	"cmp"
	"context"
	"crypto/rand"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"mvdan.cc/sh/v3/syntax"

	"sandbox-mcp/internal/cli/launch"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/service"
)

// skills makes the user's skills readable in the sandbox. Codex lists them with their paths on the host, and the model
// then reads them with a command. So a folder of skills is copied in when a command first names it, and the command is
// given the copy's path.
type skills struct {
	launch  *launch.Launch
	folders []skillFolder
	copies  string // the sandbox's folder in which each copy has its path from the host

	mu sync.Mutex // held while a folder is copied
}

type skillFolder struct {
	path    string
	mention *regexp.Regexp // matches a word that starts with the path, which is its group
}

func findSkills(l *launch.Launch, codexHome string) *skills {
	paths := []string{filepath.Join(codexHome, "skills"), filepath.Join(l.Places.Home, ".agents", "skills")}
	plugins, _ := filepath.Glob(filepath.Join(codexHome, "plugins", "cache", "*", "*")) // A bad pattern finds none.
	s := &skills{launch: l, copies: "/tmp/skills-" + strings.ToLower(rand.Text()[:6])}
	for _, folder := range append(paths, plugins...) {
		if tree.Within(folder, l.Places.Project) {
			continue // The workspace has it.
		}
		spellings := regexp.QuoteMeta(folder)
		if inHome, ok := strings.CutPrefix(folder, l.Places.Home+"/"); ok {
			spellings += `|(?:~|\$HOME|\$\{HOME\})/` + regexp.QuoteMeta(inHome)
		}
		s.folders = append(s.folders, skillFolder{folder, regexp.MustCompile(`^["']?(` + spellings + `)(?:$|[/"'])`)})
	}
	return s
}

// redirect returns the path of the copy for a path or a shell word that is in a folder of skills, and any other as it is.
func (s *skills) redirect(ctx context.Context, word string) string {
	for _, folder := range s.folders {
		if at := folder.mention.FindStringSubmatchIndex(word); at != nil && s.provide(ctx, folder.path) {
			return word[:at[2]] + s.copies + folder.path + word[at[3]:]
		}
	}
	return word
}

// redirectArguments redirects the arguments of the commands in a line. Other text stays, such as a here-document.
func (s *skills) redirectArguments(ctx context.Context, line string) string {
	script, err := syntax.NewParser().Parse(strings.NewReader(line), "")
	if err != nil {
		return line // The policy reports it.
	}
	var words []*syntax.Word
	for node := range syntax.Preorder(script) {
		if command, ok := node.(*syntax.CallExpr); ok {
			words = append(words, command.Args...)
		}
	}
	slices.SortFunc(words, func(a, b *syntax.Word) int { return cmp.Compare(a.Pos().Offset(), b.Pos().Offset()) })
	var changed strings.Builder
	var done uint
	for _, word := range words {
		from, to := word.Pos().Offset(), word.End().Offset()
		if redirected := s.redirect(ctx, line[from:to]); from >= done && redirected != line[from:to] {
			changed.WriteString(line[done:from] + redirected)
			done = to
		}
	}
	return changed.String() + line[done:]
}

// provide copies a folder unless the sandbox still has the copy, and reports whether it has one now.
func (s *skills) provide(ctx context.Context, folder string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	svc := s.launch.Service
	if _, err := svc.Stat(ctx, s.launch.Caller, s.copies+folder, true); err == nil {
		return true
	}
	// The user's own settings name these folders, so the copy is the user's doing.
	user := s.launch.Caller
	user.User = true
	copied := false
	entries, _ := os.ReadDir(folder) // The command then reports what is missing.
	// One by one, so that a skill that is a link arrives as its content.
	for _, entry := range entries {
		from := filepath.Join(folder, entry.Name())
		if _, err := svc.CopyIn(ctx, user, service.CopyRequest{HostPath: from, SandboxPath: s.copies + from}); err != nil {
			s.launch.Log.Warn("a skill was not copied into the sandbox", "path", from, "error", err)
			continue
		}
		copied = true
	}
	return copied
}
