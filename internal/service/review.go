package service

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/workspace"
)

// A View says what is reviewed. With only a sandbox, it is that one's unapplied changes.
type View struct {
	Target
	Checkpoint string `json:"checkpoint,omitempty"` // what this one changed, or for an apply what it wrote
	Against    string `json:"against,omitempty"`    // how the sandbox differs from the one with this name
}

// A ReviewRequest asks for the list of a view's changes.
type ReviewRequest struct {
	View
	Known string `json:"known,omitempty"` // the version that the caller has; if it still holds, the result has nothing else
}

// A ReviewResult lists every change of a view, without the lines. Its paths start at the workspace's root.
type ReviewResult struct {
	Version    string        `json:"version" mask:"-"`
	Checkpoint string        `json:"checkpoint,omitempty" mask:"-"` // the newer side
	Files      []FileReview  `json:"files,omitempty"`
	Branches   []BranchMoved `json:"branches,omitempty"`
	Folders    []string      `json:"folders,omitempty"` // see [workspace.Difference.Folders]

	// These are for the unapplied changes.
	CanApply     bool     `json:"can_apply,omitempty"`
	Plan         string   `json:"plan,omitempty" mask:"-"` // see [ApplyRequest.Reviewed]
	Refusal      string   `json:"refusal,omitempty"`       // why an apply would be refused
	Surprises    []string `json:"surprises,omitempty"`
	Branch       string   `json:"branch,omitempty"` // that the sandbox is on
	ProjectMoved bool     `json:"project_moved,omitempty"`
	Notes
}

// A FileReview is the change to one file or link. A rename is one change.
type FileReview struct {
	Change
	Key      string `json:"key" mask:"-"`                // see [workspace.FileChange]
	Branch   string `json:"branch,omitempty"`            // whose commits make the change, if it is not the working tree's
	Mark     string `json:"mark,omitempty" mask:"-"`     // untracked or ignored, in the project
	Conflict string `json:"conflict,omitempty" mask:"-"` // a [workspace.ConflictKind]
	Steers   bool   `json:"steers,omitempty"`            // it runs or steers programs on the host
	Remark   string `json:"remark,omitempty"`            // what lines cannot show, such as a new mode
	Added    int    `json:"added"`
	Deleted  int    `json:"deleted"`
	Binary   bool   `json:"binary,omitempty"`
}

const (
	// keptReviews is how many reviews are remembered. A tab shows one at a time.
	keptReviews = 4
	// reviewedCommits is how many commits of a branch are listed.
	reviewedCommits = 1000
)

// A reviewCache remembers the latest reviews, so that their files can be read one by one.
type reviewCache struct {
	mu     sync.Mutex
	recent *simplelru.LRU[reviewName, *keptReview]

	content sync.Mutex // held while a file is read, so that only one is in memory; it guards the fields below
	copies  workspace.Copies
	file    *comparedFile // the last that was read
}

type reviewName struct {
	scope gate.Scope
	view  View
}

// A keptReview never changes.
type keptReview struct {
	version string
	inputs  string // see [workspace.Workspace.ReviewInputs]
	config  *config.Loaded
	files   map[string]keptFile // by key
}

type keptFile struct {
	workspace.FileChange
	stat merge.Stat
}

// get returns an empty review for one that is not remembered.
func (r *reviewCache) get(name reviewName) *keptReview {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.recent != nil {
		if kept, ok := r.recent.Get(name); ok {
			return kept
		}
	}
	return &keptReview{}
}

func (r *reviewCache) put(name reviewName, kept *keptReview) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.recent == nil {
		r.recent, _ = simplelru.NewLRU[reviewName, *keptReview](keptReviews, nil) // It fails only for a size below one.
	}
	r.recent.Add(name, kept)
}

// A reviewer reads one view.
type reviewer struct {
	*call
	cached  reviewName
	stored  *workspace.Workspace
	request workspace.ReviewRequest
}

// viewOperation is a query about a view. Unlike [Service.Diff] it never reaches the sandbox, and is not audited.
func viewOperation[R any](ctx context.Context, view View, query func(reviewer) (R, error)) operation[R] {
	return operation[R]{
		tool: "diff", target: view.Target,
		query: func(c *call) (none R, err error) {
			if err := c.needUser("review"); err != nil {
				return none, err
			}
			c.masker = mask.New(c.backend.secrets.Configured()...) // A person sees their own .env values.
			r := reviewer{call: c, cached: reviewName{c.scope, view}, request: workspace.ReviewRequest{Checkpoint: view.Checkpoint, Audience: c.audience()}}
			if r.stored, err = c.backend.manager.Reader.Stored(ctx, c.loaded, c.ref()); err != nil {
				return none, err
			}
			if view.Against != "" {
				if view.Checkpoint != "" {
					return none, errs.InvalidArgument.Errorf("give either a checkpoint or another sandbox to compare with")
				}
				other, err := c.backend.manager.Reader.History(ctx, c.loaded, sandbox.Ref{Tenant: c.caller.Tenant, Name: view.Against})
				if err != nil {
					return none, err
				}
				r.request.Against = &other
			}
			return query(r)
		},
	}
}

