// Package secrets is the one list of the user's secrets that are masked.
//
// Its sources are the configuration and the project's .env files. A value stays on the list after it was
// changed or taken out, since files and processes hold it for much longer. The list is never stored.
//
// What a sandbox's own .env files hold is not on the list. An agent can write anything there, and would so
// choose what a person does not see of an approval or of the audit log.
package secrets

import (
	"slices"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/mask"
)

// A List is safe for parallel use, and its zero value is ready. It builds its maskers once for each loaded
// configuration, and again only when the value in a secret's file or in a .env file has changed.
type List struct {
	configured History
	projectEnv History

	mu            sync.Mutex
	loaded        *config.Loaded       // what the fields below were made for
	fixed         values               // of the secrets that cannot change while this process runs
	files         []config.KeyedSecret // the secrets that can, which are read each time
	inFiles       values
	inProjectEnv  []string
	current       bool // the maskers hide all of the above
	records, host *mask.Masker
}

// ForRecords returns the masker for what no result, log or record may show.
func (l *List) ForRecords(loaded *config.Loaded) *mask.Masker {
	records, _ := l.maskers(loaded)
	return records
}

// ForHost returns the masker for what comes from a program or server on the host, or describes a call of
// one. It hides what [List.ForRecords] does, and also the secrets that never enter a sandbox.
func (l *List) ForHost(loaded *config.Loaded) *mask.Masker {
	_, host := l.maskers(loaded)
	return host
}

func (l *List) maskers(loaded *config.Loaded) (records, host *mask.Masker) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if loaded != l.loaded {
		l.loaded, l.current = loaded, false
		l.fixed, l.files = fixedValues(&loaded.Config)
	}
	if read := valuesOf(l.files); !slices.Equal(read.onHost, l.inFiles.onHost) {
		l.inFiles, l.current = read, false
	}
	if !l.current {
		everywhere := l.configured.Add(slices.Concat(l.fixed.everywhere, l.inFiles.everywhere))
		// With the strategy none the agent writes the project's files too.
		if loaded.Config.Workspace.Strategy != config.StrategyNone {
			everywhere = append(everywhere, l.ProjectEnv(loaded)...)
		}
		l.records = mask.New(everywhere...)
		l.host = l.records.With(slices.Concat(l.fixed.onHost, l.inFiles.onHost)...)
		l.current = true
	}
	return l.records, l.host
}

// AddProjectEnv notes the secrets that the project's .env files hold now.
func (l *List) AddProjectEnv(present []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !slices.Equal(present, l.inProjectEnv) {
		l.projectEnv.Add(present)
		l.inProjectEnv, l.current = present, false
	}
}

// ProjectEnv returns the secrets that the project's .env files hold or have held, or none if the
// configuration shows them.
func (l *List) ProjectEnv(loaded *config.Loaded) []string {
	if loaded.Config.Workspace.ShowEnvSecrets {
		return nil
	}
	return l.projectEnv.Values()
}

// Configured returns the part of [List.ForRecords] that comes from the configuration, as it was last read.
func (l *List) Configured() []string { return l.configured.Values() }
