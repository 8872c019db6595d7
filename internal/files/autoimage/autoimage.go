// Package autoimage chooses an official image from a project's files.
//
// The files may be anybody's, so all that it takes from them is numbers. It never fails: a file that cannot be read
// asks for no version. The images are built on Debian 13, whose git opens a reftable repository. Maven's is the exception.
package autoimage

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// Default is for a project with no known language: Debian with git, curl, make and a C compiler.
const Default = "buildpack-deps:trixie"

// A Choice is an image, and the reason for it.
type Choice struct {
	Image string
	Why   string // a clause that can follow "because"

	// WithGit is set if the image's git may be older than 2.45. It is a Dockerfile that puts the image's tools beside a
	// current git, and runs nothing.
	WithGit string
}

// A language is a toolchain that has an official image.
type language struct {
	name     string
	markers  []string // any of these files makes a project one of this language
	requests []source // where a version may be asked for; the first that has one counts
	image    string   // with %s for the version
	usual    string   // the version for a project that does not mind
	versions []string // those that the image has, oldest first. A later one is taken to exist too.
	withGit  string   // see [Choice.WithGit]; it has %s for the image
}

// languages are in the order in which they win. Node is last, since other projects often have a package.json for their tools.
func languages() []language {
	return []language{
		{
			name: "Go", markers: []string{"go.mod", "go.work"}, image: "golang:%s-trixie", usual: "1", versions: []string{"1.24", "1.25", "1.26"},
			// The image's Go does not download another, so it must be as new as the module asks.
			requests: []source{goFile("go.work"), goFile("go.mod")},
		},
		{
			name: "Rust", markers: []string{"Cargo.toml"}, image: "rust:%s-trixie", usual: "1", versions: []string{"1.89"},
			requests: append([]source{
				tomlKey("rust-toolchain.toml", "toolchain", "channel"), tomlKey("rust-toolchain", "toolchain", "channel"), firstLine("rust-toolchain"),
			}, managers("rust")...),
		},
		{
			name: "Java", markers: []string{"pom.xml"}, image: "maven:3-eclipse-temurin-%s", usual: "21", versions: []string{"8", "11", "17", "21", "25"},
			requests: javaSources(),
			withGit: "FROM %s AS tools\nFROM " + Default + "\n" +
				"COPY --from=tools /opt/java/openjdk /opt/java/openjdk\nCOPY --from=tools /usr/share/maven /usr/share/maven\n" +
				"ENV JAVA_HOME=/opt/java/openjdk MAVEN_HOME=/usr/share/maven PATH=/opt/java/openjdk/bin:/usr/share/maven/bin:$PATH\n",
		},
		{
			name: "Python", markers: []string{"pyproject.toml", "requirements.txt", "setup.py", "Pipfile"}, image: "python:%s-trixie",
			usual: "3.13", versions: []string{"3.9", "3.10", "3.11", "3.12", "3.13", "3.14"},
			requests: slices.Concat([]source{firstLine(".python-version")}, managers("python"), []source{
				tomlKey("pyproject.toml", "project", "requires-python"), tomlKey("pyproject.toml", "tool", "poetry", "dependencies", "python"),
				tomlKey("Pipfile", "requires", "python_version"),
			}),
		},
		{
			name: "Node", markers: []string{"package.json"}, image: "node:%s-trixie", usual: "24", versions: []string{"20", "22", "24"},
			requests: slices.Concat([]source{nvmFile(".nvmrc"), nvmFile(".node-version")}, managers("node", "nodejs"), []source{{"package.json", nodeOfPackage}}),
		},
	}
}

// Choose looks at the files at the top of a folder.
func Choose(folder string) Choice {
	var choice Choice
	var others []string
	for _, l := range languages() {
		i := slices.IndexFunc(l.markers, func(name string) bool { return isFile(filepath.Join(folder, name)) })
		switch {
		case i < 0:
		case choice.Image == "":
			choice = l.choose(folder, l.markers[i])
		default:
			others = append(others, l.markers[i])
		}
	}
	if choice.Image == "" {
		return Choice{Image: Default, Why: "the project has no go.mod, Cargo.toml, pom.xml, pyproject.toml or package.json"}
	}
	if len(others) > 0 {
		choice.Why += " (it may lack the tools for " + strings.Join(others, " and ") + ")"
	}
	return choice
}

func (l language) choose(folder, marker string) Choice {
	tag, why := l.usual, "the project has "+marker
	for _, s := range l.requests {
		if asked := parseRange(s.read(folder)); len(asked) > 0 {
			var fits bool
			tag, fits = l.versionFor(asked)
			why = fmt.Sprintf("%s asks for %s %s", s.file, l.name, asked)
			if !fits {
				why += fmt.Sprintf(", and %s is the nearest whose image has a current git", tag)
			}
			break
		}
	}
	choice := Choice{Image: fmt.Sprintf(l.image, tag), Why: why}
	if l.withGit != "" {
		choice.WithGit = fmt.Sprintf(l.withGit, choice.Image)
	}
	return choice
}

// versionFor returns the usual version if a range allows it, or else the newest that it allows. If it allows none, the
// result is the next one up, and fits is false.
func (l language) versionFor(asked versionRange) (tag string, fits bool) {
	newest := parseVersion(l.versions[len(l.versions)-1])
	candidates := slices.Clone(l.versions)
	if len(parseVersion(l.usual)) == len(newest) {
		candidates = append(candidates, l.usual)
	}
	for _, candidate := range slices.Backward(candidates) {
		if asked.allows(parseVersion(candidate)) {
			return candidate, true
		}
	}
	named := asked[0][0].version
	named = named[:min(len(named), len(newest))]
	for _, candidate := range l.versions {
		if slices.Compare(parseVersion(candidate), named) >= 0 {
			return candidate, false
		}
	}
	return named.String(), true
}
