package service_test

import (
	"database/sql"
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/harness"
	"sandbox-mcp/test/e2e"
)

// With an audit log that cannot be written, the gate allows nothing. Every method must then fail and leave
// the sandbox and the project alone, unless it is listed here, so a new one cannot go round the gate unnoticed.
func TestNoOperationGoesRoundTheGate(t *testing.T) {
	// These only read what is stored. They must work, and change as little.
	queries := []string{"List", "Info", "Status", "Snapshots", "Review", "ReviewFile", "ReviewPage", "Timeline", "Output", "OtherWork", "DefaultWork", "CheckStep"}
	// These are about the configuration, the store or the gate itself, and do nothing in a sandbox.
	others := []string{
		"Config", "KernelLimitsMemory", "HasProject", "CheckCommand", "Key", "KeyOf", "Store", "Disconnect", "Close", "TakeSandbox", "PeekSandbox",
		"Approvals", "TenantApprovals", "WorktreeApprovals", "Approval", "Approve", "Deny", "Offer", "Answer", "SetReviewing", "Audit",
		"Pools", "AddPool", "RemovePool", "GC", "Verify", "Adopt", "AdoptStore", "Strategies", // for the operator alone
		"Outside",            // its link takes each step through the gate
		"Dialer",             // for a preview that has passed the gate
		"Stat", "ListFolder", // they take the path, but see no content and are not audited
	}
	w, svc := start(t, service.Options{}, e2e.OpenPolicy)
	ctx := t.Context()
	run(t, svc, agent(), "echo old > work")
	require.NoError(t, failure(svc.Stop(ctx, agent(), service.Target{})))
	review, err := svc.Review(ctx, person(), service.ReviewRequest{})
	require.NoError(t, err)
	file := service.ReviewFileRequest{Key: review.Files[0].Key}
	db, err := sql.Open("sqlite", "file:"+filepath.Join(w.State, "store", "store.db")+"?_pragma=busy_timeout(60000)")
	require.NoError(t, err)
	defer db.Close()
	_, err = db.ExecContext(ctx, `CREATE TRIGGER broken BEFORE INSERT ON audit BEGIN SELECT RAISE(ABORT, 'broken'); END`)
	require.NoError(t, err)
	defer func() { require.NoError(t, failure(db.ExecContext(ctx, `DROP TRIGGER broken`))) }()

	claude, err := harness.Find("claude")
	require.NoError(t, err)
	// A parameter gets the value here that has its type, or else the zero value.
	arguments := []any{
		ctx, person(), "work",
		service.ExecRequest{Command: "touch ran"},
		service.StreamRequest{Command: "touch ran"},
		service.StepRequest{Command: "touch ran"},
		service.HarnessRequest{Harness: claude},
		service.ProcessRequest{Action: service.ProcessList},
		service.ReadRequest{Path: "work"},
		service.WriteRequest{Path: "work"},
		service.EditRequest{Path: "work", Replacement: service.Replacement{OldText: "old", NewText: new("")}},
		service.RestoreRequest{Checkpoint: service.CheckpointBase},
		file, service.ReviewPageRequest{ReviewFileRequest: file, After: true}, service.OutputRequest{Seq: 1},
		service.DiscardRequest{Chosen: []service.ChosenFile{{Key: file.Key}}},
		service.CreateRequest{Name: "new"},
		service.DestroyRequest{Force: true},
		service.PreviewRequest{Port: 80},
		service.CopyRequest{HostPath: w.Project, SandboxPath: "work"},
	}
	call := func(name string) error {
		method := reflect.ValueOf(svc).MethodByName(name)
		var in []reflect.Value
		for parameter := range method.Type().Ins() {
			in = append(in, reflect.Zero(parameter))
			if i := slices.IndexFunc(arguments, func(a any) bool { return reflect.TypeOf(a).AssignableTo(parameter) }); i >= 0 {
				in[len(in)-1] = reflect.ValueOf(arguments[i])
			}
		}
		out := method.Call(in)
		err, _ := out[len(out)-1].Interface().(error)
		return err
	}
	type state struct {
		sandboxes []string
		head      string
		project   map[string]string
	}
	look := func() (s state) {
		list, err := svc.List(ctx, person(), service.ListRequest{})
		require.NoError(t, err)
		for _, listed := range list.Sandboxes {
			s.sandboxes = append(s.sandboxes, listed.Name+" "+listed.Status)
		}
		timeline, err := svc.Timeline(ctx, person(), service.TimelineRequest{})
		require.NoError(t, err)
		s.head, s.project = timeline.Head, w.Fingerprint(w.Project)
		return s
	}
	const refusal = "the audit log, without which nothing runs"
	before := look()
	require.Equal(t, []string{"default stopped"}, before.sandboxes)
	for method := range reflect.TypeOf(svc).Methods() {
		switch name := method.Name; {
		case name == "Apply" || slices.Contains(others, name):
			continue
		case slices.Contains(queries, name):
			require.NoError(t, call(name), name)
		default:
			require.ErrorContains(t, call(name), refusal, name)
		}
		require.Equal(t, before, look(), method.Name)
	}

	// An apply is judged by its plan, for which it starts the sandbox.
	require.ErrorContains(t, call("Apply"), refusal)
	assert.Equal(t, before.project, look().project)
}

// The types keep a sandbox from an operation that the gate has not allowed, as long as only the path makes
// an allowedCall, and nothing else asks the manager to start, make, stop or destroy a sandbox.
func TestOnlyThePathHandsOutASandbox(t *testing.T) {
	names, err := filepath.Glob("*.go")
	require.NoError(t, err)
	var makers, bypasses, appliers []string
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return strings.HasSuffix(name, "_test.go") }) {
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, 0)
		require.NoError(t, err)
		ast.PreorderStack(file, nil, func(node ast.Node, stack []ast.Node) bool {
			switch node := node.(type) {
			case *ast.CompositeLit:
				if mentions(node.Type, "allowedCall") {
					makers = append(makers, functionOf(stack))
				}
			case *ast.SelectorExpr:
				if node.Sel.Name == "PlanApply" {
					appliers = append(appliers, name+": "+functionOf(stack))
				}
				changes := slices.Contains([]string{"Open", "Ensure", "Create", "Fork", "Stop", "Destroy"}, node.Sel.Name)
				if changes && mentions(node.X, "manager") && !slices.ContainsFunc(stack, takesAllowedCall) {
					bypasses = append(bypasses, functionOf(stack))
				}
			}
			return true
		})
	}
	assert.Equal(t, []string{"take"}, makers)
	assert.Equal(t, []string{"path.go: apply"}, appliers, "only the path holds a plan that can be written")
	assert.Equal(t, []string{"dialer"}, bypasses, "only a preview that has passed the gate connects again by itself")
}

func functionOf(stack []ast.Node) string {
	if declared, ok := stack[1].(*ast.FuncDecl); ok {
		return declared.Name.Name
	}
	return "a declaration"
}

func takesAllowedCall(node ast.Node) bool {
	switch node := node.(type) {
	case *ast.FuncDecl:
		return node.Recv != nil && mentions(node.Recv, "allowedCall")
	case *ast.FuncLit:
		return mentions(node.Type.Params, "allowedCall")
	}
	return false
}

func mentions(root ast.Node, name string) bool {
	if root == nil {
		return false
	}
	for node := range ast.Preorder(root) {
		if identifier, ok := node.(*ast.Ident); ok && identifier.Name == name {
			return true
		}
	}
	return false
}
