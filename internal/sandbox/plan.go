package sandbox

import (
	"slices"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
)

// An action says what becomes of a sandbox's recorded environment.
type action string

const (
	// actionResume connects to it. Each other action ends by making a new environment.
	actionResume action = "resume"
	// actionCreate has no environment to deal with.
	actionCreate action = "create"
	// actionReplace evicts it, so that the new one starts from its last checkpoint.
	actionReplace action = "replace"
	// actionChangeStrategy evicts it if it has no unapplied work, and the new one starts from the project.
	actionChangeStrategy action = "change strategy"
)

// What the next result says of a sandbox that was not simply resumed.
const (
	lostFiles = "Caches, and files outside the workspace and the home folder, are gone."

	noticeNewStrategy   = "The strategy changed, so the sandbox starts again from the project. Its history and home folder are kept."
	noticeWasEvicted    = "The sandbox had been evicted, and was rebuilt from its newest checkpoint. " + lostFiles
	noticeNewDefinition = "The sandbox's definition changed, so it was rebuilt from its newest checkpoint. Its processes have ended. " + lostFiles
	noticeNewProtection = "A file that must be hidden or read-only came or went, so the sandbox was rebuilt. Its processes have ended. " + lostFiles
	noticeRestarted     = "A file that must be hidden or read-only, such as a secret or .git/config, came or was replaced on the host, " +
		"so the sandbox was restarted to protect it. Its processes have ended."
	noticeWasGone = "The sandbox's environment was gone, so it was rebuilt from its newest checkpoint. Its processes, and files outside the workspace, are gone, " +
		"apart from the home folder as it was last saved."
)

// A plan says how to get from a sandbox's record to a live sandbox.
type plan struct {
	action action
	next   record // what the record becomes
	notice string // for the new environment; may be empty

	// restart stops the environment before it is resumed, since only a start mounts its protections anew.
	restart bool

	// mayLeaveOld lets the new environment be made even if the old one's engine cannot be reached.
	mayLeaveOld bool

	// ifTooLarge is the plan to follow if the old environment is past a limit, and so cannot be saved. It
	// resumes that environment, since only there can it be made smaller. With nil, the request fails.
	ifTooLarge *plan

	// restoreOnly says that the environment may show more than the wanted one would, so that it must serve
	// nothing but a restore.
	restoreOnly bool
}

// makePlan decides what to do with a sandbox. Old is its record, or nil, and want is what the configuration
// asks for. Properties are those of want's provider, and snapshot is lifecycle.snapshot.
func makePlan(old *record, want record, properties provider.Properties, snapshot string) plan {
	if old == nil {
		return plan{action: actionCreate, next: want}
	}
	sameStrategy, sameEngine := old.Strategy == want.Strategy, old.Engine == want.Engine
	sameDefinition := old.Key == want.Key && sameEngine
	// The paths to protect are fixed when an environment is made, unless its provider hides them at each start.
	canProtect := samePaths(old.Protected, want.Protected) && (properties.HidesAtStart || samePaths(old.Covered, want.Covered))

	p := plan{action: actionReplace, next: want}
	switch {
	case !sameStrategy:
		p.action, p.notice = actionChangeStrategy, noticeNewStrategy
	case old.Phase == evicted:
		p.action, p.notice = actionCreate, noticeWasEvicted
	case old.Phase == ready && sameDefinition && canProtect:
		return resumePlan(*old, want)
	case old.Phase == making, old.Run != want.Run:
		// Nobody has used a half-made environment, and a new run under reuse: none expects a new one.
	case sameDefinition:
		p.notice = noticeNewProtection
	default:
		p.notice = noticeNewDefinition
	}

	// With a checkpoint after each change, the history has the work of an engine that is out of reach.
	p.mayLeaveOld = p.action == actionReplace && !sameEngine && snapshot == config.SnapshotEachChange

	switch {
	case old.Phase != ready:
	case !sameStrategy && old.Strategy == config.StrategyNone:
		// A restore must not write to the project once the configuration says that the sandbox is a copy.
	case sameStrategy && sameEngine && canProtect && slices.Equal(old.Mounts, want.Mounts):
		kept := want
		kept.Key, kept.Image, kept.Chosen, kept.Root, kept.Run = old.Key, old.Image, old.Chosen, old.Root, old.Run
		p.ifTooLarge = new(resumePlan(*old, kept))
	default:
		p.ifTooLarge = &plan{action: actionResume, next: *old, restoreOnly: true}
	}
	return p
}

func resumePlan(old, next record) plan {
	stillProtected := slices.Equal(old.Protected, next.Protected) && slices.Equal(old.Covered, next.Covered)
	return plan{action: actionResume, next: next, restart: !stillProtected}
}
