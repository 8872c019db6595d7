package service

import (
	"errors"
	"slices"
	"sync"

	"sandbox-mcp/internal/support/errs"
)

// A note is a line of a result that tells of something beside the call itself. What a call did, lost or put at risk is
// told each time, with [call.note]. A state of affairs that outlasts the call is told to each client once, with
// [call.noteOnce]. The command line is a new client each time.

// maxTold is how many notes are remembered for one client. After that, they may be given again.
const maxTold = 1000

// A lastingNote is given once for each subject, which is a comparable value such as a sandbox's name.
type lastingNote struct {
	subject any
	text    string
}

// toldNotes remembers the lasting notes that each client has been given.
type toldNotes struct {
	mu       sync.Mutex
	byClient map[string]map[lastingNote]bool
}

func (t *toldNotes) has(client string, note lastingNote) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byClient[client][note]
}

// add reports whether the note is new to the client.
func (t *toldNotes) add(client string, note lastingNote) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byClient[client][note] {
		return false
	}
	if t.byClient == nil {
		t.byClient = map[string]map[lastingNote]bool{}
	}
	if told := t.byClient[client]; told == nil || len(told) >= maxTold {
		t.byClient[client] = map[lastingNote]bool{}
	}
	t.byClient[client][note] = true
	return true
}

func (t *toldNotes) forget(client string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byClient, client)
}

// note adds lines to the result, unless it has them already.
func (c *call) note(notices ...string) {
	for _, notice := range notices {
		if notice != "" && !slices.Contains(c.notices, notice) {
			c.notices = append(c.notices, notice)
		}
	}
}

// noteOnce adds a line to the result, unless the client has been told the same of this subject.
func (c *call) noteOnce(subject any, notice string) {
	c.note(notice)
	if note := (lastingNote{subject, notice}); notice != "" && !slices.Contains(c.lasting, note) {
		c.lasting = append(c.lasting, note)
	}
}

// noteAll adds notes about the call's sandbox, of which those in lasting are given once.
func (c *call) noteAll(notes, lasting []string) {
	c.note(notes...)
	for _, notice := range lasting {
		c.noteOnce(c.ref(), notice)
	}
}

// dropToldNotes takes out the lasting notes that the client has had, and remembers the others. A result that asks for
// approval does not count, since the client may be shown a prompt in its place.
func (c *call) dropToldNotes(failure error) {
	if c.caller.ClientID == "" {
		return
	}
	for _, note := range c.lasting {
		var told bool
		if errors.Is(failure, errs.ApprovalRequired) {
			told = c.backend.told.has(c.caller.ClientID, note)
		} else {
			told = !c.backend.told.add(c.caller.ClientID, note)
		}
		if told {
			c.notices = slices.DeleteFunc(c.notices, func(notice string) bool { return notice == note.text })
		}
	}
}
