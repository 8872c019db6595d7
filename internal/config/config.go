// Package config finds the project and the state folder, and loads the configuration.
//
// A file is either read exactly as its author meant it or refused, with its name, the line and the
// key. A file that was merely found in a project can neither reach the host nor loosen the user's
// policy until it is trusted. Secrets stay references until they are resolved, and are never printed.
// Loading needs no database and runs no program.
//
// The decoder is written by hand, on the YAML library's syntax tree, because that library's own decoder
// cannot do what these guarantees need: record the file and line of every value, lay one file over
// another key by key, list the keys that need trust, and keep `ref: 1.10` as the text that was typed.
//
// The tags on [Config] are the one description of the keys. The decoder, the JSON Schema and the
// reference page all read them:
//
//	json      the key's name
//	doc       its description
//	enum      the words that it takes, in any letter case, or PROVIDERS for the names of the providers
//	merge     "add" for a list that adds up across files, "whole" for a map that replaces
//	kind      what the text in and below it is: a path on the host, a command, a url, a rule or a host
//	harmless  "yes" if an untrusted file may set it, and all below it
package config

import "time"

// Config is the effective configuration. Paths on the host are absolute. Treat it as read-only.
type Config struct {
	Provider    string                `json:"provider" enum:"PROVIDERS" doc:"Where sandboxes run. local has no isolation, and auto never chooses it."`
	Image       string                `json:"image" harmless:"yes" doc:"The image, for a provider that runs one. Without it, devcontainer.json or the other files of the project choose one."`
	Runtime     string                `json:"runtime" doc:"The Docker runtime, such as runsc for gVisor."`
	Resources   Resources             `json:"resources" harmless:"yes" doc:"Limits on one sandbox."`
	Workspace   Workspace             `json:"workspace" doc:"What a sandbox holds, and how it is set up."`
	Lifecycle   Lifecycle             `json:"lifecycle" doc:"When a sandbox is stopped, checkpointed, evicted and destroyed."`
	Policy      Policy                `json:"policy" harmless:"yes" doc:"What is allowed, asked about and denied."`
	Hooks       Hooks                 `json:"hooks" doc:"Programs that run on the host, with the event as JSON on standard input."`
	Bridge      Bridge                `json:"bridge" doc:"What a sandbox may call on the host."`
	Credentials map[string]Credential `json:"credentials" doc:"Secrets that the proxy adds to HTTPS requests, by host. They never enter a sandbox."`
	Kubernetes  Kubernetes            `json:"kubernetes" doc:"Settings of the kubernetes provider."`
	SSH         SSH                   `json:"ssh" doc:"Settings of the ssh provider."`
	Command     Command               `json:"command" doc:"The programs of the command provider."`
	Hosted      Hosted                `json:"hosted" doc:"Settings of the providers sprites, daytona and vercel."`
	Pools       []Pool                `json:"pools" doc:"Named places to run. The first is the default."`
	Tenants     Tenants               `json:"tenants" doc:"Limits on each tenant of a team server."`
	Strategies  Strategies            `json:"strategies" doc:"Programs that isolate changes in their own way."`
	Store       Store                 `json:"store" doc:"Where records and checkpoints are kept."`
	Projects    map[string]Project    `json:"projects" doc:"Grants and rules for single projects, by folder. Only the user's own file may have them."`
}

// The providers.
const (
	ProviderAuto       = "auto"
	ProviderNative     = "native"
	ProviderDocker     = "docker"
	ProviderKubernetes = "kubernetes"
	ProviderSSH        = "ssh"
	ProviderSprites    = "sprites"
	ProviderDaytona    = "daytona"
	ProviderVercel     = "vercel"
	ProviderCommand    = "command"
	ProviderLocal      = "local"
)

// providerNames are the words that a provider key takes.
var providerNames = []string{
	ProviderAuto, ProviderNative, ProviderDocker, ProviderKubernetes, ProviderSSH,
	ProviderSprites, ProviderDaytona, ProviderVercel, ProviderCommand, ProviderLocal,
}

// Resources limits a sandbox. Zero leaves the provider's default.
type Resources struct {
	Memory Size    `json:"memory" doc:"Memory, such as 2GiB, which is the default on a team server."`
	CPUs   float64 `json:"cpus" doc:"Processor cores, such as 2 or 0.5."`
	PIDs   int64   `json:"pids" doc:"Processes and threads. Unset, 4096, and more on a machine with over 45 cores. On a team server, 2048."`
	Disk   Size    `json:"disk" doc:"The workspace, the home folder and /tmp together. Unset, no limit. On a team server, 10GiB, or less on a small disk."`

	MinFreeDisk Size `json:"min_free_disk" doc:"A command is stopped before it leaves less than this free on a disk. Unset, 1GiB, or a fifth of a small disk."`
}

