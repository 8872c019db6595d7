package provider

import (
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
)

// A Kind is what the configuration names under provider, such as docker. It opens one [Provider] for each engine.
type Kind struct {
	Name string

	// Properties belong to the kind and not to an open provider, since a sandbox must have a key and be
	// listed even where its engine cannot be opened.
	Properties Properties

	// EngineProperties is for a kind whose properties depend on its settings: see [Kind.PropertiesOf]. It is nil for most.
	EngineProperties func(Engine) Properties

	// Engine returns the engine for a pool's address, with those settings of the configuration that are
	// needed to reach it. It is nil for a kind whose only engine is this machine.
	Engine func(c *config.Config, address string) Engine

	// Open returns the provider of an engine, which the caller must close. It does not contact the engine.
	Open func(Engine, Host) (Provider, error)
}

// Properties are all that the rest of the product knows of how providers differ.
type Properties struct {
	// Auto makes it a candidate for provider: auto.
	Auto bool

	// Unisolated says that commands run on this machine, with the user's rights, files and network.
	Unisolated bool

	// RunsImage says that an environment needs [Spec.Image]. Without this, an image is refused.
	RunsImage bool

	// BuildsImage says that [Provider.PrepareImage] can build one.
	BuildsImage bool

	// SetsUser says that commands run as [Spec.User].
	SetsUser bool

	// OnHost says that a workspace is a folder on this machine: see [Provider.Folders]. The manager fills a
	// new one directly, by reflink where it can, between Create and the first Connect.
	OnHost bool

	// Remote says that an environment is across a network. So bytes and round trips on the guest's stream are
	// slow, the stream can drop while the guest lives on, and no path of this machine can be shown there.
	Remote bool

	// Hosted says that an environment is on another company's machines. A person must agree before a project goes there.
	Hosted bool

	// HidesAtStart says that each start applies [Spec.Hidden] anew. Otherwise only Create applies it.
	HidesAtStart bool

	// StopLosesFiles says that an environment is gone after Stop. The manager then saves it first.
	StopLosesFiles bool

	// MinResources are the lowest limits that leave room for a small command beside the guest.
	MinResources Resources
}

// MinMemory is enough for the guest and a small command.
const MinMemory = int64(32 * config.MiB)

// An Engine is a place that runs sandboxes, such as one Docker daemon or one cluster. It is kept in each
// sandbox's record, so that any process can reach the sandbox without its configuration. So it holds no
// secret, and its JSON form is part of the state format. When it changes, the sandbox is rebuilt.
type Engine struct {
	Provider   string            `json:"provider"` // the kind's name, and never auto
	Address    string            `json:"address,omitempty"`
	Runtime    string            `json:"runtime,omitempty"`
	Kubernetes config.Kubernetes `json:"kubernetes,omitzero"`

	// Settings are those of any other kind, in a form that the kind chooses.
	Settings string `json:"settings,omitempty"`
}

// Host is what a provider may need to know of this machine. It does not change while the process runs.
type Host struct {
	StateDir string
	Home     string // the user's home folder
	Binary   string // the program that is the guest, or has it beside it; "" is this one
}

// Kinds lists the providers of a build. Auto tries its candidates in this order.
type Kinds []Kind

// Get returns the kind with a name. An unknown name, as in a record from another version, gives a kind
// with no properties whose Open fails.
func (kinds Kinds) Get(name string) Kind {
	for _, kind := range kinds {
		if kind.Name == name {
			return kind
		}
	}
	return Kind{Name: name, Open: func(Engine, Host) (Provider, error) {
		return nil, errs.Unavailable.Errorf("this build has no provider %q", name)
	}}
}

// EngineAt returns the kind's engine for a pool's address.
func (k Kind) EngineAt(c *config.Config, address string) (engine Engine) {
	if k.Engine != nil {
		engine = k.Engine(c, address)
	}
	engine.Provider = k.Name
	return engine
}

// PropertiesOf returns the properties that the kind has on one engine.
func (k Kind) PropertiesOf(engine Engine) Properties {
	if k.EngineProperties != nil {
		return k.EngineProperties(engine)
	}
	return k.Properties
}
