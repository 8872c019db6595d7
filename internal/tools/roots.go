package tools

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/tools/elicit"
)

const (
	rootsInput = "roots"

	// maxLeftWork is how many sandboxes are named when the client leaves their project.
	maxLeftWork = 3
)

// A location is where the client is.
type location struct {
	project string // "" if it is in none
	workDir string // for [service.Caller]
}

// A follower sends each call of the one local client to the project that the client is in at that moment.
//
// It asks for the client's roots on every call. Revision 2026-07-28 has no notice of changed roots, and on the
// older ones a call can overtake that notice.
type follower struct {
	service *service.Service
	pinned  bool   // --project chose the project, so a move is only reported
	scratch string // see [Options.Scratch]

	// start returns the location of the server's own folder.
	start func() location

	mu      sync.Mutex
	current *location // nil until a root has named a project
	told    *location // where the model believes that it is; nil until its first result
	// workDirs has one folder for each project. The service takes a second folder for a second agent.
	workDirs map[string]string
}

func newFollower(svc *service.Service, options Options) *follower {
	f := &follower{service: svc, pinned: options.Project != "", scratch: options.Scratch, workDirs: map[string]string{}}
	f.start = sync.OnceValue(func() location {
		if !svc.HasProject("") {
			return location{}
		}
		return location{project: projectOf(config.Flags{Project: options.Project})}
	})
	return f
}

// workDir returns the folder of the latest call, for a request that cannot ask for roots.
func (f *follower) workDir() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.current == nil {
		return ""
	}
	return f.current.workDir
}

// askForRoots returns the question for a client that has roots and has not answered anything yet, or else nil.
func askForRoots(ctx context.Context, request mcp.CallToolRequest) *mcp.CallToolResult {
	if elicit.ClientOf(ctx).Capabilities.Roots == nil || len(request.Params.InputResponses) > 0 {
		return nil
	}
	return server.NewInputRequestBuilder("").Roots(rootsInput).ToolResult()
}

// locate returns where a call goes. If its roots name no project, the client is taken to be where it was.
func (f *follower) locate(request mcp.CallToolRequest) (location, error) {
	root, found := f.choose(server.RootsResponse(request.Params.InputResponses, rootsInput))
	start := f.start()
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case found && (f.pinned || root.project == start.project):
		root.workDir = ""
	case found:
		if first, ok := f.workDirs[root.project]; ok && isFolder(first) {
			root.workDir = first
		}
		f.workDirs[root.project] = root.workDir
	case f.current != nil:
		root = *f.current
	case start.project == "" && f.scratch != "":
		if err := makeScratch(f.scratch); err != nil {
			return location{}, errs.Unavailable.Errorf("there is no project, and no scratch folder: %w; ask the user to start the client in a project's folder", err)
		}
		root = location{project: f.scratch, workDir: f.scratch}
	default:
		return start, nil
	}
	f.current = &root
	return root, nil
}

// choose returns the first root that is in a project. Clients list the folder that they are in first, but an editor
// with several folders open may have started this server for another of them. So the server's own project wins if
// it is listed, unless the first is a linked worktree, which the client has entered.
func (f *follower) choose(listed *mcp.ListRootsResult) (_ location, found bool) {
	if listed == nil {
		return location{}, false
	}
	var roots []location
	for _, root := range listed.Roots {
		if folder := localFolder(root.URI); folder != "" {
			if project := projectOf(config.Flags{WorkDir: folder}); project != "" {
				roots = append(roots, location{project, folder})
			}
		}
	}
	if len(roots) == 0 {
		return location{}, false
	}
	own := slices.IndexFunc(roots, func(root location) bool { return root.project == f.start().project })
	if git, err := os.Lstat(filepath.Join(roots[0].project, ".git")); own < 0 || err == nil && git.Mode().IsRegular() {
		return roots[0], true
	}
	return roots[own], true
}

// notices returns what the model must know if a call went elsewhere than the one before, and counts that as told.
func (f *follower) notices(ctx context.Context, now location) []string {
	before := f.start()
	f.mu.Lock()
	told := f.told
	f.told = &now
	f.mu.Unlock()
	if told != nil {
		before = *told
	}
	var notices []string
	switch {
	case now.project == before.project:
		return nil
	case f.pinned && now.project == f.start().project:
		return nil
	case f.pinned:
		return []string{fmt.Sprintf("The client is in %s, but this server was started with --project, so these tools still work on %s, "+
			"and apply writes there. Tell the user if that is not what they want.", now.project, f.start().project)}
	case now.project == f.scratch:
		return []string{fmt.Sprintf("The client is in no project, so these tools work on a copy of the scratch folder %s, and apply writes there. "+
			"They cannot see the user's other files. For those, the user must start the client in a project's folder.", f.scratch)}
	case before.project == "":
		return nil
	default:
		notices = append(notices, fmt.Sprintf("The client is now in %s. These tools have followed it: they work on a copy of that folder, "+
			"with its own sandboxes and checkpoints, and apply writes there. Nothing came along from %s.", now.project, before.project))
	}
	left, err := f.service.OtherWork(ctx, service.Caller{WorkDir: before.workDir})
	if err != nil {
		return append(notices, fmt.Sprintf("Whether %s has unapplied work could not be read. The user can look with: sandbox-mcp ls --project %s",
			before.project, text.Quote(before.project)))
	}
	for _, work := range left[:min(len(left), maxLeftWork)] {
		notices = append(notices, fmt.Sprintf("There, the sandbox %q keeps %s. To apply that, go back, or have the user run: sandbox-mcp apply --project %s --sandbox %[1]s",
			work.Sandbox, work.Summary, text.Quote(before.project)))
	}
	if len(left) > maxLeftWork {
		notices = append(notices, fmt.Sprintf("%d more of its sandboxes have unapplied work.", len(left)-maxLeftWork))
	}
	return notices
}

// makeScratch refuses a folder inside a repository, since that whole repository would be the project.
func makeScratch(folder string) error {
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return err
	}
	resolved, err := filepath.EvalSymlinks(folder)
	if err == nil && projectOf(config.Flags{WorkDir: folder}) != resolved {
		return fmt.Errorf("%s cannot be a project of its own", folder)
	}
	return err
}

// projectOf returns the project that a start with these flags finds, or "" if it finds none.
func projectOf(flags config.Flags) string {
	flags.StateDir = "/" // It plays no part, but without a home folder it has to be named.
	places, err := config.Locate(flags)
	if err != nil || places.CheckProject() != nil {
		return ""
	}
	return places.Project
}

func localFolder(uri string) string {
	parsed, err := url.Parse(uri)
	if err != nil || parsed.Scheme != "file" || (parsed.Host != "" && parsed.Host != "localhost") || !isFolder(parsed.Path) {
		return ""
	}
	return parsed.Path
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
