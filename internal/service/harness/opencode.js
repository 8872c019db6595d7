// Written by sandbox-mcp. This plugin asks the sandbox's policy before OpenCode runs a command, writes a file
// or fetches a page. If there is no answer, the call fails.

// The calls, in the words that the bridge knows.
const calls = {
  bash: (args) => ["Bash", args],
  write: (args) => ["Write", { ...args, file_path: args.filePath }],
  edit: (args) => ["Edit", { ...args, file_path: args.filePath }],
  multiedit: (args) => ["MultiEdit", { ...args, file_path: args.filePath }],
  apply_patch: (args) => ["apply_patch", { command: args.patchText }],
  webfetch: (args) => ["WebFetch", args],
  websearch: (args) => ["WebSearch", args],
}

async function ask([tool_name, input], waits) {
  const url = new URL(process.env.SANDBOX_MCP_PERMISSION_URL)
  url.pathname = "/permission"
  if (!waits) url.searchParams.set("wait", "0s")
  const headers = { Authorization: `Bearer ${process.env.SANDBOX_MCP_BRIDGE_TOKEN}` }
  return (await fetch(url, { method: "POST", headers, body: JSON.stringify({ tool_name, input }) })).json()
}

export const SandboxPolicy = async ({ client }) => ({
  // The settings deny every tool until this plugin has loaded.
  config: async (config) => {
    delete config.permission["**"]
  },
  "tool.execute.before": async ({ tool }, { args }) => {
    const call = calls[tool]?.(args)
    if (!call) return
    let answer = await ask(call, false)
    if (answer.remedy) {
      const message = `To allow this ${tool} call, run in another terminal:\n${answer.remedy}`
      const show = () => client.tui.showToast({ body: { title: "The sandbox's policy asks", message, variant: "warning", duration: 3000 } }).catch(() => {})
      const showing = setInterval(show, 2000)
      show()
      answer = await ask(call, true).finally(() => clearInterval(showing))
    }
    if (answer.behavior !== "allow") throw new Error(answer.message)
    if (answer.updatedInput) args.command = answer.updatedInput.command
  },
})
