package sandbox

import (
	"context"
	"fmt"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	recordstore "sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

// An UploadError says that a sandbox was not opened, because the project would go to a hosted service for the first
// time. Once a person has agreed, call [Manager.AllowUpload] and open it again.
type UploadError struct {
	Source   string // the project's folder, or its repository
	Provider string
	Address  string
	Account  string // see [provider.Provider.Account]

	tenant, scope string
}

func (e *UploadError) Error() string {
	return fmt.Sprintf("nobody has agreed yet that %s may be sent to %s; run a command in the sandbox, which asks", e.Source, e.Provider)
}

func (e *UploadError) Unwrap() error { return errs.Denied }

func (e *UploadError) id() string {
	return e.scope + "/" + digest([]string{e.Provider, e.Address, e.Account})
}

// An upload is the record of a person's consent. Its JSON form is part of the state format.
type upload struct {
	Provider  string    `json:"provider"`
	Address   string    `json:"address"`
	AllowedAt time.Time `json:"allowed_at"`
}

func (rs records) uploads() recordstore.Table[upload] {
	return recordstore.NewTable[upload](rs.store.Records(), "upload")
}

// checkUpload gives an [*UploadError] if a sandbox would be at a hosted service to which its project may not go yet.
func (m *Manager) checkUpload(ctx context.Context, cfg *config.Loaded, r record) error {
	if !m.engines.properties(r.Engine).Hosted {
		return nil
	}
	source := cfg.Config.Workspace.Source
	p, err := m.engines.open(r.Engine)
	if err != nil || cfg.Config.Hosted.AllowUpload || source.Empty {
		return err
	}
	needed := &UploadError{Source: source.Path, Provider: r.Engine.Provider, Address: p.Address(), Account: p.Account(), tenant: r.Tenant, scope: r.Scope}
	if source.Git != "" {
		needed.Source = withoutCredentials(source.Git)
	}
	if allowed, err := m.records.uploads().Get(ctx, r.Tenant, needed.id()); err != nil || allowed != nil {
		return err
	}
	// Nobody should be asked about a provider that cannot work.
	if err := p.Check(ctx, r.spec(ctx)); err != nil {
		return err
	}
	return needed
}

// checkAccount refuses a provider that would take r's environment for gone, only because it is another account's.
func (r record) checkAccount(p provider.Provider) error {
	if now := p.Account(); r.Maker.Account != "" && now != "" && now != r.Maker.Account {
		return errs.Unavailable.Errorf("the sandbox %q is in the account %s at %s, but the token is for %s; set a token for the first",
			r.Name, r.Maker.Account, r.Engine.Provider, now)
	}
	return nil
}

// AllowUpload records a person's consent, for every sandbox of that project at that service and account.
func (m *Manager) AllowUpload(ctx context.Context, e *UploadError) error {
	return m.records.uploads().Put(ctx, e.tenant, e.id(), upload{Provider: e.Provider, Address: e.Address, AllowedAt: m.options.Now()})
}
