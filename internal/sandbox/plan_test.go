package sandbox

import (
	"cmp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
)

// The changes that the cases below make to the old or the wanted record.
type change func(*record)

func halfMade(r *record)   { r.Phase = making }
func wasEvicted(r *record) { r.Phase = evicted }
func newImage(r *record)   { r.Key, r.Image, r.Root = "other key", "other image", "/other" }
func newMount(r *record)   { r.Key, r.Mounts = "other key", []string{"/data"} }
func newRun(r *record)     { r.Key, r.Run = "other key", "other run" }
func newAddress(r *record) { r.Engine.Address = "ssh://other" }
func newLimits(r *record) {
	r.MaxFiles, r.Resources.PIDs, r.Lifecycle = 5, 500, config.LifecyclePersistent
}
func inPlace(r *record)     { r.Key, r.Strategy = "in place", config.StrategyNone }
func customView(r *record)  { r.Key, r.Strategy = "custom", "worktree" }
func noGitConfig(r *record) { r.Protected = []protection{{Path: ".git/config"}} }
func gitConfig(file string) change {
	return func(r *record) { r.Protected = []protection{{Path: ".git/config", File: file}} }
}

func secret(file string) change {
	return func(r *record) { r.Covered = []protection{{Path: "/data/token", File: file}} }
}

func changed(r record, changes []change) record {
	for _, change := range changes {
		change(&r)
	}
	return r
}

func TestMakePlan(t *testing.T) {
	t.Parallel()
	type changes = []change
	const (
		fails       = ""
		goesOn      = "goes on"
		restarts    = "restarts and goes on"
		restoreOnly = "restore only"
	)
	base := record{Key: "key", Phase: ready, Engine: provider.Engine{Provider: "docker"}, Strategy: config.StrategyCopyOnWrite, Image: "image", Root: "/project"}
	assert.Equal(t, plan{action: actionCreate, next: base}, makePlan(nil, base, provider.Properties{}, config.SnapshotEachChange))

	for name, c := range map[string]struct {
		old, want    changes
		hidesAtStart bool
		snapshot     string

		plan       plan // without next and ifTooLarge
		ifTooLarge string
	}{
		"nothing changed":         {plan: plan{action: actionResume}},
		"settings that need none": {want: changes{newLimits}, plan: plan{action: actionResume}},
		"same protections":        {old: changes{gitConfig("1"), secret("2")}, want: changes{gitConfig("1"), secret("2")}, plan: plan{action: actionResume}},

		"evicted":                     {old: changes{wasEvicted}, plan: plan{action: actionCreate, notice: noticeWasEvicted}},
		"evicted and redefined":       {old: changes{wasEvicted}, want: changes{newImage, newAddress}, plan: plan{action: actionCreate, notice: noticeWasEvicted}},
		"half made":                   {old: changes{halfMade}, plan: plan{action: actionReplace}},
		"half made on another engine": {old: changes{halfMade}, want: changes{newAddress}, plan: plan{action: actionReplace, mayLeaveOld: true}},

		"another image": {want: changes{newImage, newLimits}, plan: plan{action: actionReplace, notice: noticeNewDefinition}, ifTooLarge: goesOn},
		"another run":   {want: changes{newRun}, plan: plan{action: actionReplace}, ifTooLarge: goesOn},
		"another mount": {want: changes{newMount}, plan: plan{action: actionReplace, notice: noticeNewDefinition}, ifTooLarge: restoreOnly},
		"another engine": {
			want: changes{newAddress}, plan: plan{action: actionReplace, notice: noticeNewDefinition, mayLeaveOld: true}, ifTooLarge: restoreOnly,
		},
		"another engine, and the history may lack work": {
			want: changes{newAddress}, snapshot: config.SnapshotAfterRun, plan: plan{action: actionReplace, notice: noticeNewDefinition}, ifTooLarge: restoreOnly,
		},

		"a read-only file was replaced": {old: changes{gitConfig("1")}, want: changes{gitConfig("2")}, plan: plan{action: actionResume, restart: true}},
		"a read-only file came": {
			old: changes{noGitConfig}, want: changes{gitConfig("1")}, hidesAtStart: true,
			plan: plan{action: actionReplace, notice: noticeNewProtection}, ifTooLarge: restoreOnly,
		},
		"a read-only file went": {
			old: changes{gitConfig("1")}, want: changes{noGitConfig}, plan: plan{action: actionReplace, notice: noticeNewProtection}, ifTooLarge: restoreOnly,
		},
		"a secret was replaced":            {old: changes{secret("1")}, want: changes{secret("2")}, plan: plan{action: actionResume, restart: true}},
		"a secret came":                    {want: changes{secret("1")}, plan: plan{action: actionReplace, notice: noticeNewProtection}, ifTooLarge: restoreOnly},
		"a secret came, and a start hides": {want: changes{secret("1")}, hidesAtStart: true, plan: plan{action: actionResume, restart: true}},
		"another image, and a secret came": {
			want: changes{newImage, secret("1")}, plan: plan{action: actionReplace, notice: noticeNewDefinition}, ifTooLarge: restoreOnly,
		},
		"another image, and a secret was replaced": {
			old: changes{secret("1")}, want: changes{newImage, secret("2")}, plan: plan{action: actionReplace, notice: noticeNewDefinition}, ifTooLarge: restarts,
		},

		"from a copy to the project":  {want: changes{inPlace}, plan: plan{action: actionChangeStrategy, notice: noticeNewStrategy}, ifTooLarge: restoreOnly},
		"from a custom view":          {old: changes{customView}, plan: plan{action: actionChangeStrategy, notice: noticeNewStrategy}, ifTooLarge: restoreOnly},
		"from the project to a copy":  {old: changes{inPlace}, plan: plan{action: actionChangeStrategy, notice: noticeNewStrategy}, ifTooLarge: fails},
		"another strategy if evicted": {old: changes{wasEvicted}, want: changes{inPlace}, plan: plan{action: actionChangeStrategy, notice: noticeNewStrategy}},
		"another strategy and engine": {
			want: changes{customView, newAddress}, plan: plan{action: actionChangeStrategy, notice: noticeNewStrategy}, ifTooLarge: restoreOnly,
		},
	} {
		old, want := changed(base, c.old), changed(base, c.want)
		expected := c.plan
		expected.next = want
		switch c.ifTooLarge {
		case restoreOnly:
			expected.ifTooLarge = &plan{action: actionResume, next: old, restoreOnly: true}
		case goesOn, restarts:
			// It takes the new limits, and stays the environment that it is.
			kept := want
			kept.Key, kept.Image, kept.Root, kept.Run = base.Key, base.Image, base.Root, base.Run
			expected.ifTooLarge = &plan{action: actionResume, next: kept, restart: c.ifTooLarge == restarts}
		}
		got := makePlan(&old, want, provider.Properties{HidesAtStart: c.hidesAtStart}, cmp.Or(c.snapshot, config.SnapshotEachChange))
		assert.Equal(t, expected, got, name)
	}
}

