package elicit

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/internal/support/errs"
)

const (
	// pausedState starts the state of a question from a call that is still running.
	pausedState = "running."

	// maxPaused is how many calls of one tenant may wait for a reply. Each keeps its command running, with no request
	// whose end would stop it.
	maxPaused = 32

	ranInPart = "its command may have run in part, so look at history before you repeat it"
)

// Calls lets tool calls ask while their commands run. The zero value is ready, and must be closed.
//
// On revision 2026-07-28 a question is the request's result, and the reply comes in a new request. The call then goes on
// between the two, and the new request takes it over.
type Calls struct {
	running sync.WaitGroup

	mu     sync.Mutex
	paused map[string]*runningCall // by the state of its question
	closed bool
}

// A Work is a tool call. It must use the context and the caller that it is given.
type Work func(context.Context, service.Caller) (*mcp.CallToolResult, error)

type runningCall struct {
	tenant    string
	identity  string // only the same request may take it over
	cancel    context.CancelFunc
	questions chan question
	done      chan struct{}

	// These are set before done is closed.
	result   *mcp.CallToolResult
	err      error
	panicked string

	// These are set while it is paused.
	open   question
	asked  time.Time
	expiry *time.Timer
}

type question struct {
	approval gate.Approval
	reply    chan gate.Reply // has room for it
}

// Run does the work of a request, with a caller that can ask if the client can show a form. If the request brings the
// reply to such a question, the work that asked goes on instead.
func (c *Calls) Run(ctx context.Context, caller service.Caller, request mcp.CallToolRequest, work Work) (*mcp.CallToolResult, error) {
	if strings.HasPrefix(request.Params.RequestState, pausedState) {
		return c.resume(ctx, caller, request)
	}
	if caller.Ask != nil || !showsForms(ctx) {
		return work(ctx, caller)
	}
	if info := server.RequestProtocolInfoFromContext(ctx); info == nil || !info.Modern {
		if session, ok := SessionOf(ctx); ok {
			caller.Ask = func(ctx context.Context, approval gate.Approval) (gate.Reply, error) {
				return Put(ctx, session, approval)
			}
		}
		return work(ctx, caller)
	}
	if !mayPause(caller, request) {
		return work(ctx, caller)
	}

	life, cancel := context.WithCancel(context.WithoutCancel(ctx))
	call := &runningCall{
		tenant: caller.Tenant, identity: identityOf(caller, request),
		cancel: cancel, questions: make(chan question), done: make(chan struct{}),
	}
	caller.Ask = call.ask
	c.running.Go(func() {
		defer close(call.done)
		defer cancel()
		defer func() {
			if cause := recover(); cause != nil {
				call.panicked = fmt.Sprintf("%v\n%s", cause, debug.Stack())
			}
		}()
		call.result, call.err = work(life, caller)
	})
	return c.await(ctx, call)
}

// mayPause is false if the reply might reach another replica, which has not got the call. It is also false for a tenant's
// large call, since a server's memory budget counts a call only while it has a request.
func mayPause(caller service.Caller, request mcp.CallToolRequest) bool {
	return !caller.Replicated && (caller.Tenant == "" || len(argumentsOf(request)) <= budget.Small)
}

func identityOf(caller service.Caller, request mcp.CallToolRequest) string {
	return gate.Digest(caller.Tenant, request.Params.Name, string(argumentsOf(request)))
}

func argumentsOf(request mcp.CallToolRequest) []byte {
	arguments, _ := json.Marshal(request.Params.Arguments) // They were decoded from JSON, and this sorts their keys.
	return arguments
}

func (r *runningCall) ask(ctx context.Context, approval gate.Approval) (gate.Reply, error) {
	q := question{approval, make(chan gate.Reply, 1)}
	for unsent := r.questions; ; {
		select {
		case unsent <- q:
			unsent = nil
		case reply := <-q.reply:
			return reply, nil
		case <-ctx.Done():
			return gate.Dismissed, ctx.Err()
		}
	}
}

// await returns the call's result or its next question. If ctx ends first, so does the call.
func (c *Calls) await(ctx context.Context, call *runningCall) (*mcp.CallToolResult, error) {
	var refusal error
	select {
	case q := <-call.questions:
		var state string
		if state, refusal = c.pause(call, q); refusal == nil {
			return server.NewInputRequestBuilder(state).Elicit(inputName, formFor(ClientOf(ctx).Name, q.approval)).ToolResult(), nil
		}
	case <-ctx.Done():
	case <-call.done:
	}
	call.cancel()
	<-call.done
	if call.panicked != "" {
		panic(call.panicked) // The tool's handler recovers, as it does for work on its own goroutine.
	}
	if refusal != nil {
		return nil, refusal
	}
	return call.result, call.err
}

func (c *Calls) pause(call *runningCall, q question) (state string, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return "", errs.Unavailable.Errorf("the server is stopping, so this call was stopped at its question; %s", ranInPart)
	}
	waiting := 0
	for _, other := range c.paused {
		if other.tenant == call.tenant {
			waiting++
		}
	}
	if waiting >= maxPaused {
		return "", errs.Unavailable.Errorf("%d calls already wait for the user's answer, so this one was stopped when it needed approval for %s. "+
			"Have the user answer those first; %s", waiting, q.approval.Summary(), ranInPart)
	}
	if c.paused == nil {
		c.paused = map[string]*runningCall{}
	}
	state = pausedState + rand.Text()
	c.paused[state] = call
	call.open, call.asked = q, time.Now()
	call.expiry = time.AfterFunc(gate.Lifetime, func() {
		if c.take(state, call.identity) != nil {
			call.cancel()
		}
	})
	return state, nil
}

// take returns a paused call, once.
func (c *Calls) take(state, identity string) *runningCall {
	c.mu.Lock()
	defer c.mu.Unlock()
	call := c.paused[state]
	if call == nil || call.identity != identity {
		return nil
	}
	delete(c.paused, state)
	call.expiry.Stop()
	return call
}

func (c *Calls) resume(ctx context.Context, caller service.Caller, request mcp.CallToolRequest) (*mcp.CallToolResult, error) {
	call := c.take(request.Params.RequestState, identityOf(caller, request))
	if call == nil {
		return nil, errs.NotFound.Errorf("the call that this answer belongs to has ended, and was not run again; %s", ranInPart)
	}
	call.open.reply <- replyOf(ClientOf(ctx).Name, server.ElicitationResponse(request.Params.InputResponses, inputName), call.asked)
	return c.await(ctx, call)
}

// Close cancels the calls that wait for a reply, and waits for all. Their requests must have been cancelled.
func (c *Calls) Close() {
	c.mu.Lock()
	c.closed = true
	for _, call := range c.paused {
		call.expiry.Stop()
		call.cancel()
	}
	clear(c.paused)
	c.mu.Unlock()
	c.running.Wait()
}
