package autoimage

import (
	"cmp"
	"encoding/json"
	"encoding/xml"
	"go/version"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"sandbox-mcp/internal/config"
)

// A source is a file that may ask for a version. Find returns the version or range as it is written, or "".
type source struct {
	file string
	find func(content string) string
}

func (s source) read(folder string) string {
	content, err := config.ReadText(filepath.Join(folder, s.file))
	if err != nil {
		return ""
	}
	return s.find(content)
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// wordAfter returns the second word of the first line that starts with one of the names.
func wordAfter(content string, names ...string) string {
	for line := range strings.Lines(content) {
		if words := strings.Fields(line); len(words) > 1 && slices.Contains(names, words[0]) {
			return words[1]
		}
	}
	return ""
}

func firstLine(file string) source {
	return source{file, func(content string) string {
		for line := range strings.Lines(content) {
			line, _, _ = strings.Cut(line, "#")
			if line = strings.TrimSpace(line); line != "" {
				return line
			}
		}
		return ""
	}}
}

// tomlKey finds a string below nested tables, or the first of a list of them.
func tomlKey(file string, keys ...string) source {
	return source{file, func(content string) string {
		var value any
		_ = toml.Unmarshal([]byte(content), &value) // A damaged file asks for nothing.
		for _, key := range keys {
			table, _ := value.(map[string]any)
			value = table[key]
		}
		if list, ok := value.([]any); ok && len(list) > 0 {
			value = list[0]
		}
		found, _ := value.(string)
		return found
	}}
}

// managers returns the files of mise and asdf, for a tool with these names.
func managers(names ...string) []source {
	return []source{
		tomlKey("mise.toml", "tools", names[0]), tomlKey(".mise.toml", "tools", names[0]),
		{".tool-versions", func(content string) string { return wordAfter(content, names...) }},
	}
}

// goFile finds the later of the versions in the go and toolchain lines.
func goFile(file string) source {
	return source{file, func(content string) string {
		language, toolchain := version.Lang("go"+wordAfter(content, "go")), version.Lang(wordAfter(content, "toolchain"))
		return strings.TrimPrefix(slices.MaxFunc([]string{language, toolchain}, version.Compare), "go")
	}}
}

// nvmFile also knows the names of Node's long-term releases.
func nvmFile(file string) source {
	releases := map[string]string{"lts/gallium": "16", "lts/hydrogen": "18", "lts/iron": "20", "lts/jod": "22", "lts/krypton": "24"}
	return source{file, func(content string) string {
		line := firstLine(file).find(content)
		return cmp.Or(releases[strings.ToLower(line)], line)
	}}
}

func nodeOfPackage(content string) string {
	var manifest struct{ Volta, Engines struct{ Node string } }
	_ = json.Unmarshal([]byte(content), &manifest) // What is damaged stays empty.
	return cmp.Or(manifest.Volta.Node, manifest.Engines.Node)
}

// javaSources reduce what they find, such as temurin-17.0.2, 21.0.1-tem or 1.8, to the number of the release.
func javaSources() []source {
	sdkman := source{".sdkmanrc", func(content string) string { return wordAfter(strings.ReplaceAll(content, "=", " "), "java") }}
	sources := slices.Concat([]source{firstLine(".java-version"), sdkman}, managers("java"), []source{{"pom.xml", javaOfPOM}})
	for i, s := range sources {
		sources[i].find = func(content string) string {
			for part := range strings.SplitSeq(s.find(content), "-") {
				if v := parseVersion(strings.TrimPrefix(part, "1.")); len(v) > 0 {
					return v[:1].String()
				}
			}
			return ""
		}
	}
	return sources
}

func javaOfPOM(content string) string {
	var pom struct {
		Properties struct {
			All []struct {
				XMLName xml.Name
				Value   string `xml:",chardata"`
			} `xml:",any"`
		} `xml:"properties"`
		Plugins []struct {
			Name    string `xml:"artifactId"`
			Release string `xml:"configuration>release"`
			Target  string `xml:"configuration>target"`
		} `xml:"build>plugins>plugin"`
	}
	decoder := xml.NewDecoder(strings.NewReader(strings.ToValidUTF8(content, "")))
	// Only ASCII matters here, so the encoding that the file declares does not.
	decoder.CharsetReader = func(_ string, r io.Reader) (io.Reader, error) { return r, nil }
	_ = decoder.Decode(&pom) // What is damaged stays empty.
	properties := map[string]string{}
	for _, p := range pom.Properties.All {
		properties[p.XMLName.Local] = strings.TrimSpace(p.Value)
	}
	asked := cmp.Or(properties["maven.compiler.release"], properties["maven.compiler.target"], properties["maven.compiler.source"], properties["java.version"])
	for _, p := range pom.Plugins {
		if p.Name == "maven-compiler-plugin" {
			asked = strings.TrimSpace(cmp.Or(p.Release, p.Target, asked))
		}
	}
	return os.Expand(asked, func(name string) string { return properties[name] })
}
