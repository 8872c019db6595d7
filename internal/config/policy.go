package config

// Policy is a policy block as it was written. Decide with the compiled one in [Loaded].
type Policy struct {
	Default      string       `json:"default" enum:"allow,ask,deny" doc:"The decision where no rule matches. In a policy block it is ask unless set."`
	Commands     Rules        `json:"commands" doc:"Patterns for commands."`
	Capabilities Capabilities `json:"capabilities" doc:"Decisions for whole kinds of action."`
	Hosts        Rules        `json:"hosts" doc:"Patterns for hosts, each with an optional port."`
	HostTools    Rules        `json:"host_tools" doc:"Patterns for the names of host tools."`
	SafeEnv      []string     `json:"safe_env" doc:"More variables that an allowed command may be given."`
	Presets      []string     `json:"presets" enum:"registries" doc:"Named sets of hosts to allow. registries is those that your package managers report."`
}

// PresetRegistries allows the registries that the user's own package managers report.
const PresetRegistries = "registries"

// Rules are patterns by decision.
type Rules struct {
	Allow []string `json:"allow" doc:"What is allowed."`
	Ask   []string `json:"ask" merge:"add" doc:"What needs approval. Adds up across files."`
	Deny  []string `json:"deny" merge:"add" doc:"What is refused. Adds up across files."`
}

// Capabilities are decisions for whole kinds of action. An empty one is not set.
type Capabilities struct {
	FileWrite string `json:"file_write" enum:"allow,ask,deny" doc:"Writing files. Falls to default."`
	Network   string `json:"network" enum:"allow,ask,deny" doc:"Connecting to a public host that no rule names. Falls to default."`
	Apply     string `json:"apply" enum:"allow,ask,deny" doc:"Applying changes to the project. Falls to ask, or to deny if that is the default."`
}

// A Project holds what the user has approved for good in one project. A grant settles what would
// ask. It never lifts a denial, and is not a policy block.
type Project struct {
	Commands     []string `json:"commands" doc:"Command lines that need no approval, matched exactly."`
	Hosts        []string `json:"hosts" doc:"Hosts, with their ports, that need no approval."`
	HostTools    []string `json:"host_tools" doc:"Host tools that need no approval."`
	Capabilities []string `json:"capabilities" enum:"file_write,apply" doc:"Capabilities that need no approval."`
}
