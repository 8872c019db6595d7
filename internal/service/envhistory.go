package service

import (
	"context"
	"io"
	"slices"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/store/record"
)

// A secret that was replaced in a .env file lives on in logs, in other files and in their checkpoints, so a later process
// must mask it too. The checkpoints hold the earlier .env files as well. So a record only has to say which objects
// those are, and no secret is stored that was not stored already.

// maxEnvHistory is how many versions of a project's .env files are remembered.
const maxEnvHistory = 128

// An envHistory is the record of a project's .env files. Its JSON form is part of the state format.
type envHistory struct {
	Files []tree.Hash `json:"files"` // the versions that held secrets, oldest first
}

func (c *call) envHistories() record.Table[envHistory] {
	return record.NewTable[envHistory](c.backend.store.Records(), "env")
}

// recallEnvHistory adds the secrets of earlier .env files to what is known of a sandbox, once. After a failure the next
// call tries again. The caller holds env's lock.
func (c *call) recallEnvHistory(ctx context.Context, env *sandboxEnvFiles) {
	if env.recorded != nil {
		return
	}
	history, err := c.envHistories().Get(ctx, c.caller.Tenant, sandbox.Scope(c.loaded))
	if err != nil {
		return
	}
	env.recorded = map[tree.Hash]bool{}
	if history == nil {
		return
	}
	for _, hash := range history.Files {
		env.recorded[hash] = true
		blob, err := c.backend.store.Checkpoints(c.caller.Tenant).OpenBlob(ctx, hash)
		if err != nil {
			continue // No checkpoint holds that version any more.
		}
		content, _ := io.ReadAll(io.LimitReader(blob, envfile.MaxSize)) // What could be read is still masked.
		_ = blob.Close()
		env.values.Add(envfile.Secrets(content))
	}
}

// extendEnvHistory records the versions that are new, and reports whether it could. After a failure the next call tries
// again. The caller holds env's lock.
func (c *call) extendEnvHistory(ctx context.Context, env *sandboxEnvFiles, files []envfile.File) bool {
	var added []tree.Hash
	for _, file := range files[:min(len(files), maxEnvHistory)] {
		if hash := tree.Sum(file.Content); len(file.Secrets) > 0 && !env.recorded[hash] && !slices.Contains(added, hash) {
			added = append(added, hash)
		}
	}
	if len(added) == 0 || env.recorded == nil {
		return len(added) == 0
	}
	err := c.envHistories().Update(ctx, c.caller.Tenant, sandbox.Scope(c.loaded), func(old *envHistory) (*envHistory, error) {
		var all []tree.Hash
		if old != nil {
			all = slices.DeleteFunc(old.Files, func(hash tree.Hash) bool { return slices.Contains(added, hash) })
		}
		all = append(all, added...)
		return &envHistory{all[max(0, len(all)-maxEnvHistory):]}, nil
	})
	for _, hash := range added {
		env.recorded[hash] = err == nil
	}
	return err == nil
}
