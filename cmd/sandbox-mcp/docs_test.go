package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"sandbox-mcp/internal/config"
)

const repository = "../.."

// A page is a Markdown file, taken apart at its fences.
type page struct {
	prose string
	yaml  []string
}

func readPages(t *testing.T) map[string]page {
	fence := regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")
	pages := map[string]page{}
	require.NoError(t, filepath.WalkDir(repository, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (entry.Name() == ".git" || entry.Name() == "dist" || entry.Name() == "testdata"):
			return fs.SkipDir
		case filepath.Ext(path) != ".md":
			return nil
		}
		raw, err := os.ReadFile(path)
		p := page{prose: fence.ReplaceAllString(string(raw), "")}
		for _, block := range fence.FindAllStringSubmatch(string(raw), -1) {
			if block[1] == "yaml" {
				p.yaml = append(p.yaml, block[2])
			}
		}
		pages[path] = p
		return err
	}))
	return pages
}

// anchors returns the names that GitHub gives to the page's headings.
func (p page) anchors() []string {
	dropped := regexp.MustCompile(`[^\pL\pN _-]`)
	var names []string
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(p.prose, -1) {
		names = append(names, strings.ReplaceAll(dropped.ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-"))
	}
	return names
}

func TestLinksResolve(t *testing.T) {
	pages, checked := readPages(t), 0
	relativeLink := regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`)
	for path, p := range pages {
		for _, link := range relativeLink.FindAllStringSubmatch(p.prose, -1) {
			checked++
			target, anchor := path, link[2]
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(path), link[1])
			}
			if _, err := os.Stat(target); assert.NoError(t, err, path) && anchor != "" {
				assert.Contains(t, pages[target].anchors(), anchor, "%s links to %s", path, target)
			}
		}
	}
	assert.Positive(t, checked)
}

func TestConfigurationExamplesLoad(t *testing.T) {
	schema, err := jsonschema.NewCompiler().Compile(repository + "/docs/config.schema.json")
	require.NoError(t, err)
	checked := 0
	for path, p := range readPages(t) {
		for _, block := range p.yaml {
			checked++
			home := t.TempDir()
			places := config.Places{Home: home, Project: t.TempDir(), StateDir: t.TempDir(), UserFile: filepath.Join(home, "config.yaml")}
			require.NoError(t, os.WriteFile(places.UserFile, []byte(block), 0o600))
			if loaded, err := config.Load(places); assert.NoError(t, err, "%s:\n%s", path, block) {
				assert.Empty(t, loaded.Warnings, "%s:\n%s", path, block)
			}
			var value any
			require.NoError(t, yaml.Unmarshal([]byte(block), &value))
			assert.NoError(t, schema.Validate(value), "%s:\n%s", path, block)
		}
	}
	assert.Positive(t, checked)
}