func TestPlanCleanUp(t *testing.T) {
	t.Parallel()
	type changes = []change
	var (
		now         = time.Unix(1e9, 0)
		idle        = func(r *record) { r.UsedAt = now.Add(-time.Hour) }
		almostIdle  = func(r *record) { r.UsedAt = now.Add(-time.Hour + 1) }
		tooOld      = func(r *record) { r.CreatedAt = now.Add(-10 * time.Hour) }
		noTimeouts  = func(r *record) { r.IdleTimeout, r.MaxLifetime = 0, 0 }
		oneshot     = func(r *record) { r.Lifecycle = config.LifecycleOneshot }
		longRunning = func(r *record) { r.Lifecycle = config.LifecycleLongRunning }
		persistent  = func(r *record) { r.Lifecycle = config.LifecyclePersistent }
		toDelete    = func(r *record) { r.DeleteWhenUnused = true }
	)
	base := record{Phase: ready, Lifecycle: config.LifecycleSession, IdleTimeout: time.Hour, MaxLifetime: 10 * time.Hour, CreatedAt: now, UsedAt: now}
	for name, c := range map[string]struct {
		changes changes
		use     usage
		step    cleanUpStep
	}{
		"in use":                           {nil, usage{running: true}, stepKeep},
		"unused, but not for long":         {changes{almostIdle}, usage{unused: true}, stepKeep},
		"idle":                             {changes{idle}, usage{running: true}, stepEvict},
		"idle and stopped":                 {changes{idle}, usage{}, stepEvict},
		"idle oneshot":                     {changes{oneshot, idle}, usage{}, stepEvict},
		"a session has no lifetime":        {changes{tooOld}, usage{running: true}, stepKeep},
		"no idle timeout":                  {changes{idle, noTimeouts}, usage{running: true}, stepKeep},
		"longrunning and idle":             {changes{longRunning, idle}, usage{running: true}, stepStop},
		"longrunning, idle and stopped":    {changes{longRunning, idle}, usage{}, stepKeep},
		"longrunning and too old":          {changes{longRunning, tooOld}, usage{running: true}, stepEvict},
		"longrunning with no timeouts":     {changes{longRunning, idle, tooOld, noTimeouts}, usage{running: true}, stepKeep},
		"persistent":                       {changes{persistent, idle, tooOld}, usage{running: true, unused: true}, stepKeep},
		"evicted already":                  {changes{wasEvicted, idle}, usage{unused: true}, stepKeep},
		"half made":                        {changes{halfMade, persistent}, usage{}, stepEvict},
		"half made keeps its history":      {changes{halfMade, toDelete}, usage{unused: true}, stepEvict},
		"to be deleted, and unused":        {changes{toDelete, persistent}, usage{unused: true}, stepDestroy},
		"to be deleted, and evicted":       {changes{toDelete, wasEvicted}, usage{unused: true}, stepDestroy},
		"to be deleted, but used":          {changes{toDelete}, usage{running: true}, stepKeep},
		"to be deleted, but used and idle": {changes{toDelete, idle}, usage{running: true}, stepEvict},
	} {
		r := changed(base, c.changes)
		assert.Equal(t, c.step, planCleanUp(r, c.use, now), name)
		if c.step != stepKeep {
			assert.NotEqual(t, stepKeep, planCleanUp(r, usage{running: true, unused: true}, now), "%s: the first look must not pass over it", name)
		}
	}
}
