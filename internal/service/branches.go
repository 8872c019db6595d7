package service

import (
	"context"
	"fmt"

	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
)

const branchKind = "team-branch"

// A branchRecord says who made a branch of a team's source. The source cannot tell, since all tenants push with the
// server's credential. It is stored without a tenant, and its JSON form is part of the state format.
type branchRecord struct {
	Tenant string `json:"tenant"`
	// Tip is what the tenant pushed last. It is "" once anyone else has pushed to the branch.
	Tip string `json:"tip"`
}

// ownBranches keeps a tenant to the branches that it has made, and from dropping what another has pushed there.
type ownBranches struct {
	table       record.Table[branchRecord]
	tenant, url string
}

func (l *Link) ownBranches(remote gitrepo.Remote) ownBranches {
	return ownBranches{record.NewTable[branchRecord](l.Store.Records(), branchKind), l.scope.Tenant, remote.URL}
}

// forbidden returns why the tenant may not make a push, or "".
func (b ownBranches) forbidden(ctx context.Context, push *gitrepo.Push) (string, error) {
	for _, u := range push.Updates {
		if u.Old == "" {
			continue
		}
		made, err := b.table.Get(ctx, "", gate.Digest(b.url, u.Ref))
		switch {
		case err != nil:
			return "", err
		case made == nil || made.Tenant != b.tenant:
			return fmt.Sprintf("you did not make the branch %s from this server; %s", text.Line(u.Name()), gitrepo.PushElsewhere), nil
		case (u.Forced || u.New == "") && made.Tip != u.Old:
			return fmt.Sprintf("someone else has pushed to %s, so it can only be added to; pull it first, or %s", text.Line(u.Name()), gitrepo.PushElsewhere), nil
		}
	}
	return "", nil
}

// note records an update that the source has accepted.
func (b ownBranches) note(ctx context.Context, u gitrepo.Update) error {
	ctx, cancel := withGrace(ctx)
	defer cancel()
	return b.table.Update(ctx, "", gate.Digest(b.url, u.Ref), func(old *branchRecord) (*branchRecord, error) {
		switch {
		case u.Old != "" && (old == nil || old.Tenant != b.tenant): // Another has made it anew meanwhile.
			return old, nil
		case u.New == "":
			return nil, nil
		case u.Old == "" || old.Tip == u.Old:
			return &branchRecord{Tenant: b.tenant, Tip: u.New}, nil
		default:
			return &branchRecord{Tenant: b.tenant}, nil
		}
	})
}
