package service

import (
	"context"
	"errors"
	"fmt"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
)

// openSandbox calls open, which opens or makes a sandbox. Before a project first goes to a hosted service, it gets an
// approval for that. A notice would not do: it reaches a person only with the result, and many clients show none.
func (c *allowedCall) openSandbox(ctx context.Context, open func(context.Context) (*sandbox.Conn, error)) (*sandbox.Conn, error) {
	conn, err := open(c.withProgress(ctx))
	upload, isFirst := errors.AsType[*sandbox.UploadError](err)
	if !isFirst {
		return conn, err
	}
	const reason = "the whole project would leave this machine, with its history and its ignored files, such as .env"
	subject := fmt.Sprintf("send %s to %s (%s)", upload.Source, upload.Provider, upload.Address)
	if upload.Account != "" {
		subject += ", account " + upload.Account
	}
	action := gate.Action{
		Scope: c.scope, Client: c.caller.Client, ByPerson: c.caller.User, Masker: c.recordMasker(), Tool: "upload", Subject: subject,
		Question: fmt.Sprintf("Send the whole project, ignored files included, to the hosted service %s?", upload.Provider),
		Detail:   "The values in workspace.secrets go there too. To keep an untracked file here, first add it to workspace.exclude.\nThis is asked once for each project and service.",
		Verdict: policy.Verdict{Decision: policy.Ask, Parts: []policy.Part{
			{Kind: policy.KindBuiltIn, Text: subject, Decision: policy.Ask, Rule: "built-in", Reason: reason},
		}},
	}
	err = c.backend.gate.Check(ctx, action)
	// A call that has just used up an approval of its own asks in place, since to repeat it would take another.
	if waiting, ok := errors.AsType[*gate.ApprovalError](err); ok && c.action.Verdict.Decision == policy.Ask && c.caller.Ask != nil {
		if reply, _ := newAsker(ctx, c.call).put(ctx, waiting.Approval); reply != gate.Dismissed {
			if err := c.storeReply(ctx, waiting.Approval, reply); err != nil {
				return nil, err
			}
		}
		err = c.backend.gate.Check(ctx, action)
	}
	if err != nil {
		return nil, err
	}
	if err := c.backend.manager.AllowUpload(ctx, upload); err != nil {
		return nil, err
	}
	return open(c.withProgress(ctx))
}
