# `goreleaser release --snapshot --clean` builds everything into dist/. See CONTRIBUTING.md.
version: 2
project_name: sandbox-mcp

# Only linker flags differ from a plain `CGO_ENABLED=0 go build`, so the two share the build cache.
builds:
  - &build
    id: linux
    main: ./cmd/sandbox-mcp
    env: [CGO_ENABLED=0]
    ldflags: ["-s -w -X sandbox-mcp/internal/cli.release={{ .Version }}"]
    mod_timestamp: "{{ .CommitTimestamp }}"
    targets: [linux_amd64, linux_arm64]
    hooks:
      post: cp -p "{{ .Path }}" dist/sandbox-mcp-guest-linux-{{ .Arch }}
  - <<: *build
    id: apple-silicon
    tags: [release] # leaves out the source, since the archive has the guests
    targets: [darwin_arm64]
    hooks: {}
  - <<: *build
    id: intel-mac
    tags: [release]
    targets: [darwin_amd64]
    hooks: {}
    skip: '{{ isEnvSet "SKIP_INTEL_MAC" }}'

archives:
  - id: linux
    ids: [linux]
    wrap_in_directory: true
    builds_info: &owner {owner: root, group: root, mode: 0755}
    files: ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/*"]
  # Both guests, since an engine or a cluster need not have the Mac's own architecture.
  - id: macos
    ids: [apple-silicon, intel-mac]
    wrap_in_directory: true
    builds_info: *owner
    files:
      - README.md
      - CONTRIBUTING.md
      - CHANGELOG.md
      - docs/*
      - {src: dist/sandbox-mcp-guest-linux-*, strip_parent: true, info: *owner}

nfpms:
  - ids: [linux]
    formats: [deb]
    file_name_template: "{{ .PackageName }}_{{ .Version }}_{{ .Arch }}"
    maintainer: sandbox-mcp maintainers
    section: devel
    description: |-
      Sandboxes with undo for coding agents
      An MCP server that gives an agent an isolated, checkpointed copy of a project.
    recommends: [git]
    contents:
      - {src: README.md, dst: /usr/share/doc/sandbox-mcp/README.md}
      - {src: CONTRIBUTING.md, dst: /usr/share/doc/sandbox-mcp/CONTRIBUTING.md}
      - {src: CHANGELOG.md, dst: /usr/share/doc/sandbox-mcp/CHANGELOG.md}
      - {src: docs, dst: /usr/share/doc/sandbox-mcp/docs, type: tree}
      - {src: deploy/deb/apparmor-profile, dst: /usr/share/sandbox-mcp/apparmor-profile}
    scripts: {postinstall: deploy/deb/postinst, postremove: deploy/deb/postrm}

checksum:
  name_template: checksums.txt

# A person reads the draft, and publishes it.
release:
  draft: true
  prerelease: auto
  footer: The macOS archives are built but untested, and are not signed.
