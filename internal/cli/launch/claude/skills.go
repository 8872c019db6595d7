package claude

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"

	"sandbox-mcp/internal/service"
)

// skills is which folders of the user's skills and plugins the launch has copied into the sandbox.
type skills struct {
	mu     sync.Mutex
	copied map[string]bool
}

// copySkills brings in the user's skills and plugins whose files a command names, once each, since the sandbox has
// its own home folder. It returns a note for each that it could not.
func (s *session) copySkills(ctx context.Context, command string) (notes []string) {
	if !strings.Contains(command, "/skills/") && !strings.Contains(command, "/plugins/cache/") {
		return nil
	}
	const name = `/[\w@+-][\w.@+-]*`
	config := regexp.QuoteMeta(s.configFolder())
	if inHome, ok := below(s.Places.Home, s.configFolder()); ok {
		config += `|~/` + regexp.QuoteMeta(inHome)
	}
	command = strings.NewReplacer("$HOME/", "~/", "${HOME}/", "~/").Replace(command)
	user := s.Caller
	user.User = true // The user has installed these for their agent.

	s.skills.mu.Lock()
	defer s.skills.mu.Unlock()
	for _, folder := range regexp.MustCompile(`(`+config+`)/(skills`+name+`|plugins/cache`+name+name+name+`)`).FindAllString(command, -1) {
		onHost := s.hostPath(hookCall{}, folder)
		if _, err := os.Stat(onHost); err != nil || s.skills.copied[folder] || s.inProject(onHost) {
			continue
		}
		s.skills.copied[folder] = true
		if _, err := s.Service.CopyIn(ctx, user, service.CopyRequest{HostPath: onHost, SandboxPath: filepath.Dir(folder) + "/"}); err != nil {
			notes = append(notes, fmt.Sprintf("%s could not be copied into the sandbox: %v. Write ~ for the home folder in its path, and run the command again.", folder, err))
		}
	}
	return notes
}
