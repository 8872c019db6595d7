# An allowlist for a Go project. Whatever it does not list asks.
workspace:
  scripts:
    ci: go vet ./... && go test ./...
    release: ./scripts/release.sh production
policy:
  default: ask
  safe_env: [GOMAXPROCS]
  commands:
    allow:
      - ci
      - go build *
      - go test *
      - gofmt *
      - git status *
      - git diff *
      - git log *
      - git add *
      - git commit *
      - ls *
      - cat *
      - grep *
      - head *
      - tail *
    deny: [release, "sudo *"]
  capabilities: {file_write: allow, network: ask, apply: ask}
  hosts:
    allow: ["127.0.0.1:5432"] # a database on the host
