package wire

import "sandbox-mcp/internal/files/envfile"

// EnvFiles gives the workspace's ignored .env files as they are now. It does not scan: it knows those that
// the last scan saw, and those that the request names or has it search for.
const EnvFiles Method[envfile.Query, []envfile.File] = "folder.env-files"
