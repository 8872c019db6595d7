package workspace

import (
	"context"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
)

// A restore of previous takes back the last call's changes, so those must be told from what background processes wrote.
// A file does not say who wrote it, so this file guesses from when it was written, and from what was running then.

// An Action is what a call does to the workspace.
type Action int

// The actions.
const (
	Writes  Action = iota // it writes files itself
	Runs                  // it runs a command
	Watches               // it changes nothing, so whatever it finds was written by something else
)

const (
	// maxBackground is how many paths a checkpoint names as written in the background.
	maxBackground = 100
	// clockTick is how far a file's time may lag behind the clock.
	clockTick = 10 * time.Millisecond
	// saveTime is how long may have passed between the head's scan and its creation time.
	saveTime = 2 * time.Second
)

// redirection finds the files to which a command line sends output.
var redirection = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?:>|\btee\s+(?:-a\s+)?)\s*["']?([^\s"'<>&|;()]+)`)
})

// noteBackground records in c, a checkpoint of the present state, which files background processes wrote since the
// head. In doubt a change counts as the call's own: a restore of previous then takes back too little, rather than too
// much.
func (t *txn) noteBackground(ctx context.Context, c *checkpoint.Checkpoint, cause Cause) error {
	// Only a checkpoint that follows a single call can be split like this, so manual mode is left out.
	if c.Minor || c.Reason != checkpoint.Automatic && c.Reason != checkpoint.Named || t.session == nil || t.settings.Load().Manual {
		return nil
	}
	activity, err := wire.ProcessActivity.Call(ctx, t.session, wire.None{})
	if err != nil {
		return nil //nolint:nilerr // The files are here already, and must be saved even if the guest has just gone.
	}
	asked := time.Now()
	onGuestClock := func(moment time.Time) int64 { return activity.Now - int64(asked.Sub(moment)) }
	saved := onGuestClock(t.head.CreatedAt)
	if activity.Background < max(saved, 1) || activity.Foreground > max(saved, 0) {
		return nil
	}
	var outputs []string
	for _, command := range activity.Commands[:min(len(activity.Commands), wire.MaxActiveCommands)] {
		for _, match := range redirection().FindAllStringSubmatch(command, -1) {
			outputs = append(outputs, path.Base(match[1]))
		}
	}
	// beforeCall reports whether a file was written after the head and before the call. An older time proves nothing,
	// since a command can move or unpack a file with its old time.
	beforeCall := func(e tree.Entry) bool {
		return !cause.Began.IsZero() && e.MTime > saved-int64(saveTime) && e.MTime < onGuestClock(cause.Began)-int64(clockTick)
	}

	own, folders := false, map[string]tree.Entry{}
	err = tree.Diff(ctx, t.batch, t.head.Root, c.Root, func(d tree.Delta) error {
		if d.New.Kind == tree.Dir {
			folders[d.Path] = d.New
		}
		if isStaging(d) || isTestCache(d.Path) {
			return fs.SkipDir
		}
		if !isChange(d) {
			return nil
		}
		// A folder's time shows when a file in it was created or deleted. No tree holds the time of the root.
		dir, name := tree.Split(d.Path)
		background := cause.Action == Watches || c.Reason == checkpoint.Named
		switch {
		case background:
		case !d.New.Exists():
			background = beforeCall(folders[dir])
		case cause.Action == Runs && d.New.Size > 0 && slices.Contains(outputs, name):
			background = true
		case strings.Contains(cause.Call, name):
			// The call names the file, and may have moved it here with an older time.
		case d.Old.Exists():
			background = d.Old.Mode == d.New.Mode && d.New.MTime > d.Old.MTime && beforeCall(d.New)
		default:
			background = beforeCall(d.New) && (dir == "" || beforeCall(folders[dir]))
		}
		own = own || !background
		if background && d.New.IsLeaf() && len(c.Background) < maxBackground {
			c.Background = append(c.Background, d.Path)
		}
		return nil
	})
	c.Minor, c.Shared = !own, own && cause.Action == Runs
	return err
}