// Review lists the changes of a view. With a version that still holds it costs little, so it may be called often.
func (s *Service) Review(ctx context.Context, caller Caller, request ReviewRequest) (ReviewResult, error) {
	return perform(ctx, s, caller, viewOperation(ctx, request.View, func(r reviewer) (result ReviewResult, _ error) {
		last := r.backend.reviews.get(r.cached)
		inputs, err := r.stored.ReviewInputs(ctx, r.request)
		if err != nil {
			return result, err
		}
		if request.Known != "" && request.Known == last.version && inputs == last.inputs && r.loaded == last.config {
			return ReviewResult{Version: last.version}, nil
		}
		kept := &keptReview{inputs: inputs, config: r.loaded, files: map[string]keptFile{}}
		err = r.stored.Review(ctx, r.request, func(review *workspace.Review) error {
			result = r.describe(review)
			steering := slices.Sorted(slices.Values(review.Steering))
			for i, change := range review.Files {
				file, counted := last.files[change.Key]
				if !counted {
					stat, err := review.Stat(ctx, i)
					if err != nil {
						return err
					}
					file = keptFile{change, stat}
				}
				kept.files[change.Key] = file
				_, steers := slices.BinarySearch(steering, change.Path)
				_, steered := slices.BinarySearch(steering, change.From)
				result.Files = append(result.Files, describeFile(change, file.stat, steers || steered))
			}
			return nil
		})
		if err != nil {
			return result, err
		}
		result.Version = digest(result)
		kept.version = result.Version
		r.backend.reviews.put(r.cached, kept)
		if request.Known == result.Version {
			result = ReviewResult{Version: result.Version}
		}
		return result, nil
	}))
}

// describe returns all of a review but its files.
func (r reviewer) describe(review *workspace.Review) ReviewResult {
	result := ReviewResult{
		Checkpoint: review.Checkpoint, Branches: r.branchesMoved(&review.Plan, false), Folders: review.Folders,
		CanApply: review.CanApply && r.needOwnProject() == nil, Plan: review.Digest, Refusal: review.Refusal, Surprises: review.Surprises,
		Branch: review.Branch, ProjectMoved: review.ProjectMoved, Notes: Notes{review.Notes},
	}
	for i, branch := range review.Branches {
		result.Branches[i].Commits = slices.Clone(branch.Commits[:min(len(branch.Commits), reviewedCommits)])
	}
	for _, m := range review.Moves {
		summary := fmt.Sprintf("the branch %s moved from %.10s to %.10s", m.Branch(), m.Old, m.New)
		if m.Old == "" {
			summary = fmt.Sprintf("the new branch %s at %.10s", m.Branch(), m.New)
		}
		result.Branches = append(result.Branches, BranchMoved{Name: m.Branch(), Repository: m.Dir, Summary: summary})
	}
	return result
}

func describeFile(f workspace.FileChange, stat merge.Stat, steers bool) FileReview {
	operation := cmp.Or(string(tree.Delta{Old: f.Before, New: f.After}.Operation()), Modified)
	return FileReview{
		Change: Change{Path: f.Path, Operation: operation, From: f.From},
		Key:    f.Key, Branch: f.Branch, Mark: f.Mark, Conflict: string(f.Conflict), Steers: steers, Remark: remarkOn(f.Before, f.After),
		Added: stat.Added, Deleted: stat.Deleted, Binary: stat.Binary,
	}
}

func remarkOn(before, after tree.Entry) string {
	const executable = 0o111
	switch {
	case after.Kind == tree.Link, before.Kind == tree.Link && !after.IsLeaf():
		return "link"
	case before.Kind == tree.Link:
		return "was a link"
	case after.Kind != tree.File:
	case before.Kind == tree.File && before.Mode != after.Mode:
		return fmt.Sprintf("mode %04o to %04o", before.Mode, after.Mode)
	case before.Kind != tree.File && after.Mode&executable != 0:
		return "executable"
	}
	return ""
}
