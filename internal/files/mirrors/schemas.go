package mirrors

import (
	"cmp"
	"encoding/json"
	"encoding/xml"
	"reflect"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
)

// These types list the keys that may enter a sandbox, since decoding drops all the others. A field has the type any if
// the tool accepts several forms for it.

type cargoSettings struct {
	Source map[string]struct {
		ReplaceWith   string `toml:"replace-with,omitempty"`
		Registry      string `toml:"registry,omitempty"`
		LocalRegistry string `toml:"local-registry,omitempty"`
		Directory     string `toml:"directory,omitempty"`
		Git           string `toml:"git,omitempty"`
		Branch        string `toml:"branch,omitempty"`
		Tag           string `toml:"tag,omitempty"`
		Rev           string `toml:"rev,omitempty"`
	} `toml:"source,omitempty"`
	Registries map[string]struct {
		Index    string `toml:"index,omitempty"`
		Protocol string `toml:"protocol,omitempty"`
	} `toml:"registries,omitempty"`
	Registry struct {
		Default string `toml:"default,omitempty"`
	} `toml:"registry,omitempty"`
	Build struct {
		Target      any   `toml:"target,omitempty"`
		Rustflags   any   `toml:"rustflags,omitempty"`
		Incremental *bool `toml:"incremental,omitempty"`
	} `toml:"build,omitempty"`
	Target map[string]struct {
		Linker    string `toml:"linker,omitempty"`
		Rustflags any    `toml:"rustflags,omitempty"`
	} `toml:"target,omitempty"`
	Net struct {
		Offline         bool `toml:"offline,omitempty"`
		GitFetchWithCLI bool `toml:"git-fetch-with-cli,omitempty"`
	} `toml:"net,omitempty"`
	HTTP struct {
		CAInfo string `toml:"cainfo,omitempty"`
	} `toml:"http,omitempty"`
}

func (s Settings) cargoHome() string { return cmp.Or(s["CARGO_HOME"], s.InHome(".cargo")) }

func (s Settings) readCargo() string {
	return cmp.Or(read(s.cargoHome()+"/config"), read(s.cargoHome()+"/config.toml"))
}

func (s Settings) cargoPaths() []string {
	var settings cargoSettings
	_ = toml.Unmarshal([]byte(s.readCargo()), &settings) // Cargo reports a bad file itself.
	paths := []string{settings.HTTP.CAInfo}
	for _, source := range settings.Source {
		paths = append(paths, source.Directory, source.LocalRegistry)
	}
	return paths
}

type uvSettings struct {
	IndexURL      string   `toml:"index-url,omitempty"`
	ExtraIndexURL []string `toml:"extra-index-url,omitempty"`
	NativeTLS     bool     `toml:"native-tls,omitempty"`
	Index         []struct {
		Name     string `toml:"name,omitempty"`
		URL      string `toml:"url"`
		Default  bool   `toml:"default,omitempty"`
		Explicit bool   `toml:"explicit,omitempty"`
	} `toml:"index,omitempty"`
}

// A miseVersion is what mise's shims choose a program by. A tool's other options, such as install_env, may hold secrets.
type miseVersion struct {
	Version string `json:"version" toml:"version,omitempty"`
	Prefix  string `json:"prefix" toml:"prefix,omitempty"`
	Ref     string `json:"ref" toml:"ref,omitempty"`
	Path    string `json:"path" toml:"path,omitempty"`
	Exe     string `json:"exe" toml:"exe,omitempty"`
	Bin     string `json:"bin" toml:"bin,omitempty"`
	BinPath string `json:"bin_path" toml:"bin_path,omitempty"`
}

// miseVersions are written as a text, a table, or a list of either.
type miseVersions []miseVersion

func (m *miseVersions) UnmarshalJSON(data []byte) (err error) {
	var one miseVersion
	switch data[0] {
	case '[':
		var each []miseVersions
		err = json.Unmarshal(data, &each)
		*m = slices.Concat(each...)
		return err
	case '{':
		err = json.Unmarshal(data, &one)
	default:
		err = json.Unmarshal(data, &one.Version)
	}
	*m = miseVersions{one}
	return err
}

// filterMise goes by way of JSON, whose decoder lets a type take several forms.
func filterMise(text string) string {
	var given struct{ Tools any }
	var kept struct {
		Tools map[string]miseVersions `toml:"tools"`
	}
	_ = toml.Unmarshal([]byte(text), &given) // A file that mise would refuse gives nothing.
	if encoded, _ := json.Marshal(given); json.Unmarshal(encoded, &kept) != nil || kept.Tools == nil {
		return ""
	}
	filtered, _ := toml.Marshal(kept) // What was decoded can be encoded.
	return string(filtered)
}

// filterTOML returns "" for a file that the tool itself would refuse.
func filterTOML[Kept any](text string) string {
	var kept Kept
	if text == "" || toml.Unmarshal([]byte(text), &kept) != nil || reflect.ValueOf(kept).IsZero() {
		return ""
	}
	filtered, _ := toml.Marshal(kept) // What was decoded can be encoded.
	return string(filtered)
}

type mavenSettings struct {
	XMLName         xml.Name `xml:"settings"`
	LocalRepository string   `xml:"localRepository,omitempty"`
	Offline         string   `xml:"offline,omitempty"`
	Mirrors         []struct {
		ID       string `xml:"id"`
		URL      string `xml:"url"`
		MirrorOf string `xml:"mirrorOf"`
	} `xml:"mirrors>mirror"`
	Profiles []struct {
		ID                 string            `xml:"id"`
		ActiveByDefault    string            `xml:"activation>activeByDefault,omitempty"`
		Repositories       []mavenRepository `xml:"repositories>repository"`
		PluginRepositories []mavenRepository `xml:"pluginRepositories>pluginRepository"`
	} `xml:"profiles>profile"`
	ActiveProfiles []string `xml:"activeProfiles>activeProfile"`
}

type mavenRepository struct {
	ID        string `xml:"id"`
	URL       string `xml:"url"`
	Releases  string `xml:"releases>enabled,omitempty"`
	Snapshots string `xml:"snapshots>enabled,omitempty"`
}

func (s Settings) readMaven() (settings mavenSettings, ok bool) {
	text := read(s.InHome(".m2/settings.xml"))
	ok = text != "" && xml.Unmarshal([]byte(text), &settings) == nil
	return settings, ok
}

func (s Settings) mavenSettings() string {
	settings, ok := s.readMaven()
	if !ok {
		return ""
	}
	filtered, _ := xml.MarshalIndent(settings, "", "  ") // What was decoded can be encoded.
	return string(filtered) + "\n"
}

// MavenRepository returns the folder of Maven's cache if the settings move it.
func (s Settings) MavenRepository() string {
	settings, _ := s.readMaven()
	return strings.ReplaceAll(strings.TrimSpace(settings.LocalRepository), "${user.home}", s["HOME"])
}
