package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

// defaultName returns the nth of default, default-2, default-3 and so on.
func defaultName(n int) string {
	if n == 1 {
		return DefaultSandbox
	}
	return DefaultSandbox + "-" + strconv.Itoa(n)
}

func isDefaultName(name string) bool {
	n, err := strconv.Atoi(strings.TrimPrefix(name, DefaultSandbox+"-"))
	return name == DefaultSandbox || err == nil && n > 1 && name == defaultName(n)
}

// agentLocks starts the name of each lock that says that an agent works in a sandbox.
const agentLocks = "agent/"

// holds is which sandbox the agent of this process was given, by [call.holdPrefix].
type holds struct {
	mu    sync.Mutex
	taken map[string]string // the name that was chosen
}

// holdPrefix starts the name of each lock that stands for one of the project's sandboxes.
func (c *call) holdPrefix() string {
	return agentLocks + sandbox.Scope(c.loaded) + "/" + c.caller.Tenant + "/"
}

// holdSandbox keeps other agents from being given a sandbox that this one was told to use, or made.
func (c *call) holdSandbox(ctx context.Context, name string) error {
	if !c.caller.Holds || !isDefaultName(name) {
		return nil
	}
	return c.backend.locks.hold(ctx, c.holdPrefix()+name)
}

// ownSandbox returns the caller's sandbox. For one that has yet to choose, that is the first which no
// other agent holds, and with take it is the caller's from now on.
func (c *call) ownSandbox(ctx context.Context, take bool) (string, error) {
	if !c.caller.Holds || c.caller.Sandbox != "" {
		name := cmp.Or(c.caller.Sandbox, DefaultSandbox)
		if !take {
			return name, nil
		}
		return name, c.holdSandbox(ctx, name)
	}
	h, locks, prefix := c.backend.holds, c.backend.locks, c.holdPrefix()
	h.mu.Lock()
	defer h.mu.Unlock()
	if name := h.taken[prefix]; name != "" {
		return name, nil
	}
	// One process chooses at a time, since finding a name free and holding it are two steps.
	done, err := locks.records.Lock(ctx, prefix, record.Exclusive)
	if err != nil {
		return "", err
	}
	defer done()
	var name string
	for n := 1; ; n++ {
		name = defaultName(n)
		held, err := locks.heldAnywhere(ctx, prefix+name)
		if err != nil {
			return "", err
		}
		if !held || locks.heldHere(prefix+name) {
			break
		}
	}
	if !take {
		return name, nil
	}
	if err := locks.hold(ctx, prefix+name); err != nil {
		return "", err
	}
	h.taken[prefix] = name
	return name, nil
}

// TakeSandbox returns the sandbox of the caller's calls that name none: see [Caller.Holds]. It makes none.
func (s *Service) TakeSandbox(ctx context.Context, caller Caller) (string, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return "", err
	}
	return c.ownSandbox(ctx, true)
}

// PeekSandbox returns what [Service.TakeSandbox] would, and leaves it free for others.
func (s *Service) PeekSandbox(ctx context.Context, caller Caller) (string, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return "", err
	}
	return c.ownSandbox(ctx, false)
}

// chooseSandbox decides which sandbox a call is about. If the caller has not yet been told which one it was
// given, it also returns the notice for that.
func (c *call) chooseSandbox(ctx context.Context, target Target) (introduction string, err error) {
	// A model that spells out the default may mean its own, so that too makes it choose.
	if target.Sandbox != "" && target.Sandbox != DefaultSandbox && c.caller.Sandbox == "" {
		h := c.backend.holds
		h.mu.Lock()
		defer h.mu.Unlock()
		c.name, c.caller.Sandbox = target.Sandbox, h.taken[c.holdPrefix()]
		return "", nil
	}
	chooses := c.caller.Holds && c.caller.Sandbox == ""
	if c.caller.Sandbox, err = c.ownSandbox(ctx, true); err != nil {
		return "", err
	}
	c.name = cmp.Or(target.Sandbox, c.caller.Sandbox)
	if !chooses {
		return "", nil
	}
	if c.name != c.caller.Sandbox {
		c.noteOnce(c.ref(), fmt.Sprintf("The sandbox %q is not this session's own, and another agent may be at work in it. Leave out sandbox to use %q.", c.name, c.caller.Sandbox))
	}
	if c.backend.told.has(c.caller.ClientID, c.introduction()) {
		return "", nil
	}
	return c.describeOwnSandbox(ctx), nil
}

// describeOwnSandbox names the caller's sandbox and the earlier work in it. After a restart an agent may get
// another than it had, so it also names those with work that nobody holds.
func (c *call) describeOwnSandbox(ctx context.Context) string {
	own := c.caller.Sandbox
	notice := fmt.Sprintf("This session works in the sandbox %q.", own)
	if own != DefaultSandbox {
		notice += fmt.Sprintf(" The user's commands reach it with --sandbox %s.", own)
	}
	// The call itself meets a store that cannot be read.
	found, _ := c.findWork(ctx, false, func(name string) bool { return name == own || isDefaultName(name) && c.isFree(ctx, name) })
	var others []string
	for _, work := range found {
		if work.Sandbox == own {
			notice += fmt.Sprintf(" From before, it has %s; diff shows that.", work.Summary)
		} else {
			others = append(others, work.Sandbox)
		}
	}
	if len(others) > 0 {
		notice += " Earlier sessions also left unapplied work in: " + some(others) + "."
	}
	return notice
}

func (c *call) isFree(ctx context.Context, name string) bool {
	done, err := c.backend.locks.records.Lock(ctx, c.holdPrefix(), record.Exclusive)
	if err != nil {
		return false
	}
	defer done()
	held, err := c.backend.locks.heldAnywhere(ctx, c.holdPrefix()+name)
	return !held && err == nil
}

// introduction stands for the notice of [call.chooseSandbox], whose words change with the work in the sandbox.
func (c *call) introduction() lastingNote { return lastingNote{subject: c.holdPrefix()} }

// introduce puts that notice in one result that a model reads: see [call.dropToldNotes].
func (c *call) introduce(notice string, failure error) {
	if notice != "" && (errors.Is(failure, errs.ApprovalRequired) || c.backend.told.add(c.caller.ClientID, c.introduction())) {
		c.note(notice)
	}
}

// A lockSet tells other processes what this one is using. It holds a shared lock for each name, which ends
// with the process even after a kill.
type lockSet struct {
	records record.Store

	mu      sync.Mutex
	unlocks map[string]func()
}

// hold can be repeated.
func (l *lockSet) hold(ctx context.Context, name string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.unlocks[name] != nil {
		return nil
	}
	unlock, err := l.records.Lock(ctx, name, record.Shared)
	if err == nil {
		l.unlocks[name] = unlock
	}
	return err
}

// release lets go of the names that match.
func (l *lockSet) release(matches func(name string) bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, unlock := range l.unlocks {
		if matches(name) {
			unlock()
			delete(l.unlocks, name)
		}
	}
}

func (l *lockSet) heldHere(name string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.unlocks[name] != nil
}

// heldAnywhere reports whether any process holds the name, this one included.
func (l *lockSet) heldAnywhere(ctx context.Context, name string) (bool, error) {
	unlock, err := l.records.TryLock(ctx, name, record.Exclusive)
	if unlock != nil {
		unlock()
	}
	return unlock == nil && err == nil, err
}

// clientLock is held while the MCP client with this id is connected.
func clientLock(id string) string { return "client/" + id }
