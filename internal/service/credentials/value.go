package credentials

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/net/http/httpguts"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/hostcmd"
	"sandbox-mcp/internal/support/text"
)

const (
	// commandTimeout leaves a person time to unlock a password manager.
	commandTimeout = time.Minute
	// pause keeps a sandbox from having a command run over and over, when it fails or the server refuses what it prints.
	pause    = 10 * time.Second
	maxValue = 16 << 10
)

// printed is the outcome of a command's last run. It is never stored.
type printed struct {
	mu           sync.Mutex // held while the command runs, so that parallel requests share one run
	value        string
	err          error
	at           time.Time
	afterRefusal bool // it ran because the server refused the value before
}

// value returns a credential's value. refused, unless it is empty, is one that the server has answered with 401.
func (s *Sandbox) value(loaded *config.Loaded, credential config.Credential, refused string) (value string, err error) {
	if len(credential.Command) == 0 {
		value, err = credential.Secret.Resolve()
	} else {
		value, err = s.cachedOutput(loaded, credential, refused)
	}
	if err != nil {
		return "", err
	}
	value = strings.TrimSpace(value)
	if value == "" || len(value) > maxValue || !httpguts.ValidHeaderFieldValue(value) {
		return "", errs.Unavailable.Errorf("the secret is empty, or more than one line of %s; the user must check credentials in the configuration", text.Size(maxValue))
	}
	s.secrets.AddUsed(value)
	return value, nil
}

func (s *Sandbox) cachedOutput(loaded *config.Loaded, credential config.Credential, refused string) (string, error) {
	found, _ := s.printed.LoadOrStore(fmt.Sprintf("%q %q %q", s.Tenant, credential.CommandDir(), credential.Command), &printed{})
	last := found.(*printed)
	last.mu.Lock()
	defer last.mu.Unlock()
	keep := credential.CacheFor
	isRefused := refused != "" && refused == last.value
	switch {
	case last.err != nil, isRefused && last.afterRefusal:
		keep = min(keep, pause)
	case isRefused:
		keep = 0
	}
	if time.Since(last.at) >= keep {
		last.value, last.err = s.runCommand(loaded, credential)
		// Round drops the monotonic clock, which stands still while a laptop sleeps.
		last.at, last.afterRefusal = time.Now().Round(0), isRefused
	}
	return last.value, last.err
}

// runCommand shows nothing of what a failed command printed, which could hold a secret that is on no list.
func (s *Sandbox) runCommand(loaded *config.Loaded, credential config.Credential) (string, error) {
	if err := loaded.CheckCommand(credential.Command); err != nil {
		return "", err
	}
	// Other requests wait for the same run, so the first must not cut it short.
	ctx, cancel := context.WithTimeout(s.life, commandTimeout)
	defer cancel()
	cmd := hostcmd.New(ctx, syscall.SIGKILL, credential.Command)
	cmd.Dir = credential.CommandDir()
	cmd.Env = append(cmd.Environ(), "SANDBOX_MCP_TENANT="+s.Tenant)
	output := &text.HeadWriter{Limit: 2 * maxValue}
	cmd.Stdout = output
	if err := cmd.Run(); err != nil {
		return "", errs.Unavailable.Errorf("%s, which prints the secret on the host, failed (%v); ask the user to try the command under credentials in their own terminal",
			credential.Command[0], err)
	}
	return strings.TrimSpace(output.String()), nil
}
