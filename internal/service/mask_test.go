package service

import (
	"reflect"
	"testing"

	"github.com/stretchr/testify/assert"

	"sandbox-mcp/internal/support/mask"
)

func TestMaskingReachesEveryTextAndNoID(t *testing.T) {
	result := ExecResult{
		Stdout: "a7", Process: "p7", Checkpoint: "c7", Changes: Changes{Changed: []Change{{Path: "f7"}}},
		Processes: []Process{{Command: "x7"}}, Notes: Notes{[]string{"n7"}},
	}
	maskAll(mask.New("7"), reflect.ValueOf(&result).Elem())
	assert.Equal(t, ExecResult{
		Stdout: "a***", Process: "p7", Checkpoint: "c7", Changes: Changes{Changed: []Change{{Path: "f***"}}},
		Processes: []Process{{Command: "x***"}}, Notes: Notes{[]string{"n***"}},
	}, result)

	shared := map[string]string{"k7": "v7"}
	described := &Sandbox{Labels: shared}
	maskAll(mask.New("7"), reflect.ValueOf(&described).Elem())
	assert.Equal(t, map[string]string{"k***": "v***"}, described.Labels)
	assert.Equal(t, map[string]string{"k7": "v7"}, shared)

	type embedded struct{ Text string }
	type anything struct {
		embedded
		Lists map[string][]string
		Any   any
		Bytes []byte
	}
	odd := anything{embedded{"e7"}, map[string][]string{"k": {"l7"}}, Change{Path: "p7"}, []byte("b7")}
	maskAll(mask.New("7"), reflect.ValueOf(&odd).Elem())
	assert.Equal(t, anything{embedded{"e***"}, map[string][]string{"k": {"l***"}}, Change{Path: "p***"}, []byte("b7")}, odd)
}
