version: "2"
run:
  timeout: 15m
linters:
  default: standard
  disable: [govet] # .ci/run runs go vet itself.
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - forbidigo
    - gocognit
    - gocritic
    - misspell
    - nilerr
    - nolintlint
    - revive
    - rowserrcheck
    - testifylint
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    forbidigo:
      forbid:
        - pattern: ^rapid\.(Make)?Check$
          msg: it draws a new seed on each run; use property.Check
    gocognit:
      min-complexity: 30
    misspell:
      ignore-rules: [cancelled]
    nolintlint:
      allow-unused: true # On a warm cache it takes directives that are needed for unused.
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [sandbox-mcp]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
