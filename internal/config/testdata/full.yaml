# Nearly every key, for the tests.
provider: docker
image: debian:bookworm
runtime: runsc
resources: {memory: 2GiB, cpus: 1.5, pids: 1024}
workspace:
  source: {path: .}
  root: ~
  strategy: worktree
  exclude: [data/]
  caches: [.gradle/]
  file_events: false
  mounts: [~/datasets]
  env: {CI: "1"}
  secrets: {NPM_TOKEN: {env: NPM_TOKEN}}
  setup: ["npm ci", {parallel: ["make a", "make b"]}]
  scripts: {test: "go test ./..."}
  instructions: "Règles: be brief."
  skills:
    - {file: SKILL.md, content: Hello}
    - {git: "https://git.example.com/skills", secret: {file: ~/token}}
    - {mcp: docs, url: "https://docs.example.com/mcp", headers: {Authorization: {env: DOCS, prefix: "Bearer "}}}
  plugins: []
  max_files: 5000
  max_size: 1GiB
lifecycle:
  policy: longrunning
  idle_timeout: 2h
  max_lifetime: 168h
  reuse: none
  snapshot: after-run
  destroy_on_complete: true
  on_abort: destroy
policy:
  default: ask
  commands:
    allow: ["go *"]
    ask: ["git push *"]
    deny:
      - sudo *
  capabilities: {file_write: allow, network: ask, apply: ask}
  hosts: {allow: ["*.example.com", "127.0.0.1:5432"], ask: [], deny: []}
  host_tools: {allow: [ticket]}
  safe_env: [APP_*]
  presets: [registries]
hooks: {on_file: [./notify.sh], timeout: 5s}
bridge:
  tools:
    ticket: {description: Show a ticket, command: [gh, issue, view, "{id}"], input: {id: {type: string}}}
  servers: {docs: {command: [docs-mcp], timeout: 10s}}
  routes: {model: {url: "https://api.example.com", headers: {x-api-key: {env: MODEL_KEY}}}}
  tunnel: none
kubernetes: {context: test, namespace: boxes, runtime_class: "", allow_open_network: true}
pools: [{name: near, address: "", max_total: 3, max_per_user: 0}]
strategies: {allowed_prefixes: [/opt/plugins/], custom: {worktree: {command: [/opt/plugins/worktree]}}}
store: {database: "", blobs: "", keep_for: 7d, max_size: 5GiB}
