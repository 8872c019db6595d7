package team

import (
	"context"
	"errors"
	"time"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/support/errs"
)

const (
	// recheckEvery is how long a running request may outlive its token.
	recheckEvery = time.Second
	sweepEvery   = 30 * time.Second
	// clientIdle is how long a silent client still counts as connected.
	clientIdle = 5 * time.Minute
	// storeTimeout limits a query to the store that is not part of a user's work, such as checking a token.
	storeTimeout = 10 * time.Second
)

func (s *Server) runMaintenance(ctx context.Context) {
	rechecks, sweeps := time.NewTicker(recheckEvery), time.NewTicker(sweepEvery)
	defer rechecks.Stop()
	defer sweeps.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-rechecks.C:
			s.endRevoked(ctx)
		case now := <-sweeps.C:
			for _, c := range s.users.sweep(now.Add(-clientIdle)) {
				s.release(c)
			}
			s.closeDeadPorts(ctx)
		}
	}
}

// release frees what this replica holds for a client.
func (s *Server) release(c client) {
	s.sessions.Forget(c.tenant, c.session)
	s.service.Disconnect(service.Caller{ClientID: c.id()})
}

// endRevoked cancels the requests whose tokens have expired or been revoked. If the store cannot be reached, it
// cancels none.
func (s *Server) endRevoked(ctx context.Context) {
	// The requests are read first, so that none has a token that is newer than the list of tokens.
	requests := s.users.open()
	if len(requests) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	records, err := s.records(ctx)
	if err != nil {
		return
	}
	tokens, errList := auth.NewTeamTokens(records).List(ctx, auth.TeamFilter{})
	now, err := records.Now(ctx)
	if err != nil || errList != nil && !errors.Is(errList, errs.Corrupt) {
		return
	}
	live := make(map[string]bool, len(tokens))
	for _, t := range tokens {
		live[t.ID] = t.LiveAt(now)
	}
	for _, active := range requests {
		if !live[active.token.ID] {
			active.cancel()
		}
	}
}
