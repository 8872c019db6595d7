package autoimage

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestChoose(t *testing.T) {
	engines := func(asked string) []string { return []string{"package.json", `{"engines": {"node": "` + asked + `"}}`} }
	python := func(asked string) []string {
		return []string{"pyproject.toml", "[project]\nrequires-python = '" + asked + "'\n"}
	}
	pom := func(inside string) []string {
		return []string{"pom.xml", `<?xml version="1.0" encoding="ISO-8859-1"?>` + "\n<project><name>caf\xe9</name>" + inside + "</project>"}
	}
	for _, c := range []struct {
		files      []string // names and contents
		image, why string
	}{
		{nil, Default, "has no"},
		{[]string{"go.mod", "module x\n\ngo 1.25.3\n"}, "golang:1.25-trixie", "go.mod asks for Go 1.25"},
		{[]string{"go.mod", "go 1.24\ntoolchain go1.27rc1\n"}, "golang:1.27-trixie", "Go 1.27"},
		{[]string{"go.mod", "go 1.9 // old\n"}, "golang:1.24-trixie", "1.24 is the nearest"},
		{[]string{"go.mod", "go 1.24\n", "go.work", "go 1.26\n"}, "golang:1.26-trixie", "go.work"},
		{[]string{"go.mod", "module x\n", "package.json", "{}"}, "golang:1-trixie", "lack the tools for package.json"},
		{[]string{"Cargo.toml", "", "rust-toolchain.toml", "[toolchain]\nchannel = 'nightly-2026-01-02'\n"}, "rust:1-trixie", "has Cargo.toml"},
		{[]string{"Cargo.toml", "", "rust-toolchain.toml", "[toolchain]\nchannel = '1.91.1'\n"}, "rust:1.91-trixie", "rust-toolchain.toml"},
		{[]string{"Cargo.toml", "", "rust-toolchain", "1.70.0\n"}, "rust:1.89-trixie", "nearest"},
		{[]string{"package.json", "{broken"}, "node:24-trixie", "has package.json"},
		{engines(">=18"), "node:24-trixie", "Node >=18"},
		{engines(">= 18.2 <23"), "node:22-trixie", ""},
		{engines("^18.19 || ^20.3.0"), "node:20-trixie", ""},
		{engines("18 - 22"), "node:22-trixie", ""},
		{engines("22.x"), "node:22-trixie", ""},
		{engines(">=26.1"), "node:26-trixie", ""},
		{engines("evil/image:99999999999"), "node:24-trixie", "has package.json"},
		{append(engines(">=18"), ".nvmrc", "# pinned\nv20.11.1\n"), "node:20-trixie", ".nvmrc asks for Node 20.11.1"},
		{append(engines(""), ".nvmrc", "lts/jod\n"), "node:22-trixie", ""},
		{append(engines("22"), ".nvmrc", "lts/*\n"), "node:22-trixie", "package.json"},
		{append(engines(""), ".tool-versions", "ruby 3.3\nnodejs 21.1.0\n"), "node:22-trixie", "nearest"},
		{append(engines(""), "mise.toml", "[tools]\nnode = ['20']\n"), "node:20-trixie", "mise.toml"},
		{python(">=3.9"), "python:3.13-trixie", ""},
		{python(">=3.9,<3.12"), "python:3.11-trixie", ""},
		{python("~=3.10"), "python:3.13-trixie", ""},
		{python("~=3.10.2"), "python:3.10-trixie", ""},
		{python("==3.12.*"), "python:3.12-trixie", ""},
		{python(">=3.14"), "python:3.14-trixie", ""},
		{[]string{"pyproject.toml", "[tool.poetry.dependencies]\npython = '~3.11'\n"}, "python:3.11-trixie", ""},
		{[]string{"requirements.txt", "", ".python-version", "3.10.4\n"}, "python:3.10-trixie", ""},
		{pom(""), "maven:3-eclipse-temurin-21", "has pom.xml"},
		{pom("<properties><maven.compiler.source>1.8</maven.compiler.source></properties>"), "maven:3-eclipse-temurin-8", "Java 8"},
		{pom("<properties><v>17</v></properties><build><plugins><plugin><artifactId>maven-compiler-plugin</artifactId>" +
			"<configuration><release>${v}</release></configuration></plugin></plugins></build>"), "maven:3-eclipse-temurin-17", ""},
		{append(pom(""), ".sdkmanrc", "java=25.0.1-tem\n"), "maven:3-eclipse-temurin-25", ""},
		{append(pom(""), ".tool-versions", "java temurin-11.0.2+9\n"), "maven:3-eclipse-temurin-11", ""},
	} {
		// Each file gives the same as Windows saves it.
		for _, save := range []func(string) string{strings.Clone, func(s string) string { return "\ufeff" + strings.ReplaceAll(s, "\n", "\r\n") }} {
			folder := t.TempDir()
			for i := 0; i < len(c.files); i += 2 {
				require.NoError(t, os.WriteFile(filepath.Join(folder, c.files[i]), []byte(save(c.files[i+1])), 0o644))
			}
			choice := Choose(folder)
			assert.Equal(t, c.image, choice.Image, c.files)
			assert.Contains(t, choice.Why, c.why, c.files)
		}
	}
}
