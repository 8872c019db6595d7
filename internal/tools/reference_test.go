package tools

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var update = flag.Bool("update", false, "rewrite the golden tool list and the reference page")

func checkFile(t *testing.T, path, want string) {
	t.Helper()
	if *update {
		require.NoError(t, os.WriteFile(path, []byte(want), 0o644))
	}
	have, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, want, string(have), "if the change is meant, run: go test ./internal/tools -update")
}

func toolList() []mcp.Tool {
	var list []mcp.Tool
	for _, tool := range definitions() {
		list = append(list, tool.describe())
	}
	return list
}

func TestToolListIsGolden(t *testing.T) {
	encoded, err := json.MarshalIndent(toolList(), "", "  ")
	require.NoError(t, err)
	checkFile(t, "testdata/tools.json", string(encoded)+"\n")
}

func TestToolListFitsEveryClient(t *testing.T) {
	compact, err := json.Marshal(toolList())
	require.NoError(t, err)
	t.Logf("%d bytes", len(compact))
	assert.Less(t, len(compact), 12_000)
	for _, tool := range definitions() {
		assert.Len(t, tool.params, len(fieldsOf(tool.input)), "%s describes each field of its input", tool.name)
		assert.False(t, tool.effect&readOnly != 0 && tool.effect != readOnly, tool.name)
	}
	workflow, _, _ := strings.Cut(instructions, "\n")
	assert.LessOrEqual(t, len(workflow), 250)
}

func TestReferencePage(t *testing.T) {
	const path, marker = "../../docs/reference/tools.md", "<!-- The rest is generated: go test ./internal/tools -update -->\n"
	current, err := os.ReadFile(path)
	require.NoError(t, err)
	written, _, found := strings.Cut(string(current), marker)
	require.True(t, found)
	var page strings.Builder
	for _, tool := range definitions() {
		writeReference(&page, tool)
	}
	checkFile(t, path, written+marker+page.String())
}

func writeReference(page *strings.Builder, t tool) {
	fmt.Fprintf(page, "\n## `%s`\n\n%s\n\n| Argument | Type | Meaning |\n|---|---|---|\n", t.name, t.description)
	fields := fieldsOf(t.input)
	for _, p := range t.params {
		name, kind := "`"+p.name+"`", schemaOf(fields[p.name].Type).String()
		if p.required {
			name += " (required)"
		}
		if p.enum != nil {
			kind = "`" + strings.Join(p.enum, "`, `") + "`"
		}
		fmt.Fprintf(page, "| %s | %s | %s |\n", name, kind, strings.ReplaceAll(p.doc, "*", `\*`))
	}
	fmt.Fprintf(page, "\nResult: `%s`.\n", strings.Join(resultFields(t.output), "`, `"))
}

func resultFields(t reflect.Type) []string {
	var names []string
	for _, field := range reflect.VisibleFields(t) {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if name == "" || name == "-" || name == "notices" {
			continue
		}
		if kind := field.Type.Kind(); kind == reflect.Slice && field.Type.Elem().Kind() == reflect.Struct && name != "sandboxes" {
			name += ": [{" + strings.Join(resultFields(field.Type.Elem()), ", ") + "}]"
		}
		names = append(names, name)
	}
	return names
}
