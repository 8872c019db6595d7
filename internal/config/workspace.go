package config

// Workspace defines what a sandbox holds.
type Workspace struct {
	Source         Source            `json:"source" merge:"whole" doc:"Where the files come from: one of path, git and empty. The default is the project, and on a team's server its committed files alone."`
	Root           string            `json:"root" doc:"The workspace's path inside the sandbox. The default is the project's own path."`
	Strategy       string            `json:"strategy" doc:"copy_on_write, none (work in the project itself), or a name under strategies.custom."`
	Exclude        []string          `json:"exclude" harmless:"yes" doc:"Gitignore patterns of what is neither copied, checkpointed nor touched by a restore."`
	Caches         []string          `json:"caches" harmless:"yes" doc:"Gitignore patterns of what is copied but never checkpointed."`
	FileEvents     bool              `json:"file_events" doc:"Watch the workspace for changes."`
	Mounts         []string          `json:"mounts" kind:"path" doc:"More paths of the host to show, read-only."`
	Env            map[string]string `json:"env" harmless:"yes" doc:"Variables for commands in the sandbox. Hooks and host tools do not get them."`
	Secrets        map[string]Secret `json:"secrets" doc:"Variables whose values are read late, masked in results and never stored."`
	ShowEnvSecrets bool              `json:"show_env_secrets" doc:"Do not mask the secrets of ignored .env files in results."`
	Setup          []Step            `json:"setup" harmless:"yes" doc:"Commands that prepare a new sandbox, in order. A step is a command, or a group under parallel."`
	Scripts        map[string]string `json:"scripts" harmless:"yes" doc:"Names for command lines."`
	Instructions   string            `json:"instructions" harmless:"yes" doc:"Text for a harness that runs inside."`
	Skills         []Skill           `json:"skills" doc:"Files, repositories and MCP servers for a harness that runs inside."`
	Plugins        []string          `json:"plugins" doc:"Plugins for a harness that runs inside."`
	MaxFiles       int64             `json:"max_files" doc:"The most files that are copied and checkpointed."`
	MaxSize        Size              `json:"max_size" doc:"The most bytes that are copied and checkpointed."`
}

// The built-in strategies.
const (
	StrategyCopyOnWrite = "copy_on_write"
	StrategyNone        = "none"
)

// A Source is where a workspace's files come from. After loading, exactly one of Path, Git and Empty
// is set: Path is the project unless a file says otherwise.
type Source struct {
	Path    string   `json:"path" doc:"A folder on the host, relative to the project."`
	Git     string   `json:"git" kind:"url" doc:"The URL of a repository to clone."`
	Ref     string   `json:"ref" doc:"Its branch, tag or commit."`
	Depth   int      `json:"depth" doc:"How many commits to fetch. 0 is all."`
	Token   Secret   `json:"token" doc:"The token to clone with. A team's users also fetch and push with it. It never enters a sandbox."`
	Pushers []string `json:"pushers" doc:"Who may approve their own pushes on a team server: USER, ORG/USER, ORG/* or *. For all others, the operator approves."`
	Empty   bool     `json:"empty" doc:"Start with no files."`
}

// IsPusher reports whether a tenant may approve its own pushes.
func (s Source) IsPusher(tenant string) bool { return namesTenant(s.Pushers, tenant) }

// A Step of the set-up is either one command or a group of commands that run together.
type Step struct {
	Run      string   `json:"run" doc:"One command. A bare string means the same."`
	Parallel []string `json:"parallel" doc:"Commands that run together."`
}

// Commands returns the step's one command, or those of its group.
func (s Step) Commands() []string {
	if s.Run != "" {
		return []string{s.Run}
	}
	return s.Parallel
}

// A Skill is given to a harness. Exactly one of File, Git and MCP is set.
type Skill struct {
	File    string            `json:"file" doc:"The path of a file to write for the harness."`
	Content string            `json:"content" doc:"That file's text."`
	Git     string            `json:"git" kind:"url" doc:"The URL of a repository of skills."`
	Ref     string            `json:"ref" doc:"Its branch, tag or commit."`
	Secret  Secret            `json:"secret" doc:"The token to clone it with."`
	MCP     string            `json:"mcp" doc:"The name of an MCP server."`
	URL     string            `json:"url" kind:"url" doc:"That server's URL."`
	Headers map[string]Secret `json:"headers" doc:"Headers to send to it."`
}
