# Everything inside the sandbox runs, except for a few commands that reach beyond it.
policy:
  default: allow
  commands:
    ask: ["git push *", "npm publish *", "pnpm publish *", "cargo publish *"]
    deny: ["sudo *", "git push -f *", "git push *--force*", "curl * | sh *", "curl * | bash *"]
  capabilities: {network: ask, apply: ask}