// Lifecycle says when a sandbox is stopped, checkpointed, evicted and destroyed.
type Lifecycle struct {
	Policy            string        `json:"policy" enum:"oneshot,session,longrunning,persistent" doc:"How long a sandbox lives."`
	IdleTimeout       time.Duration `json:"idle_timeout" doc:"How long a sandbox may go unused. 0 is for ever."`
	MaxLifetime       time.Duration `json:"max_lifetime" doc:"The age at which a longrunning sandbox is evicted. 0 is never."`
	Reuse             string        `json:"reuse" enum:"thread,none" doc:"With none, each run of the server gets a new sandbox."`
	Snapshot          string        `json:"snapshot" enum:"each-change,after-setup,after-run,none" doc:"When automatic checkpoints are taken."`
	DestroyOnComplete bool          `json:"destroy_on_complete" doc:"Destroy the sandbox when the run finishes."`
	OnAbort           string        `json:"on_abort" enum:"stop,destroy" doc:"What an aborted run does to its sandbox."`
}

// The words of [Lifecycle].
const (
	LifecycleOneshot     = "oneshot"
	LifecycleSession     = "session"
	LifecycleLongRunning = "longrunning"
	LifecyclePersistent  = "persistent"

	ReuseThread = "thread"
	ReuseNone   = "none"

	SnapshotEachChange = "each-change"
	SnapshotAfterSetup = "after-setup"
	SnapshotAfterRun   = "after-run"
	SnapshotNone       = "none"

	AbortStop    = "stop"
	AbortDestroy = "destroy"
)

// Hooks are programs to run on the host. An empty one is not set.
type Hooks struct {
	OnFile       []string      `json:"on_file" kind:"command" doc:"Runs for every file event."`
	OnFileCreate []string      `json:"on_file_create" kind:"command" doc:"Runs when a file is created."`
	OnFileChange []string      `json:"on_file_change" kind:"command" doc:"Runs when a file changes."`
	OnFileDelete []string      `json:"on_file_delete" kind:"command" doc:"Runs when a file is deleted."`
	OnReady      []string      `json:"on_ready" kind:"command" doc:"Runs when a sandbox is ready."`
	OnError      []string      `json:"on_error" kind:"command" doc:"Runs when a run fails."`
	OnDestroy    []string      `json:"on_destroy" kind:"command" doc:"Runs when a sandbox is evicted or destroyed."`
	Timeout      time.Duration `json:"timeout" doc:"How long one hook may run."`
}

// Kubernetes holds the settings of the provider of that name.
type Kubernetes struct {
	Context          string `json:"context" doc:"The kubeconfig context. Empty is the current one, or the cluster that the server runs in."`
	Namespace        string `json:"namespace" doc:"The namespace of the pods."`
	RuntimeClass     string `json:"runtime_class" doc:"The pods' RuntimeClass, such as gvisor."`
	AllowOpenNetwork bool   `json:"allow_open_network" doc:"Run even if the cluster does not enforce NetworkPolicy."`
}

// A Pool is a named place to run sandboxes.
type Pool struct {
	Name       string `json:"name" doc:"The pool's name."`
	Provider   string `json:"provider" enum:"PROVIDERS" doc:"Its provider. The default is the top-level one."`
	Address    string `json:"address" doc:"The engine's address. Empty is the provider's default."`
	MaxTotal   int    `json:"max_total" doc:"The most sandboxes in it. 0 is no limit."`
	MaxPerUser int    `json:"max_per_user" doc:"The most sandboxes of one user in it. 0 is no limit."`
}

// Strategies names the custom strategies.
type Strategies struct {
	AllowedPrefixes []string            `json:"allowed_prefixes" kind:"path" doc:"The folders that a strategy's program may be in."`
	Custom          map[string]Strategy `json:"custom" doc:"Strategies by name."`
}

// A Strategy is a program that speaks MCP on stdio and publishes the nine operations.
type Strategy struct {
	Command []string `json:"command" kind:"command" doc:"The program and its arguments."`
}

// Store says where state is kept, and how much of it.
type Store struct {
	Database string        `json:"database" kind:"url" doc:"A postgres:// URL. Empty is SQLite in the state folder."`
	Blobs    string        `json:"blobs" kind:"url" doc:"s3://BUCKET?endpoint=URL. Empty is files in the state folder."`
	KeepFor  time.Duration `json:"keep_for" doc:"Automatic checkpoints older than this are pruned. 0 keeps them."`
	MaxSize  Size          `json:"max_size" doc:"Above this size a sandbox's oldest automatic checkpoints are pruned. 0 is no limit."`
}

// Default returns the configuration that holds when no file sets anything.
func Default() Config {
	const day = 24 * time.Hour
	return Config{
		Provider: ProviderAuto,
		Workspace: Workspace{
			Strategy:   StrategyCopyOnWrite,
			FileEvents: true,
			MaxFiles:   1_000_000,
			MaxSize:    20 * GiB,
		},
		Lifecycle: Lifecycle{
			Policy:      LifecycleSession,
			IdleTimeout: day,
			MaxLifetime: 7 * day,
			Reuse:       ReuseThread,
			Snapshot:    SnapshotEachChange,
			OnAbort:     AbortStop,
		},
		Hooks:      Hooks{Timeout: 30 * time.Second},
		Bridge:     Bridge{Tunnel: TunnelNone, Timeout: time.Minute},
		Kubernetes: Kubernetes{Namespace: "default"},
		Store:      Store{KeepFor: 30 * day, MaxSize: 20 * GiB},
	}
}
